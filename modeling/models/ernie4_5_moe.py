"""ERNIE 4.5 with MoE: RoPE on adjacent pairs, shared experts, and softmax routing with a load-balancing bias."""

from typing import Any

import torch
from torch import nn

from modeling.layers import Convert, Drop, Experts, GatedMLP, MixtureOfExperts, Rename, Router, Routing, SelfAttention
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *llama.Model.weight_rules,
        Drop(r"^mtp_"),
        Rename(r"\.(gate\.)?moe_statics\.", ".gate."),
        Convert(r"\.e_score_correction_bias$", lambda bias, config: bias.squeeze(0)),
    )
    implemented = {"use_bias": (False,), "moe_norm_min": (1e-12,), "moe_gate_act": ("softmax",)}

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, llama.attention_spec(config, adjacent=True))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        in_range = config.moe_layer_start_index <= index <= config.moe_layer_end_index
        if (index + 1) % config.moe_layer_interval or not in_range:
            return super().feed_forward(config, index)
        hidden, count, width = config.hidden_size, config.moe_num_experts, config.moe_intermediate_size
        shared = config.moe_num_shared_experts
        return MixtureOfExperts(
            Router(hidden, count, Routing(config.moe_k, norm_order=1), correction_bias=True, dtype=torch.float32),
            Experts(count, hidden, width, config.hidden_act),
            GatedMLP(hidden, shared * width, config.hidden_act) if shared else None,
        )
