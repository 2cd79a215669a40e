"""The blocks that Qwen3-Next, Qwen3.5 and Qwen4 share, read from their configs."""

from collections.abc import Callable, Mapping
from typing import Any

from modeling.attention import AttentionSpec
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.layers.experts import Experts, MixtureOfExperts, Router, Routing
from modeling.layers.gated_attention import GatedAttention
from modeling.layers.gated_delta_net import GatedDeltaNet
from modeling.layers.mlp import GatedMLP
from modeling.layers.norm import RMSNorm
from modeling.layers.rotary import rotary_from_config, rotary_width, with_mrope
from modeling.layers.weights import Drop, Rename, Rules, renames

WEIGHT_RULES: Rules = (
    Drop(r"^(mtp|(model\.)?visual)\."),
    Rename(r"^(model\.)?(language_model\.)?", ""),
    *renames({"linear_attn": "self_attn", "conv1d.weight": "conv_weight", "shared_expert": "shared_experts"}),
)
IMPLEMENTED: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish"), "attn_output_gate": (True,)}


def attention_spec(config: Any, mrope: bool = True) -> AttentionSpec:
    heads, size = config.num_attention_heads, config.head_dim
    rotary = rotary_from_config(config, rotary_width(size, config.rope_parameters))
    if mrope:
        rotary = with_mrope(rotary, config.rope_parameters.get("mrope_section", (11, 11, 10)), interleaved=True)
    return AttentionSpec(heads, config.num_key_value_heads or heads, size, rotary=rotary)


def gated_attention(config: Any, spec: AttentionSpec) -> GatedAttention:
    q_norm, k_norm = (RMSNorm(spec.head_dim, config.rms_norm_eps, offset=1.0) for _ in "qk")
    return GatedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)


def split_projections(spec: GatedDeltaSpec) -> Mapping[str, int]:
    heads, values = spec.value_heads, spec.value_heads * spec.value_dim
    return {"in_proj_qkv": spec.channels, "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}


def gated_delta_net(
    config: Any, projections: Callable[[GatedDeltaSpec], Mapping[str, int]] = split_projections, silu_gate: bool = True
) -> GatedDeltaNet:
    """`projections` gives the checkpoint's names and widths for the projection to [q k v z b a]."""
    heads = (config.linear_num_key_heads, config.linear_num_value_heads)
    sizes = (config.linear_key_head_dim, config.linear_value_head_dim)
    spec = GatedDeltaSpec(*heads, *sizes, config.linear_conv_kernel_dim)
    return GatedDeltaNet(config.hidden_size, spec, projections(spec), config.rms_norm_eps, silu_gate)


def mixture(config: Any, normalised: bool) -> MixtureOfExperts:
    """Routed experts, and one shared expert behind a gate."""
    hidden, count = config.hidden_size, config.num_experts
    return MixtureOfExperts(
        Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1 if normalised else None)),
        Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        GatedMLP(hidden, config.shared_expert_intermediate_size, config.hidden_act),
        gated=True,
    )
