"""OLMo 3: OLMo 2's blocks, with sliding windows, and RoPE scaling in the full layers only."""

from typing import Any

from torch import nn

from modeling.attention import RotarySpec
from modeling.errors import ModelingError
from modeling.layers import rotary_from_config
from modeling.layers.attention import FullWidthNormedAttention
from modeling.layers.blocks import PostNormBlock
from modeling.models import llama


def rope(config: Any, index: int) -> RotarySpec:
    kinds = config.rope_parameters
    # transformers gives a flat rope_theta to the full layers only.
    if len({parameters["rope_theta"] for parameters in kinds.values()}) > 1:
        raise ModelingError("OLMo 3 needs the same rope_theta for each kind of layer in rope_parameters.")
    parameters = kinds[config.layer_types[index]]
    llama.require_full_rope(config, parameters)
    return rotary_from_config(config, llama.attention_spec(config, rotary=None).head_dim, parameters)


class Model(llama.Model):
    block_class = PostNormBlock

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, rotary=rope(config, index), window=llama.window(config, index))
        return FullWidthNormedAttention(config.hidden_size, spec, config.rms_norm_eps, config.attention_bias)
