"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and norms of 1 + weight."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.errors import unknown
from modeling.layers import RMSNorm, qwen_hybrid
from modeling.layers.qwen_hybrid import mixture
from modeling.layers.towers import Grids
from modeling.layers.weights import Regroup
from modeling.models import llama


class Model(llama.Model):
    weight_rules = qwen_hybrid.WEIGHT_RULES
    vision_class = Grids
    implemented = qwen_hybrid.IMPLEMENTED

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            return qwen_hybrid.gated_delta_net(config, self.projections)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        spec = qwen_hybrid.attention_spec(config, mrope=config.model_type.startswith("qwen3_5"))
        return qwen_hybrid.gated_attention(config, spec)

    def projections(self, spec: GatedDeltaSpec) -> Mapping[str, int]:
        return qwen_hybrid.split_projections(spec)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)


class MoEModel(Model):
    """Qwen3.5 with MoE, and one shared expert behind a gate."""

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return mixture(config, normalised=True)


def value_heads_per_key(config: Any) -> int:
    return config.linear_num_value_heads // config.linear_num_key_heads


def qkvz_widths(config: Any) -> list[int]:
    return [config.linear_key_head_dim] * 2 + [value_heads_per_key(config) * config.linear_value_head_dim] * 2


class NextModel(Model):
    """Qwen3-Next: Qwen3.5 with MoE, whose recurrent projections are stored key head by key head."""

    weight_rules = (
        *Model.weight_rules,
        Regroup(r"\.in_proj_qkvz\.", qkvz_widths),
        Regroup(r"\.in_proj_ba\.", lambda config: [value_heads_per_key(config)] * 2),
    )

    def projections(self, spec: GatedDeltaSpec) -> Mapping[str, int]:
        return {"in_proj_qkvz": spec.channels + spec.value_heads * spec.value_dim, "in_proj_ba": 2 * spec.value_heads}

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if not config.num_experts or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(config, index)
        return mixture(config, config.norm_topk_prob)
