"""EAGLE-3: a Llama or Qwen3 layer over a token's embedding and the target's low, middle and high features."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.layers import Drop, Embedding, GatedMLP, Linear, NormedAttention, Rename, RMSNorm, SelfAttention, donate
from modeling.layers.draft_head import DraftHead
from modeling.layers.weights import buffer
from modeling.models import llama


def rms_norm(config: Any, size: int | None = None) -> RMSNorm:
    return RMSNorm(size or config.hidden_size, config.rms_norm_eps)


def attention(config: Any, index: int, inputs: int) -> SelfAttention:
    spec = llama.attention_spec(config, window=llama.window(config, index))
    if config.model_type == "qwen3":
        norms = rms_norm(config, spec.head_dim), rms_norm(config, spec.head_dim)
        layer: SelfAttention = NormedAttention(inputs, spec, *norms, config.attention_bias)
    else:
        layer = SelfAttention(inputs, spec, config.attention_bias)
    layer.o_proj = Linear((spec.heads, spec.value_dim), config.hidden_size, "row", config.attention_bias)
    return layer


def mlp(config: Any) -> GatedMLP:
    return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, getattr(config, "mlp_bias", False))


class FirstBlock(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.norm_before_residual = config.norm_before_residual
        self.input_layernorm, self.hidden_norm = rms_norm(config), rms_norm(config)
        self.self_attn = attention(config, 0, 2 * config.hidden_size)
        self.post_attention_layernorm, self.mlp = rms_norm(config), mlp(config)

    def forward(self, embeddings: Tensor, features: Tensor, batch: ForwardBatch) -> Tensor:
        normed = self.hidden_norm(features)
        both = torch.cat([self.input_layernorm(embeddings), normed], -1)
        x = self.self_attn(both, batch, residual=normed if self.norm_before_residual else features)
        return self.mlp(x, norm=self.post_attention_layernorm, residual=donate(x))


class Model(DraftHead):
    description = "an EAGLE-3 head"
    weight_rules = (
        Rename(r"^model\.", ""),
        Drop(r"^(t2d$|verifier_)"),
        Rename(r"^(midlayer|layers\.0)\.", "first."),
        *(Rename(rf"^aux_norm_{level}\.", f"fc_norm.{index}.") for index, level in enumerate(("low", "mid", "high"))),
    )

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.aux_layer_ids = tuple(config.aux_layer_ids)
        hidden, tapped = config.hidden_size, config.target_hidden_size
        if config.has_embedding:
            self.embed_tokens = Embedding(config.vocab_size, hidden)
        self.input_norm = rms_norm(config, len(self.aux_layer_ids) * tapped) if config.norm_before_fc else None
        self.fc_norm = nn.ModuleList(rms_norm(config, tapped) for _ in self.aux_layer_ids if config.fc_norm)
        self.fc = Linear(len(self.aux_layer_ids) * tapped, hidden)
        self.first = FirstBlock(config)
        self.layers = nn.ModuleDict(
            {
                str(index): llama.Block(attention(config, index, hidden), mlp(config), lambda: rms_norm(config))
                for index in range(1, config.num_hidden_layers)
            }
        )
        self.norm = rms_norm(config)
        if config.has_head:
            self.add_module("lm_head", Linear(hidden, config.draft_vocab_size))
        self.d2t = buffer(config.draft_vocab_size, dtype=torch.int32) if config.has_vocabulary_map else None

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        if self.fc_norm:
            aux_hidden_states = [norm(x) for norm, x in zip(self.fc_norm, aux_hidden_states, strict=True)]
        return self.fc(torch.cat(list(aux_hidden_states), -1), self.input_norm)

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        x = self.first(self.embed_tokens.lookup(input_ids), features, batch)
        for layer in self.layers.values():
            x = layer(x, batch)
        return self.norm(x) if self.config.norm_output else x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.apply_head(hidden, None if self.config.norm_output else self.norm)
