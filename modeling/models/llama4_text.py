"""Llama 4: chunked attention with RoPE, global attention without, and routing weights on the experts' inputs."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.variants import ChunkedAttention, ChunkedSpec
from modeling.errors import ModelingError, unknown
from modeling.layers import Drop, GatedMLP, Norm, Rename, SelfAttention, Transpose, renames
from modeling.layers.elementwise import QKVNorm
from modeling.layers.experts import Experts, MixtureOfExperts, Router, Routes, Routing
from modeling.models import llama


class Attention(SelfAttention):
    """RoPE layers may norm q and k, with no weight. The others may scale q up with the logarithm of the position."""

    def __init__(self, config: Any, index: int) -> None:
        kind, has_rope = config.layer_types[index], config.no_rope_layers[index]  # 1 means RoPE, despite the name.
        spec = llama.attention_spec(config, adjacent=True) if has_rope else llama.attention_spec(config, rotary=None)
        super().__init__(config.hidden_size, spec, config.attention_bias)
        if kind == "chunked_attention":
            self.attention = ChunkedAttention(ChunkedSpec(spec, config.attention_chunk_size))  # type: ignore[assignment]
        elif kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "chunked_attention"))
        self.qk_norm = QKVNorm(spec.head_dim, config.rms_norm_eps) if has_rope and config.use_qk_norm else None
        if self.qk_norm and spec.rotary and spec.rotary.mscale != 1:  # Else the norm commutes with RoPE.
            raise ModelingError("use_qk_norm is not implemented with a RoPE scaling that changes the amplitude.")
        self.beta = config.attn_scale if config.attn_temperature_tuning and not has_rope else 0
        if (period := config.floor_scale) < 1:
            raise ModelingError(f"floor_scale must be at least 1, not {period}.")
        self.period = period

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.project(x, norm)
        if self.qk_norm:
            q, k = self.qk_norm(q, k)
        if self.beta:
            attn_scale = 1 + self.beta * ((batch.positions + 1) // self.period).float().log1p()
            q = (q * attn_scale[:, None]).to(q.dtype)
        return self.o_proj(self.attention(q, k, v, batch), residual=residual)


class InputWeightedMoE(MixtureOfExperts):
    """An MoE whose routing weights scale the experts' inputs, not their outputs."""

    def routed(self, x: Tensor, routes: Routes, residual: Tensor | None) -> Tensor:
        for ids, weights in zip(routes.ids.split(1, 1), routes.weights.split(1, 1), strict=True):
            residual = self.experts((x * weights).to(x.dtype), Routes(ids, weights.new_ones(weights.shape)), residual)
        assert residual is not None
        return residual


class Model(llama.Model):
    weight_rules = (
        Drop(r"^(model\.)?(vision_model|multi_modal_projector)\."),
        Rename(r"^(model\.)?language_model\.", ""),
        *llama.Model.weight_rules,
        *renames({"feed_forward": "mlp", "router": "gate", "shared_expert": "shared_experts"}),
        Transpose(r"experts\.(gate_up|down)_proj$"),
    )

    def attention(self, config: Any, index: int) -> nn.Module:
        return Attention(config, index)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, width, count = config.hidden_size, config.intermediate_size, config.num_local_experts
        if index not in config.moe_layers:
            return GatedMLP(hidden, config.intermediate_size_mlp, config.hidden_act)
        return InputWeightedMoE(
            Router(hidden, count, Routing(config.num_experts_per_tok, "sigmoid")),
            Experts(count, hidden, width, config.hidden_act),
            GatedMLP(hidden, width, config.hidden_act),
        )
