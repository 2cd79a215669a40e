"""DeepSeek-V3.2: V3's MLA and DeepSeekMoE, with sparse attention (DSA): an indexer selects the top-k tokens."""

from typing import Any

from torch import nn

from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe
from modeling.layers.dsa import DSA, indexed_spec
from modeling.layers.weights import DropMTPLayers
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (*llama.Model.weight_rules, DropMTPLayers(r"^layers\.(\d+)\."))
    implemented = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "attention_bias": (False,),
        "rope_interleave": (True,),
    }

    def attention(self, config: Any, index: int) -> nn.Module:
        return DSA(config, indexed_spec(config))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if config.mlp_layer_types[index] == "sparse":
            return deepseek_moe(config, aux_loss_free_router(config))
        return super().feed_forward(config, index)
