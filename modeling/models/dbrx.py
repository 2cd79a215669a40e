"""DBRX: experts, LayerNorm, and a clamp on q, k and v."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.layers import Experts, LayerNorm, MixtureOfExperts, Norm, Router, Routing, SelfAttention
from modeling.layers.rotary import rotary_from_config
from modeling.layers.weights import Transpose, Unstack, renames
from modeling.models import llama


def rotary_parameters(config: Any) -> dict[str, Any]:
    """Databricks' code reads the base from `attn_config`."""
    base = getattr(config.attn_config, "rope_theta", None)
    return config.rope_parameters | ({"rope_theta": base} if base else {})


class Attention(SelfAttention):
    def __init__(self, hidden: int, spec: AttentionSpec, limit: float | None) -> None:
        super().__init__(hidden, spec)
        self.limit = limit

    def project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        qkv = self.qkv_proj(x, norm)
        return self.qkv_proj.split(qkv if self.limit is None else qkv.clamp_(-self.limit, self.limit))


class Model(llama.Model):
    weight_rules = (
        *renames({"transformer": "", "wte": "embed_tokens", "blocks": "layers", "norm_f": "norm"}),
        *renames({"norm_attn_norm": "", "norm_1": "input_layernorm", "norm_2": "post_attention_layernorm"}),
        *renames({"attn.Wqkv": "self_attn.qkv_proj", "attn.out_proj": "self_attn.o_proj"}),
        *renames({"ffn.router.layer": "mlp.gate", "w1": "gate_proj", "v1": "up_proj", "w2": "down_proj"}),
        Unstack(r"ffn\.experts\.mlp\.(\w+)$", r"mlp.experts.{}.\1.weight", lambda c: c.ffn_config.moe_num_experts),
        Transpose(r"\.down_proj\.weight$"),
    )

    def new_norm(self, config: Any) -> nn.Module:
        return LayerNorm(config.d_model, 1e-5, bias=False)

    def attention(self, config: Any, index: int) -> nn.Module:
        rotary = rotary_from_config(config, config.d_model // config.n_heads, rotary_parameters(config))
        return Attention(config.d_model, llama.attention_spec(config, rotary=rotary), config.attn_config.clip_qkv)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        ffn, hidden = config.ffn_config, config.d_model
        return MixtureOfExperts(
            Router(hidden, ffn.moe_num_experts, Routing(ffn.moe_top_k, norm_order=ffn.moe_normalize_expert_weights)),
            Experts(ffn.moe_num_experts, hidden, ffn.ffn_hidden_size, ffn.ffn_act_fn.get("name", "silu")),
        )
