"""MiniCPM5-MoE: GQA with a sigmoid gate on its output, and DeepSeek-V3's experts."""

from typing import Any

import torch
from torch import nn

from modeling.layers import renames
from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe
from modeling.layers.gated_attention import GatedAttention
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (*llama.Model.weight_rules, *renames({"q_gate_proj": "q_proj"}))
    implemented = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "mlp_bias": (False,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        return GatedAttention(config.hidden_size, llama.attention_spec(config), bias=config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if config.mlp_layer_types[index] == "sparse":
            return deepseek_moe(config, aux_loss_free_router(config, dtype=torch.float32))
        return super().feed_forward(config, index)
