"""LFM2, dense and MoE: most layers are a gated short convolution, and the rest are GQA with QK-norm."""

from typing import Any

from torch import nn

from modeling.errors import unknown
from modeling.layers import Experts, GatedMLP, MixtureOfExperts, NormedAttention, RMSNorm, Router, Routing, renames
from modeling.layers.short_conv import ShortConv
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "embedding_norm": "norm", "self_attn.out_proj": "self_attn.o_proj"}),
        *renames({"conv.weight": "conv_weight", "conv.bias": "conv_bias", "conv": "self_attn"}),
        *renames({"operator_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
        *renames({"feed_forward": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
        *renames({"expert_bias": "gate.e_score_correction_bias", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}),
    )

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "conv":
            return ShortConv(config.hidden_size, config.conv_L_cache, config.conv_bias)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "conv"))
        spec = llama.attention_spec(config)
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.norm_eps) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        width = config.intermediate_size
        if config.block_auto_adjust_ff_dim:
            width = int(2 * width / 3)
            if (factor := config.block_ffn_dim_multiplier) is not None:
                width = -(-int(factor * width) // config.block_multiple_of) * config.block_multiple_of
        return GatedMLP(config.hidden_size, width)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.norm_eps)


class MoEModel(Model):
    """LFM2 with MoE."""

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_experts
        if index < config.num_dense_layers:
            return GatedMLP(hidden, config.intermediate_size)
        norm = 1 if config.norm_topk_prob else None
        routing = Routing(config.num_experts_per_tok, "sigmoid", norm, config.routed_scaling_factor)
        router = Router(hidden, count, routing, correction_bias=config.use_expert_bias)
        return MixtureOfExperts(router, Experts(count, hidden, config.moe_intermediate_size))
