"""DeepSeekMoE: many small routed experts and a few shared ones, read from DeepSeek's config keys."""

from typing import Any

import torch

from modeling.layers.experts import Experts, MixtureOfExperts, Router, Routing
from modeling.layers.mlp import GatedMLP


def is_moe_layer(config: Any, index: int) -> bool:
    on_period = index % getattr(config, "moe_layer_freq", 1) == 0
    return bool(config.n_routed_experts) and index >= config.first_k_dense_replace and on_period


def deepseek_moe(config: Any, router: Router, limit: float | None = None) -> MixtureOfExperts:
    hidden, function, bias = config.hidden_size, config.hidden_act, getattr(config, "mlp_bias", False)
    width, shared = config.moe_intermediate_size, config.n_shared_experts
    return MixtureOfExperts(
        router,
        Experts(len(router.weight), hidden, width, function, limit=limit),
        GatedMLP(hidden, shared * width, function, bias, limit) if shared else None,
    )


def aux_loss_free_router(config: Any, experts: int | None = None, dtype: torch.dtype | None = None) -> Router:
    """DeepSeek-V3's router: sigmoid scores, experts in groups, and a bias that balances their load."""
    routing = Routing(
        config.num_experts_per_tok,
        "sigmoid",
        norm_order=1 if config.norm_topk_prob else None,
        scale=config.routed_scaling_factor,
        groups=config.n_group,
        top_groups=config.topk_group,
        top_k_per_group=2,
    )
    count = config.n_routed_experts if experts is None else experts
    return Router(config.hidden_size, count, routing, correction_bias=True, dtype=dtype)
