"""Qwen1.5, Qwen2 and Qwen2.5: Llama with biases on q, k and v."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention
from modeling.models import llama


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, window=llama.window(config, index))
        return SelfAttention(config.hidden_size, spec, bias=True, output_bias=False)
