"""Qwen3.5 with experts, and one shared expert behind a gate."""

from typing import Any

from torch import nn

from modeling.layers import Experts, GatedMLP, MixtureOfExperts, Rename, Router, Routing
from modeling.models import qwen3_5_text


def mixture(config: Any, normalised: bool) -> MixtureOfExperts:
    hidden, count = config.hidden_size, config.num_experts
    return MixtureOfExperts(
        Router(hidden, count, Routing(config.num_experts_per_tok, norm=1 if normalised else None)),
        Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        GatedMLP(hidden, config.shared_expert_intermediate_size, config.hidden_act),
        gated=True,
    )


class Model(qwen3_5_text.Model):
    weight_rules = (*qwen3_5_text.Model.weight_rules, Rename(r"\.shared_expert\.", ".shared_experts."))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return mixture(config, normalised=True)
