"""DeepSeek-V3 and R1: V2 with sigmoid scores, and a bias that balances the experts' load."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from modeling.layers import Router, Routing
from modeling.layers.weights import Rule
from modeling.models import deepseek_v2


class DropDraftLayers(Rule):
    """The layers after the last one predict further tokens, for training and for speculation."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        beyond = int(re.findall(self.pattern, name)[0]) - config.num_hidden_layers
        drafts = getattr(config, "num_nextn_predict_layers", getattr(config, "num_mtp_layers", 0))
        return {} if 0 <= beyond < drafts else {name: tensor}


class Model(deepseek_v2.Model):
    weight_rules = (*deepseek_v2.Model.weight_rules, DropDraftLayers(r"^layers\.(\d+)\."))
    implemented: ClassVar[Mapping[str, Any]] = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",)}

    def attention(self, config: Any, index: int) -> nn.Module:
        return deepseek_v2.Attention(config, deepseek_v2.latent_spec(config, adjacent=bool(config.rope_interleave)))

    def router(self, config: Any) -> Router:
        routing = Routing(
            config.num_experts_per_tok,
            "sigmoid",
            norm=1 if config.norm_topk_prob else None,
            scale=config.routed_scaling_factor,
            groups=config.n_group,
            top_groups=config.topk_group,
            group_best=2,
        )
        return Router(config.hidden_size, config.n_routed_experts, routing, corrected=True)
