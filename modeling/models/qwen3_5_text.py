"""Qwen3.5 and Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and norms of 1 + weight."""

from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from modeling.attention import AttentionSpec
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.errors import unknown
from modeling.layers import Experts, GatedMLP, MixtureOfExperts, RMSNorm, Router, Routing
from modeling.layers.gated_attention import GatedAttention
from modeling.layers.gated_delta_net import GatedDeltaNet
from modeling.layers.rotary import rotary_from_config, with_mrope
from modeling.layers.towers import Grids
from modeling.layers.weights import Drop, Regroup, Rename, Rules, renames
from modeling.models import llama


class Model(llama.Model):
    weight_rules: Rules = (
        Drop(r"^(mtp|(model\.)?visual)\."),
        Rename(r"^(model\.)?(language_model\.)?", ""),
        *renames({"linear_attn": "self_attn", "conv1d.weight": "conv_weight", "shared_expert": "shared_experts"}),
    )
    vision_class = Grids
    implemented: ClassVar[dict[str, tuple[Any, ...]]] = {"hidden_act": ("silu", "swish"), "attn_output_gate": (True,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            return self.gated_delta_net(config)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        return self.full_attention(config)

    def full_attention(self, config: Any) -> nn.Module:
        q_norm, k_norm = (RMSNorm(config.head_dim, config.rms_norm_eps, offset=1.0) for _ in "qk")
        return GatedAttention(config.hidden_size, self.attention_spec(config), q_norm, k_norm, config.attention_bias)

    def attention_spec(self, config: Any) -> AttentionSpec:
        heads, size = config.num_attention_heads, config.head_dim
        rotary = rotary_from_config(config, int(size * config.rope_parameters.get("partial_rotary_factor", 1)))
        if config.model_type != "qwen3_next":
            rotary = with_mrope(rotary, config.rope_parameters.get("mrope_section", (11, 11, 10)), interleaved=True)
        return AttentionSpec(heads, config.num_key_value_heads or heads, size, rotary=rotary)

    def gated_delta_net(self, config: Any, silu_gate: bool = True) -> nn.Module:
        heads = (config.linear_num_key_heads, config.linear_num_value_heads)
        sizes = (config.linear_key_head_dim, config.linear_value_head_dim)
        spec = GatedDeltaSpec(*heads, *sizes, config.linear_conv_kernel_dim)
        return GatedDeltaNet(config.hidden_size, spec, self.projections(spec), config.rms_norm_eps, silu_gate)

    def projections(self, spec: GatedDeltaSpec) -> Mapping[str, int]:
        """The checkpoint's names and widths for Gated DeltaNet's projection to [q k v z b a]."""
        heads, values = spec.value_heads, spec.value_heads * spec.value_dim
        return {"in_proj_qkv": spec.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)


def mixture(config: Any, normalised: bool) -> MixtureOfExperts:
    hidden, count = config.hidden_size, config.num_experts
    return MixtureOfExperts(
        Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1 if normalised else None)),
        Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        GatedMLP(hidden, config.shared_expert_intermediate_size, config.hidden_act),
        gated=True,
    )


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
