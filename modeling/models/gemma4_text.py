"""Gemma 4: sandwich blocks, wide global heads, shared KV, per-layer embeddings, and experts beside the MLP.

The last `num_kv_shared_layers` layers have no keys and values of their own. They read those of the last earlier layer
of their type. Each size of the family uses some of these parts.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RadixAttention
from modeling.attention.last_tokens import last_tokens
from modeling.attention.specs.variants import SharedKVAttention
from modeling.errors import ModelingError
from modeling.layers import Embedding, GatedMLP, Head, Linear, Norm, activation, rotary_from_config
from modeling.layers.elementwise import Product, QKVNorm, ScalingRMSNorm, SoftCap
from modeling.layers.experts import Experts, Router, Routes, Routing
from modeling.layers.model import CausalLM, without_image_ids
from modeling.layers.towers import PooledPatches
from modeling.layers.weights import Drop, Rename, Rule, Rules, parameter, renames
from modeling.models import llama


def first_shared_layer(config: Any) -> int:
    return config.num_hidden_layers - config.num_kv_shared_layers


def new_norm(config: Any, size: int | None = None) -> ScalingRMSNorm:
    return ScalingRMSNorm(size or config.hidden_size, config.rms_norm_eps)


def scaled(x: Tensor, factor: float) -> Tensor:
    return x * torch.tensor(factor, dtype=x.dtype)  # rounded first, as in training


class Attention(nn.Module):
    """Queries, keys and values are normed, and scores are not scaled. Global layers may take v from `k_proj`."""

    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        layer_config, kind = config.per_layer_config[index], config.layer_types[index]
        heads, kv_heads, size = config.num_attention_heads, layer_config.num_key_value_heads, layer_config.head_dim
        rotary = rotary_from_config(config, size, config.rope_parameters[kind])
        segments = {"q_proj": (heads, size), "k_proj": (kv_heads, size), "v_proj": (kv_heads, size)}
        if config.attention_k_eq_v and kind == "full_attention":
            del segments["v_proj"]
        self.qkv_proj = Linear(config.hidden_size, segments, "column", config.attention_bias)
        self.q_norm, self.k_norm = new_norm(config, size), new_norm(config, size)
        self.qkv_norm = QKVNorm(size, config.rms_norm_eps)
        window = llama.window(config, index)
        both_ways = config.use_bidirectional_attention == "vision" and window is not None
        spec = AttentionSpec(heads, kv_heads, size, scale=1.0, window=window, rotary=rotary, bidirectional=both_ways)
        self.attention = RadixAttention(spec)
        self.o_proj = Linear((heads, size), config.hidden_size, "row", config.attention_bias)

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm) -> Tensor:
        q, k, *v = self.qkv_proj.split(self.qkv_proj(x, norm))
        normed = self.qkv_norm(q, k, v[0] if v else k, (self.q_norm.weight, self.k_norm.weight))
        return self.o_proj(self.attention(*normed, batch))


class SharedAttention(nn.Module):
    def __init__(self, config: Any, attention: SharedKVAttention) -> None:
        super().__init__()
        heads = (attention.spec.dense.heads, attention.spec.dense.head_dim)
        self.q_proj = Linear(config.hidden_size, heads, "column", config.attention_bias)
        self.q_norm = new_norm(config, heads[1])
        self.attention = attention
        self.o_proj = Linear(heads, config.hidden_size, "row", config.attention_bias)

    def queries(self, x: Tensor, norm: Norm) -> Tensor:
        return self.q_norm(self.q_proj(x, norm).unflatten(1, (-1, len(self.q_norm.weight))))

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm) -> Tensor:
        return self.o_proj(self.attention(self.queries(x, norm), batch))


class ExpertRouter(nn.Module):
    """Gemma 4's router norms its input itself, and each expert has a learned factor on its routing weight."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm = new_norm(config)
        self.proj = Router(config.hidden_size, config.num_experts, Routing(config.top_k_experts, norm_order=1))
        self.per_expert_scale = parameter(config.num_experts)

    def forward(self, x: Tensor) -> Routes:
        _, routes = self.proj(self.norm(x) * x.shape[1] ** -0.5)
        return routes._replace(weights=routes.weights * self.per_expert_scale[routes.ids])


class Block(nn.Module):
    def __init__(self, config: Any, index: int, self_attn: nn.Module) -> None:
        super().__init__()
        hidden, function = config.hidden_size, config.hidden_activation
        wide = config.use_double_wide_mlp and index >= first_shared_layer(config)
        self.input_layernorm, self.self_attn = new_norm(config), self_attn
        self.post_attention_layernorm, self.pre_feedforward_layernorm = new_norm(config), new_norm(config)
        self.mlp = GatedMLP(hidden, config.intermediate_size * (2 if wide else 1), function)
        self.post_feedforward_layernorm = new_norm(config)
        self.router = ExpertRouter(config) if getattr(config, "enable_moe_block", False) else None
        if self.router:
            self.experts = Experts(config.num_experts, hidden, config.moe_intermediate_size, function)
            self.pre_feedforward_layernorm_2 = new_norm(config)
            self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2 = new_norm(config), new_norm(config)
        if width := getattr(config, "hidden_size_per_layer_input", 0):
            self.per_layer_input_gate, self.activation = Linear(hidden, width), activation(function)
            self.per_layer_projection, self.post_per_layer_input_norm = Linear(width, hidden), new_norm(config)
        self.layer_scalar = parameter(1)
        self.product = Product()

    def forward(self, x: Tensor, batch: ForwardBatch, layer_input: Tensor | None = None) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch, self.input_layernorm), residual=x)
        y = self.mlp(x, norm=self.pre_feedforward_layernorm)
        if self.router:
            routed = self.experts(self.pre_feedforward_layernorm_2(x), self.router(x))
            y = self.post_feedforward_layernorm_2(routed, residual=self.post_feedforward_layernorm_1(y))
        if layer_input is None:
            return self.post_feedforward_layernorm.scaled(y, x, self.layer_scalar)
        x = self.post_feedforward_layernorm(y, residual=x)
        gated = self.product(self.per_layer_input_gate(x, activation=self.activation), layer_input)
        return self.post_per_layer_input_norm.scaled(self.per_layer_projection(gated), x, self.layer_scalar)


class DropSharedKV(Rule):
    """Published checkpoints keep key and value weights in the layers that share."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {} if int(name.split(".")[1]) >= first_shared_layer(config) else {name: tensor}


class Model(CausalLM):
    overflows_float16 = True
    weight_rules: Rules = (
        Drop(r"^(model\.)?(vision_tower|audio_tower|vision_embedder|embed_vision|embed_audio)\."),
        Rename(r"^(model\.)?(language_model\.)?", ""),
        DropSharedKV(r"^layers\.\d+\.self_attn\.[kv]_(proj|norm)\."),
        *renames({"router.scale": "router.norm.weight"}),
    )
    implemented = {"use_bidirectional_attention": ("vision",)}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        hidden, count = config.hidden_size, config.num_hidden_layers
        self.embed_tokens = Embedding(config.vocab_size, hidden)
        if width := getattr(config, "hidden_size_per_layer_input", 0):
            if config.vocab_size_per_layer_input < config.vocab_size:
                raise ModelingError("vocab_size_per_layer_input is less than vocab_size.")
            self.embed_tokens_per_layer = Embedding(config.vocab_size_per_layer_input, count * width)
            self.per_layer_model_projection = Linear(hidden, count * width)
            self.per_layer_projection_norm = new_norm(config, width)
        self.layers, sources = nn.ModuleList(), dict[str, RadixAttention]()
        for index, kind in enumerate(config.layer_types[:count]):
            if index < first_shared_layer(config):
                self.layers.append(Block(config, index, attention := Attention(config, index)))
                sources[kind] = attention.attention
            elif kind in sources:
                self.layers.append(Block(config, index, SharedAttention(config, SharedKVAttention(sources[kind]))))
            else:
                raise ModelingError(f"num_kv_shared_layers leaves no {kind} layer whose KV layer {index} could share.")
        self.norm = new_norm(config)
        self.lm_head = Head(self.embed_tokens, config.tie_word_embeddings)
        self.soft_cap = SoftCap(config.final_logit_softcapping)

    def embed(self, input_ids: Tensor) -> Tensor:
        return scaled(self.embed_tokens(input_ids), self.config.hidden_size**0.5)

    def per_layer_inputs(self, input_ids: Tensor, x: Tensor) -> Tensor | None:
        """[tokens, layers, width]: each layer's own embedding of the token, plus a projection of the common one."""
        if not (width := getattr(self.config, "hidden_size_per_layer_input", 0)):
            return None
        embedded = scaled(self.embed_tokens_per_layer(input_ids), width**0.5).unflatten(1, (-1, width))
        projected = (self.per_layer_model_projection(x) * x.shape[1] ** -0.5).view(embedded.shape)
        return self.per_layer_projection_norm(projected, residual=embedded) * 0.5**0.5

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        input_ids = without_image_ids(input_ids, batch, self.config.pad_token_id)
        x = batch.splice(self.embed(input_ids))
        layer_inputs = self.per_layer_inputs(input_ids, x)
        last_token_indices = None
        for index, layer in enumerate(self.layers):
            if index == first_shared_layer(self.config) and batch.only_last_read:  # Later layers store nothing.
                last_token_indices, batch = last_tokens(batch)
                x = x[last_token_indices]
                layer_inputs = None if layer_inputs is None else layer_inputs[last_token_indices]
            x = layer(x, batch, None if layer_inputs is None else layer_inputs[:, index])
        x = self.norm(x)
        return (
            x
            if last_token_indices is None
            else x.new_zeros(len(input_ids), x.shape[1]).index_copy_(0, last_token_indices, x)
        )

    def logits(self, hidden: Tensor) -> Tensor:
        return self.soft_cap(self.lm_head(hidden))


class MultimodalModel(Model):
    """Gemma 4 with its vision tower."""

    vision_class = PooledPatches
