"""Gemma2: Gemma with a norm on both sides of each sublayer, alternating windows, and capped scores and logits."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.layers import SelfAttention
from modeling.models import gemma, llama


def attention_spec(config: Any, index: int, **changes: Any) -> AttentionSpec:
    scale, cap = config.query_pre_attn_scalar**-0.5, config.attn_logit_softcapping
    return llama.attention_spec(config, scale=scale, soft_cap=cap, window=llama.window(config, index), **changes)


class Block(nn.Module):
    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.post_attention_layernorm = norm(), self_attn, norm()
        self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm = norm(), mlp, norm()

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch, norm=self.input_layernorm), residual=x)
        return self.post_feedforward_layernorm(self.mlp(x, norm=self.pre_feedforward_layernorm), residual=x)


class Model(gemma.Model):
    def block(self, config: Any, index: int) -> nn.Module:
        return Block(self.attention(config, index), self.feed_forward(config, index), lambda: self.new_norm(config))

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, attention_spec(config, index), config.attention_bias)

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.lm_head(hidden), self.config.final_logit_softcapping
        return logits.div_(cap).tanh_().mul_(cap) if cap else logits
