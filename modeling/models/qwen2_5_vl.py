"""Qwen2.5-VL: Qwen2.5 with a vision tower, and M-RoPE with its three axes one after another."""

from typing import Any

from torch import nn

from modeling.layers import Rename, SelfAttention
from modeling.layers.rotary import with_mrope
from modeling.layers.towers import Grids
from modeling.models import llama


class Model(llama.Model):
    vision_class = Grids
    weight_rules = (Grids.not_text(), Rename(r"^(model\.)?(language_model\.)?", ""))

    def attention(self, config: Any, index: int) -> nn.Module:
        sections = config.rope_parameters.get("mrope_section", (16, 24, 24))
        rotary = with_mrope(llama.full_rope(config), sections, interleaved=False)
        spec = llama.attention_spec(config, window=llama.window(config, index), rotary=rotary)
        return SelfAttention(config.hidden_size, spec, bias=True, output_bias=False)
