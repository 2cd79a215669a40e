"""GLM-4-0414 and GLM-Z1: GLM-4's attention in sandwich blocks."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention, renames
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *llama.Model.weight_rules,
        *renames({"post_attention_layernorm": "pre_feedforward_layernorm"}),
        *renames({"post_self_attn_layernorm": "post_attention_layernorm"}),
        *renames({"post_mlp_layernorm": "post_feedforward_layernorm"}),
    )
    block_class = SandwichBlock

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, rotary=llama.partial_rope(config, adjacent=True))
        return SelfAttention(config.hidden_size, spec, config.attention_bias, output_bias=False)
