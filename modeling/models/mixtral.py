"""Mixtral: Llama with MoE and a sliding window."""

from typing import Any

from torch import nn

from modeling.layers import Experts, MixtureOfExperts, Router, Routing, SelfAttention, renames
from modeling.models import llama

EXPERT_NAMES = renames({"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"})


class Model(llama.Model):
    weight_rules = (*llama.Model.weight_rules, *EXPERT_NAMES)

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, llama.attention_spec(config, window=llama.window(config, index)))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_local_experts
        return MixtureOfExperts(
            Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1)),
            Experts(count, hidden, config.intermediate_size, config.hidden_act),
        )
