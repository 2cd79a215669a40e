"""Gemma2: Gemma's embeddings, GeGLU and norms, in sandwich blocks, with sliding windows and soft caps."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.layers import GatedMLP, RMSNorm, SelfAttention
from modeling.layers.mlp import geglu_activation
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.models import llama


def attention_spec(config: Any, index: int, **changes: Any) -> AttentionSpec:
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    return llama.attention_spec(config, scale=scale, soft_cap=cap, window=llama.window(config, index), **changes)


class Model(llama.Model):
    overflows_float16 = True
    implemented = {"use_bidirectional_attention": (False,)}

    def block(self, config: Any, index: int) -> nn.Module:
        attention, mlp = self.attention(config, index), self.feed_forward(config, index)
        return SandwichBlock(attention, mlp, lambda: self.new_norm(config))

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, attention_spec(config, index), config.attention_bias)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size, geglu_activation(config))

    def embed(self, input_ids: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        return x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype)  # rounded first, as in training

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
