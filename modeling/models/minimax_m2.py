"""MiniMax-M2: GQA with QK-norm across all heads and partial RoPE, and MoE with sigmoid scores in every layer."""

from typing import Any

import torch
from torch import nn

from modeling.layers import Experts, MixtureOfExperts, Router, Routing, renames
from modeling.layers.attention import FullWidthNormedAttention
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
        *renames({"mlp.e_score_correction_bias": "mlp.gate.e_score_correction_bias"}),
    )
    implemented = {
        "scoring_func": ("sigmoid",),
        "use_routing_bias": (True,),
        "use_qk_norm": (True,),
        "qk_norm_type": ("per_layer",),
        "shared_intermediate_size": (0,),
        "sliding_window": (),
    }

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, rotary=llama.partial_rope(config))
        return FullWidthNormedAttention(config.hidden_size, spec, config.rms_norm_eps)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_local_experts
        routing = Routing(config.num_experts_per_tok, "sigmoid", norm_order=1)
        return MixtureOfExperts(
            Router(hidden, count, routing, correction_bias=True, dtype=torch.float32),
            Experts(count, hidden, config.intermediate_size, config.hidden_act),
        )
