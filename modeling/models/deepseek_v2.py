"""DeepSeek-V2: Llama with MLA and DeepSeekMoE, whose experts are in groups."""

from typing import Any

from torch import nn

from modeling.layers import Router, Routing
from modeling.layers.deepseek_moe import deepseek_moe, is_moe_layer
from modeling.layers.mla import MLA, latent_spec
from modeling.models import llama


class Model(llama.Model):
    implemented = {"scoring_func": ("softmax",), "topk_method": ("greedy", "group_limited_greedy")}

    def attention(self, config: Any, index: int) -> nn.Module:
        return MLA(config, latent_spec(config))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if not is_moe_layer(config, index):
            return super().feed_forward(config, index)
        routing = Routing(config.num_experts_per_tok, scale=config.routed_scaling_factor)
        if config.norm_topk_prob and routing.top_k > 1:
            routing = routing._replace(norm_order=1, scale=1.0)
        if config.topk_method == "group_limited_greedy":
            routing = routing._replace(groups=config.n_group, top_groups=config.topk_group)
        return deepseek_moe(config, Router(config.hidden_size, config.n_routed_experts, routing))
