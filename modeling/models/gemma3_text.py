"""Gemma3: Gemma2's blocks with QK-norm, and other RoPE settings in the sliding-window layers."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.layers import GatedMLP, NormedAttention, Rename, RMSNorm, rotary_from_config
from modeling.layers.mlp import geglu_activation
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.layers.towers import Pooled
from modeling.models import llama


class Model(llama.Model):
    overflows_float16 = True
    implemented = {"use_bidirectional_attention": (False,)}
    block_class = SandwichBlock

    def attention(self, config: Any, index: int) -> nn.Module:
        rotary = rotary_from_config(config, config.head_dim, config.rope_parameters[config.layer_types[index]])
        scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
        window = llama.window(config, index)
        images = self.vision_class is not None
        spec = llama.attention_spec(
            config, scale=scale, soft_cap=cap, window=window, rotary=rotary, bidirectional=images
        )
        q_norm, k_norm = (RMSNorm(config.head_dim, config.rms_norm_eps, offset=1.0) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps, offset=1.0)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size, geglu_activation(config))

    def embed(self, input_ids: Tensor) -> Tensor:
        x = self.embed_tokens(input_ids)
        return x * torch.tensor(self.config.hidden_size**0.5, dtype=x.dtype)  # rounded first, as in training

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits


class MultimodalModel(Model):
    """Gemma 3 with its vision tower.

    The tokens of an image attend to each other both ways.
    """

    vision_class = Pooled
    weight_rules = (Pooled.not_text(), Rename(r"^(model\.)?language_model\.", ""), *Model.weight_rules)
