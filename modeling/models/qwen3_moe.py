"""Qwen3-MoE: Llama with QK-norm and MoE."""

from typing import Any

from torch import nn

from modeling.layers import Experts, MixtureOfExperts, NormedAttention, RMSNorm, Router, Routing
from modeling.models import llama


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, window=llama.window(config, index))
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.rms_norm_eps) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_experts
        if not count or index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
            return super().feed_forward(config, index)
        return MixtureOfExperts(
            Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1 if config.norm_topk_prob else None)),
            Experts(count, hidden, config.moe_intermediate_size, config.hidden_act),
        )
