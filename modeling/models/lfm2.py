"""LFM2, dense and MoE: most layers are a gated short convolution, and the rest are GQA with QK-norm."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.errors import unknown
from modeling.layers import Experts, GatedMLP, MixtureOfExperts, Norm, RMSNorm, Router, Routing, SelfAttention, renames
from modeling.layers.elementwise import QKVNorm
from modeling.layers.short_conv import ShortConv
from modeling.models import llama


class Attention(SelfAttention):
    def __init__(self, hidden: int, spec: AttentionSpec, eps: float) -> None:
        super().__init__(hidden, spec)
        self.q_layernorm, self.k_layernorm = (RMSNorm(spec.head_dim, eps) for _ in "qk")
        self.qk_norm = QKVNorm(spec.head_dim, eps)

    def project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        q, k, v = super().project(x, norm)
        return *self.qk_norm(q, k, weights=(self.q_layernorm.weight, self.k_layernorm.weight)), v


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "embedding_norm": "norm", "self_attn.out_proj": "self_attn.o_proj"}),
        *renames({"conv.weight": "filters", "conv.bias": "filter_bias", "conv": "self_attn"}),
        *renames({"operator_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
        *renames({"feed_forward": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
        *renames({"expert_bias": "gate.e_score_correction_bias"}),
    )

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "conv":
            return ShortConv(config.hidden_size, config.conv_L_cache, config.conv_bias)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "conv"))
        return Attention(config.hidden_size, llama.attention_spec(config), config.norm_eps)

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
    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_experts
        if index < config.num_dense_layers:
            return GatedMLP(hidden, config.intermediate_size)
        norm = 1 if config.norm_topk_prob else None
        routing = Routing(config.num_experts_per_tok, "sigmoid", norm, config.routed_scaling_factor)
        router = Router(hidden, count, routing, corrected=config.use_expert_bias)
        return MixtureOfExperts(router, Experts(count, hidden, config.moe_intermediate_size))
