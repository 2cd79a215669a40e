"""Llama 3.2 Vision: Llama with added layers of gated cross-attention, which requests without images skip."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.cross import CrossAttention, CrossAttentionSpec
from modeling.layers import Embedding, Head, Linear, Norm, Rename, RMSNorm, SelfAttention, parameter
from modeling.layers.towers import Encoder
from modeling.models import llama

TOWER = {"image_size": 448, "patch_size": 14, "max_num_tiles": 4}
"""The defaults of the tower's keys that size the cross-attention's KV cache."""
EXTRA_TOKENS = 8
"""The number of tokens that have an embedding but no logit. The image placeholder is the first."""


class ImageAttention(nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        dense = llama.attention_spec(config, rotary=None)
        tower = TOWER | getattr(config, "vision_config", {})
        heads, kv_heads = (dense.heads, dense.head_dim), (dense.kv_heads, dense.head_dim)
        self.q_proj = Linear(config.hidden_size, heads, "column")
        self.kv_proj = Linear(config.hidden_size, {"k_proj": kv_heads, "v_proj": kv_heads}, "column")
        self.q_norm, self.k_norm = (RMSNorm(dense.head_dim, config.rms_norm_eps) for _ in "qk")
        tile_tokens = (tower["image_size"] // tower["patch_size"]) ** 2 + 1
        self.attention = CrossAttention(CrossAttentionSpec(dense, tower["max_num_tiles"], tile_tokens))
        self.o_proj = Linear(heads, config.hidden_size, "row")

    def forward(self, x: Tensor, states: Tensor | None, batch: ForwardBatch, norm: Norm) -> Tensor:
        heads = (-1, len(self.q_norm.weight))
        q = self.q_norm(self.q_proj(x, norm).unflatten(1, heads))
        k = v = None
        if states is not None:
            k, v = (segment.unflatten(1, heads) for segment in self.kv_proj.split(self.kv_proj(states)))
            k = self.k_norm(k)
        return self.o_proj(self.attention(q, k, v, batch))


class CrossBlock(nn.Module):
    def __init__(self, config: Any, mlp: nn.Module) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.cross_attn, self.cross_attn_attn_gate = ImageAttention(config), parameter(1)
        self.mlp, self.cross_attn_mlp_gate = mlp, parameter(1)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        if (encoder := batch.images.encoder) is None:
            return x
        x = x + self.cross_attn_attn_gate.tanh() * self.cross_attn(x, encoder.states, batch, self.input_layernorm)
        y = self.mlp(x, norm=self.post_attention_layernorm).where(encoder.after_image[:, None] > 0, 0)
        return x + self.cross_attn_mlp_gate.tanh() * y


class Model(llama.Model):
    vision_class = Encoder
    weight_rules = (Encoder.not_text(), Rename(r"^(model\.)?language_model\.", ""), *llama.Model.weight_rules)

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.lm_head = Head(self.embed_tokens, tied=False)
        self.embed_tokens = Embedding(config.vocab_size + EXTRA_TOKENS, config.hidden_size)

    def block(self, config: Any, index: int) -> nn.Module:
        if index in config.cross_attention_layers:
            return CrossBlock(config, self.feed_forward(config, index))
        return super().block(config, index)

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, llama.attention_spec(config))
