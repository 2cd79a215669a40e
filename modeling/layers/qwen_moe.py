"""Qwen3's mixture of experts, read from Qwen's config keys."""

from typing import Any

from modeling.layers.experts import Experts, MixtureOfExperts, Router, Routing


def is_moe_layer(config: Any, index: int) -> bool:
    on_period = (index + 1) % config.decoder_sparse_step == 0
    return bool(config.num_experts) and index not in config.mlp_only_layers and on_period


def qwen_moe(config: Any, normalised: bool) -> MixtureOfExperts:
    hidden, count = config.hidden_size, config.num_experts
    return MixtureOfExperts(
        Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1 if normalised else None)),
        Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
    )
