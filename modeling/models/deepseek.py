"""DeepSeek-MoE: Llama with many small experts and a few shared ones."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from modeling.layers import Router, Routing
from modeling.layers.deepseek_moe import deepseek_moe, is_moe_layer
from modeling.models import llama


class Model(llama.Model):
    config_defaults = llama.DEFAULTS | {
        "n_routed_experts": None,
        "n_shared_experts": None,
        "first_k_dense_replace": 0,
        "norm_topk_prob": False,
    }
    implemented: ClassVar[Mapping[str, Any]] = {"scoring_func": ("softmax",)}

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if not is_moe_layer(config, index):
            return super().feed_forward(config, index)
        top_k = config.num_experts_per_tok
        routing = Routing(top_k, norm_order=1 if config.norm_topk_prob and top_k > 1 else None)
        return deepseek_moe(config, Router(config.hidden_size, config.n_routed_experts, routing))
