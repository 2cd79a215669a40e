"""OLMo 2: Llama with norms after the sublayers, and QK-norm across all heads."""

from typing import Any

from torch import nn

from modeling.layers.attention import FullWidthNormedAttention
from modeling.layers.blocks import PostNormBlock
from modeling.models import llama


class Model(llama.Model):
    block_class = PostNormBlock

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config)
        return FullWidthNormedAttention(config.hidden_size, spec, config.rms_norm_eps, config.attention_bias)
