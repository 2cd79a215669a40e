"""Qwen3-MoE: Qwen3 with experts."""

from typing import Any

from torch import nn

from modeling.layers import Experts, MixtureOfExperts, Router, Routing
from modeling.models import qwen3


class Model(qwen3.Model):
    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_experts
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(config, index)
        return MixtureOfExperts(
            Router(hidden, count, Routing(config.num_experts_per_tok, norm=1 if config.norm_topk_prob else None)),
            Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        )
