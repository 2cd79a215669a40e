"""Qwen3-MoE: Llama with QK-norm and MoE."""

from typing import Any

from torch import nn

from modeling.layers import NormedAttention, RMSNorm
from modeling.layers.qwen_moe import is_moe_layer, qwen_moe
from modeling.models import llama


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, window=llama.window(config, index))
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.rms_norm_eps) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if is_moe_layer(config, index):
            return qwen_moe(config, config.norm_topk_prob)
        return super().feed_forward(config, index)
