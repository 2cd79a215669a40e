"""Qwen3-Next: Qwen3.5 with MoE, whose recurrent projections are stored key head by key head."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.layers import Regroup, Rename
from modeling.models import qwen3_5_text


def value_heads_per_key(config: Any) -> int:
    return config.linear_num_value_heads // config.linear_num_key_heads


def qkvz_widths(config: Any) -> list[int]:
    return [config.linear_key_head_dim] * 2 + [value_heads_per_key(config) * config.linear_value_head_dim] * 2


class Model(qwen3_5_text.Model):
    weight_rules = (
        *qwen3_5_text.Model.weight_rules,
        Rename(r"\.shared_expert\.", ".shared_experts."),
        Regroup(r"\.in_proj_qkvz\.", qkvz_widths),
        Regroup(r"\.in_proj_ba\.", lambda config: [value_heads_per_key(config)] * 2),
    )

    def projections(self, spec: GatedDeltaSpec) -> Mapping[str, int]:
        return {"in_proj_qkvz": spec.channels + spec.value_heads * spec.value_dim, "in_proj_ba": 2 * spec.value_heads}

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(config, index)
        return qwen3_5_text.mixture(config, config.norm_topk_prob)
