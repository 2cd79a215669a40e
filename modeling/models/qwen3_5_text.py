"""Qwen3.5: most layers are Gated DeltaNet, the rest are gated attention, and norms scale by 1 + weight."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.errors import unknown
from modeling.layers import (
    CausalLM,
    Drop,
    Embedding,
    Experts,
    GatedMLP,
    Head,
    MixtureOfExperts,
    Norm,
    Rename,
    RMSNorm,
    Router,
    Routing,
    donate,
    rotary_from_config,
)
from modeling.layers.gated_attention import GatedAttention
from modeling.layers.gated_delta_net import GatedDeltaNet
from modeling.layers.rotary import with_mrope
from modeling.layers.towers import Grids
from modeling.layers.weights import Rules


class RecurrentBlock(nn.Module):
    def __init__(self, config: Any, linear_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm, self.linear_attn = rms_norm(config, config.hidden_size), linear_attn
        self.post_attention_layernorm, self.mlp = rms_norm(config, config.hidden_size), mlp

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.linear_attn(x, batch, norm=self.input_layernorm, residual=donate(x))
        return self.mlp(x, norm=self.post_attention_layernorm, residual=donate(x))


class AttentionBlock(nn.Module):
    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = norm(), self_attn
        self.post_attention_layernorm, self.mlp = norm(), mlp

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.self_attn(x, batch, norm=self.input_layernorm, residual=donate(x))
        return self.mlp(x, norm=self.post_attention_layernorm, residual=donate(x))


def mixture(config: Any, normalised: bool) -> MixtureOfExperts:
    """The MoE of the larger models, with one shared expert behind a gate."""
    hidden, count = config.hidden_size, config.num_experts
    return MixtureOfExperts(
        Router(hidden, count, Routing(config.num_experts_per_tok, norm=1 if normalised else None)),
        Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        GatedMLP(hidden, config.shared_expert_intermediate_size, config.hidden_act),
        gated=True,
    )


def rms_norm(config: Any, size: int) -> Norm:
    return RMSNorm(size, config.rms_norm_eps, offset=1.0)


class Model(CausalLM):
    weight_rules: Rules = (
        Drop(r"^(mtp|(model\.)?visual)\."),
        Rename(r"^(model\.)?(language_model\.)?", ""),
        Rename(r"conv1d\.weight$", "filters"),
    )
    vision_class = Grids
    implemented = {"hidden_act": ("silu", "swish"), "attn_output_gate": (True,)}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(self.block(config, index) for index in range(config.num_hidden_layers))
        self.norm = self.final_norm(config)
        self.lm_head = Head(self.embed_tokens, config.tie_word_embeddings)

    def block(self, config: Any, index: int) -> nn.Module:
        kind = config.layer_types[index]
        if kind == "full_attention":
            attention, mlp = self.attention(config, index), self.feed_forward(config, index)
            return AttentionBlock(attention, mlp, lambda: self.new_norm(config))
        if kind != "linear_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        spec = GatedDeltaSpec(
            config.linear_num_key_heads,
            config.linear_num_value_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
            config.linear_conv_kernel_dim,
        )
        recurrence = GatedDeltaNet(config.hidden_size, spec, self.projections(spec), config.rms_norm_eps)
        return RecurrentBlock(config, recurrence, self.feed_forward(config, index))

    def projections(self, spec: GatedDeltaSpec) -> Mapping[str, int]:
        heads = spec.value_heads
        return {
            "in_proj_qkv": spec.channels,
            "in_proj_z": heads * spec.value_dim,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }

    def attention(self, config: Any, index: int) -> nn.Module:
        size = config.head_dim
        rotary = rotary_from_config(config, int(size * config.rope_parameters.get("partial_rotary_factor", 1)))
        if config.model_type.startswith("qwen3_5"):
            rotary = with_mrope(rotary, config.rope_parameters.get("mrope_section", (11, 11, 10)), interleaved=True)
        heads = config.num_attention_heads
        spec = AttentionSpec(heads, config.num_key_value_heads or heads, size, rotary=rotary)
        norms = rms_norm(config, size), rms_norm(config, size)
        return GatedAttention(config.hidden_size, spec, *norms, config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        bias = getattr(config, "mlp_bias", False)
        return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias)

    def new_norm(self, config: Any) -> nn.Module:
        return rms_norm(config, config.hidden_size)

    def final_norm(self, config: Any) -> nn.Module:
        return self.new_norm(config)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        x = batch.splice(self.embed(input_ids))
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x)
