"""Phi-3 and Phi-4: Llama with partial RoPE and a sliding window."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention
from modeling.models import llama


class Model(llama.Model):
    implemented = {"attention_bias": (False,), "mlp_bias": (False,), "lm_head_bias": (False,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        rotary = llama.partial_rope(config, original_max_position_embeddings=config.original_max_position_embeddings)
        spec = llama.attention_spec(config, rotary=rotary, window=config.sliding_window)
        return SelfAttention(config.hidden_size, spec)
