"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and DeepStack: the first layers add further outputs of the vision tower."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.layers import NormedAttention, Rename, RMSNorm, Transpose
from modeling.layers.qwen_moe import is_moe_layer, qwen_moe
from modeling.layers.rotary import with_mrope
from modeling.layers.towers import Grids
from modeling.layers.weights import Rules
from modeling.models import llama


class Model(llama.Model):
    vision_class = Grids
    weight_rules: Rules = (Grids.not_text(), Rename(r"^(model\.)?(language_model\.)?", ""))

    def attention(self, config: Any, index: int) -> nn.Module:
        sections = config.rope_parameters.get("mrope_section", (24, 20, 20))
        rotary = with_mrope(llama.full_rope(config), sections, interleaved=True)
        spec = llama.attention_spec(config, rotary=rotary)
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.rms_norm_eps) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm, config.attention_bias)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        x, features = self.embed_inputs(input_ids, batch), batch.images.features
        for level, layer in enumerate(self.layers, 1):
            x = layer(x, batch)
            if features and level < len(features.levels):
                x.index_add_(0, features.token_indices, features.levels[level])
        return self.norm(x)


class TransposeExperts(Transpose):
    """The published experts are stored as [experts, in, out], and transformers saves them as [experts, out, in]."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        inputs = config.moe_intermediate_size if name.endswith("down_proj") else config.hidden_size
        return {name: tensor.mT if tensor.shape[-2] == inputs != tensor.shape[-1] else tensor}


class MoEModel(Model):
    """Qwen3-VL with Qwen3-MoE's experts."""

    weight_rules = (*Model.weight_rules, TransposeExperts(r"\.experts\.(gate_up|down)_proj$"))
    implemented = {"norm_topk_prob": (True,)}

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return qwen_moe(config, normalised=True) if is_moe_layer(config, index) else super().feed_forward(config, index)
