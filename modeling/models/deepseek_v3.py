"""DeepSeek-V3 and R1: Llama with MLA and DeepSeekMoE, routed by sigmoid scores and a load-balancing bias."""

from typing import Any

from torch import nn

from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe, is_moe_layer
from modeling.layers.mla import MLA, latent_spec
from modeling.layers.weights import DropMTPLayers
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (*llama.Model.weight_rules, DropMTPLayers(r"^layers\.(\d+)\."))
    implemented = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def attention(self, config: Any, index: int) -> nn.Module:
        return MLA(config, latent_spec(config, adjacent=bool(config.rope_interleave)))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if is_moe_layer(config, index):
            return deepseek_moe(config, aux_loss_free_router(config))
        return super().feed_forward(config, index)
