"""GLM-5: DeepSeek-V3.2's sparse attention (DSA) and MoE. Some layers reuse an earlier indexer's selection."""

from typing import Any

from torch import nn

from modeling.attention.specs.indexed import Selection
from modeling.errors import ModelingError
from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe
from modeling.layers.dsa import DSA, ReusingDSA, indexed_spec
from modeling.layers.weights import DropMTPLayers
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (*llama.Model.weight_rules, DropMTPLayers(r"^layers\.(\d+)\."))
    implemented = {
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "moe_layer_freq": (1,),
        "attention_bias": (False,),
        "mlp_bias": (False,),
        "rope_interleave": (True,),
        "indexer_rope_interleave": (True,),
    }

    def __init__(self, config: Any) -> None:
        if config.indexer_types[0] != "full" or not set(config.indexer_types) <= {"full", "shared"}:
            raise ModelingError("indexer_types must start with 'full', and may go on with that or 'shared'.")
        self.selection = Selection()
        super().__init__(config)

    def attention(self, config: Any, index: int) -> nn.Module:
        llama.require_full_rope(config, config.rope_parameters)
        kind = DSA if config.indexer_types[index] == "full" else ReusingDSA
        return kind(config, indexed_spec(config, adjacent=True), self.selection)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if config.mlp_layer_types[index] == "sparse":
            return deepseek_moe(config, aux_loss_free_router(config))
        return super().feed_forward(config, index)
