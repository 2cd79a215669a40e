"""LFM3: LFM2's gated short convolutions, between sliding-window and full attention with a gate on each head."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch
from modeling.errors import ModelingError
from modeling.layers import GatedMLP, Norm, NormedAttention, Rename, RMSNorm, renames, rotary_from_config
from modeling.layers.elementwise import SigmoidGate
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.layers.short_conv import ShortConv
from modeling.layers.towers import ConvGrids
from modeling.models import llama

SANDWICH_NAMES = {
    "post_operator_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffn_norm": "post_feedforward_layernorm",
}


class HeadGatedAttention(NormedAttention):
    """o_proj(attention(q_norm(q), k_norm(k), v) * sigmoid(g)), with one g for each head."""

    def __init__(self, hidden: int, spec: AttentionSpec, q_norm: Norm, k_norm: Norm) -> None:
        super().__init__(hidden, spec, q_norm, k_norm, gates={"g_proj": (spec.heads, 1)})
        self.gate = SigmoidGate()

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        q, k, v, g = self.qkv_proj.split(self.qkv_proj(x, norm))
        return self.o_proj(self.gate(self.attend(q, k, v, batch), g[:, :, None]), residual=residual)


class Model(llama.Model):
    vision_class = ConvGrids
    weight_rules = (
        ConvGrids.not_text(),
        Rename(r"^(model\.)?(language_model\.)?", ""),
        *renames({"embedding_norm": "norm", "operator_norm": "input_layernorm"}),
        *renames({"self_attn.gate_proj": "self_attn.g_proj"}),
        *renames({"conv.weight": "conv_weight", "conv.bias": "conv_bias", "conv": "self_attn"}),
        *renames({"feed_forward": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
    )
    implemented = {"attention_bias": (False,)}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        norm_names = SANDWICH_NAMES if config.use_sandwich_norm else {"ffn_norm": "post_attention_layernorm"}
        self.weight_rules = (*self.weight_rules, *renames(norm_names))

    def block(self, config: Any, index: int) -> nn.Module:
        block = SandwichBlock if config.use_sandwich_norm else llama.Block
        return block(self.attention(config, index), self.feed_forward(config, index), lambda: self.new_norm(config))

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "conv":
            return ShortConv(config.hidden_size, config.conv_L_cache, config.conv_bias)
        window, rope = llama.window(config, index), config.rope_parameters.get(kind)
        if rope is None:
            raise ModelingError(f"rope_parameters has no entry for the {kind} layers.")
        llama.require_full_rope(config, rope)
        spec = llama.attention_spec(config, window=window, rotary=rotary_from_config(config, config.head_dim, rope))
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.norm_eps) for _ in "qk")
        attention = HeadGatedAttention if config.use_attention_gate else NormedAttention
        return attention(config.hidden_size, spec, q_norm, k_norm)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size)
