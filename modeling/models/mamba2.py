"""Mamba-2: nothing but its mixer in every layer."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.mamba2 import Mamba2Spec
from modeling.layers import CausalLM, Embedding, Head, RMSNorm, renames
from modeling.layers.mamba2 import MAMBA2_RULES, GatedNorm, Mamba2Mixer, dt_limit

CONTEXT = 1 << 20
"""The context length. Mamba-2 has no positions, and its config names no length."""


class Block(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.layer_norm_epsilon
        sizes = (config.num_heads, config.head_dim, config.n_groups, config.state_size, config.conv_kernel)
        spec = Mamba2Spec(*sizes, dt_limit(config))
        self.norm = RMSNorm(hidden, eps)
        self.mixer = Mamba2Mixer(hidden, spec, GatedNorm(eps, spec.groups), config.use_conv_bias, config.use_bias)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return x + self.mixer(x.to(self.norm.weight.dtype), batch, norm=self.norm)


class Model(CausalLM):
    weight_rules = (
        *renames({"backbone": "", "embeddings": "embed_tokens", "embedding": "embed_tokens", "norm_f": "norm"}),
        *MAMBA2_RULES,
    )
    implemented = {"hidden_act": ("silu", "swish")}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config) for _ in range(config.num_hidden_layers))
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.lm_head = Head(self.embed_tokens, config.tie_word_embeddings)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        embedded = self.embed(input_ids)
        x = embedded.to(torch.float32) if self.config.residual_in_fp32 else embedded
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x).to(embedded.dtype)

    @property
    def context_length(self) -> int:
        return CONTEXT
