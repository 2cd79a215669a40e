"""Ministral 3: Mistral, with queries that grow with the logarithm of the position."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.errors import ModelingError
from modeling.layers import Norm, Rename, SelfAttention
from modeling.layers.towers import Patches
from modeling.models import llama


class Attention(SelfAttention):
    """Queries are multiplied by 1 + beta * ln(1 + position // trained_length)."""

    def __init__(self, hidden: int, spec: AttentionSpec, beta: float, trained_length: int) -> None:
        super().__init__(hidden, spec)
        if not isinstance(trained_length, int) or trained_length < 1:
            raise ModelingError("llama_4_scaling_beta needs a positive original_max_position_embeddings.")
        self.beta, self.trained_length = float(beta), trained_length

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v = self.project(x, norm)
        attn_scale = 1 + self.beta * (batch.positions // self.trained_length).float().log1p()
        return self.o_proj(self.attention((q * attn_scale[:, None]).to(q.dtype), k, v, batch), residual=residual)


class Model(llama.Model):
    def attention(self, config: Any, index: int) -> nn.Module:
        spec, rope = llama.attention_spec(config, window=llama.window(config, index)), config.rope_parameters
        if not (beta := rope.get("llama_4_scaling_beta")):
            return SelfAttention(config.hidden_size, spec)
        return Attention(config.hidden_size, spec, beta, rope.get("original_max_position_embeddings"))


class MultimodalModel(Model):
    """Ministral 3 or Mistral Small 3, with Pixtral's vision tower."""

    vision_class = Patches
    weight_rules = (Patches.not_text(), Rename(r"^(model\.)?language_model\.", ""), *Model.weight_rules)
    implemented = {"model_type": ("ministral3", "mistral")}
