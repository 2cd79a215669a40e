"""Muse Glimmer: sandwich blocks, gated attention with weightless QK-norm, and no RoPE in the full-attention layers."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.errors import ModelingError
from modeling.layers import GatedMLP, Norm, Rename, RMSNorm, SelfAttention
from modeling.layers.elementwise import QKVNorm, SigmoidGate, SoftCap
from modeling.layers.embedding import NormedEmbedding
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.layers.towers import AdaptedGrids
from modeling.models import llama


class Attention(SelfAttention):
    """o_proj(attention(norm(q), norm(k), v) * sigmoid(gate_proj(x)))"""

    def __init__(self, hidden: int, spec: AttentionSpec, eps: float) -> None:
        super().__init__(hidden, spec, gates={"gate_proj": (spec.heads, spec.head_dim)})
        self.qk_norm, self.gate = QKVNorm(spec.head_dim, eps), SigmoidGate()

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v, gate = self.project(x, norm)
        y = self.attention(*self.qk_norm(q, k), v, batch)
        return self.o_proj(self.gate(y, gate.unflatten(1, (-1, self.qk_norm.head_dim))), residual=residual)


class Model(llama.Model):
    vision_class = AdaptedGrids
    weight_rules = (AdaptedGrids.not_text(), Rename(r"^(model\.)?(language_model\.)?", ""))
    implemented = {"attention_bias": (False,)}

    def __init__(self, config: Any) -> None:
        if len(config.layer_rope_theta) < config.num_hidden_layers:
            raise ModelingError("layer_rope_theta needs a number for each layer.")
        if set(config.layer_rope_theta) - {0, config.rope_parameters["rope_theta"]}:
            raise ModelingError("Each layer_rope_theta must be 0, for no RoPE, or equal to rope_theta.")
        super().__init__(config)
        self.soft_cap = SoftCap(config.final_logit_softcapping)

    def embedding(self, config: Any) -> NormedEmbedding:
        return NormedEmbedding(config.vocab_size, config.hidden_size, config.rms_norm_eps)

    def block(self, config: Any, index: int) -> nn.Module:
        def norm(eps: float = config.rms_norm_eps) -> nn.Module:
            return RMSNorm(config.hidden_size, eps, offset=1.0)

        mlp = GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_activation)
        return SandwichBlock(self.attention(config, index), mlp, norm, lambda: norm(config.post_norm_eps))

    def attention(self, config: Any, index: int) -> nn.Module:
        scale, window = config.qk_scale_factor * config.head_dim**-0.5, llama.window(config, index)
        no_rope: dict[str, Any] = {} if config.layer_rope_theta[index] else {"rotary": None}
        spec = llama.attention_spec(config, scale=scale, window=window, **no_rope)
        return Attention(config.hidden_size, spec, config.rms_norm_eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.soft_cap(self.lm_head(hidden).mul_(self.config.output_multiplier))
