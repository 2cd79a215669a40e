"""Bamba: Llama with Mamba-2 in place of attention in most layers, and partial RoPE in the rest."""

from typing import Any

from torch import nn

from modeling.layers import SelfAttention, renames
from modeling.layers.mamba2 import MAMBA2_RULES, bamba_mixer
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "mamba": "self_attn", "feed_forward": "mlp"}),
        *renames({"pre_ff_layernorm": "post_attention_layernorm", "final_layernorm": "norm"}),
        *MAMBA2_RULES,
    )
    implemented = {"hidden_act": ("silu", "swish")}

    def attention(self, config: Any, index: int) -> nn.Module:
        if config.layer_types[index] == "full_attention":
            spec = llama.attention_spec(config, rotary=llama.partial_rope(config))
            return SelfAttention(config.hidden_size, spec, config.attention_bias)
        return bamba_mixer(config)
