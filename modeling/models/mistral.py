"""Mistral: Llama with a sliding window."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention
from modeling.models import llama


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, llama.attention_spec(config, window=llama.window(config, index)))
