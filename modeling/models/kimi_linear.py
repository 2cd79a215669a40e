"""Kimi Linear: Kimi Delta Attention in most layers, MLA without RoPE in the rest, and DeepSeek-V3's experts."""

from typing import Any

from torch import nn

from modeling.attention import RotarySpec
from modeling.attention.specs.latent import LatentSpec
from modeling.errors import unknown
from modeling.layers import renames
from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe
from modeling.layers.kda import KimiDeltaAttention
from modeling.layers.mla import MLA
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "forget_gate": "", "conv1d.weight": "conv_weight", "block_sparse_moe": "mlp"}),
        *renames({"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
    )
    implemented = {"hidden_act": ("silu", "swish"), "mla_use_nope": (True,), "moe_router_activation_func": ("sigmoid",)}

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            sizes = (config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim)
            return KimiDeltaAttention(config.hidden_size, *sizes, config.rms_norm_eps)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        no_rotation = RotarySpec((0.0,) * (config.qk_rope_head_dim // 2))  # MLA's shared key is not rotated.
        widths, scale = (config.qk_nope_head_dim, config.v_head_dim), config.qk_head_dim**-0.5
        return MLA(config, LatentSpec(config.num_attention_heads, config.kv_lora_rank, *widths, no_rotation, scale))

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if config.mlp_layer_types[index] == "sparse":
            return deepseek_moe(config, aux_loss_free_router(config, config.num_local_experts))
        return super().feed_forward(config, index)
