"""Multi-head latent attention (MLA), from DeepSeek-V2: the projections around a `LatentAttention`."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.latent import LatentAttention, LatentSpec
from modeling.layers.linear import Linear
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.rotary import rotary_from_config, yarn_mscale

LATENT_EPS = 1e-6
"""In DeepSeek's models, the norms of the latents do not follow `rms_norm_eps`."""


def latent_spec(config: Any, adjacent: bool = True) -> LatentSpec:
    rotary = rotary_from_config(config, config.qk_rope_head_dim, adjacent=adjacent)
    scaling = config.rope_parameters
    scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    if scaling["rope_type"] != "default" and scaling.get("mscale_all_dim"):
        scale *= yarn_mscale(scaling["factor"], scaling["mscale_all_dim"]) ** 2
    heads = config.num_attention_heads
    return LatentSpec(heads, config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim, rotary, scale)


class MLA(nn.Module):
    """Keys and values come from one latent. With `q_lora_rank`, the queries come from a latent of their own."""

    def __init__(self, config: Any, spec: LatentSpec, eps: float = LATENT_EPS) -> None:
        super().__init__()
        hidden, bias = config.hidden_size, config.attention_bias
        self.q_rank = config.q_lora_rank
        self.kv_widths = [spec.rank, spec.rotary.width]
        if self.q_rank:
            latents = {"q_a_proj": self.q_rank, "kv_a_proj_with_mqa": sum(self.kv_widths)}
            self.qkv_a_proj = Linear(hidden, latents, bias=bias)
            self.q_a_layernorm = RMSNorm(self.q_rank, eps)
            self.q_b_proj = Linear(self.q_rank, (spec.heads, spec.head_dim), "column")
        else:
            self.q_proj = Linear(hidden, (spec.heads, spec.head_dim), "column")
            self.kv_a_proj_with_mqa = Linear(hidden, sum(self.kv_widths), bias=bias)
        self.kv_a_layernorm = RMSNorm(spec.rank, eps)
        self.kv_b_proj = Linear(spec.rank, (spec.heads, spec.nope_dim + spec.value_dim), "column")
        self.attention: nn.Module = LatentAttention(spec)
        self.o_proj = Linear((spec.heads, spec.value_dim), hidden, "row", bias)

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm, residual: Tensor | None = None) -> Tensor:
        if self.q_rank:
            q_latent, kv = self.qkv_a_proj.split(self.qkv_a_proj(x, norm))
            q = self.q_b_proj(q_latent, self.q_a_layernorm)
        else:
            q, kv = self.q_proj(x, norm), self.kv_a_proj_with_mqa(x, norm)
        latent, rotary_key = kv.split(self.kv_widths, -1)
        out = self.attention(q, self.kv_a_layernorm(latent), rotary_key, self.kv_b_proj.weight, batch)
        return self.o_proj(out, residual=residual)
