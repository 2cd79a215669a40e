"""Helium: Llama with RoPE on adjacent pairs, and no bias on attention's output."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention
from modeling.models import llama


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, adjacent=True)
        return SelfAttention(config.hidden_size, spec, config.attention_bias, output_bias=False)
