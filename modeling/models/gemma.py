"""Gemma 1 and 2: Llama with scaled embeddings, GeGLU, and norms that multiply by 1 + weight."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.layers import GatedMLP, RMSNorm, SelfAttention
from modeling.layers.mlp import geglu_activation
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.models import llama


class Model(llama.Model):
    implemented = {"use_bidirectional_attention": (False,)}

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size, geglu_activation(config))

    def embed(self, input_ids: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        return x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype)  # rounded first, as in training


class Gemma2Model(Model):
    """Gemma 2: Gemma in sandwich blocks, with sliding windows and soft caps."""

    overflows_float16 = True
    block_class = SandwichBlock

    def attention(self, config: Any, index: int) -> nn.Module:
        scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
        spec = llama.attention_spec(config, scale=scale, soft_cap=cap, window=llama.window(config, index))
        return SelfAttention(config.hidden_size, spec, config.attention_bias)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
