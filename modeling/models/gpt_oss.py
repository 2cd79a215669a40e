"""gpt-oss: attention sinks, alternating windows, biases, and experts with a clamped activation."""

from typing import Any

from torch import nn

from modeling.layers import Experts, MixtureOfExperts, Regroup, Router, Routing, SelfAttention, Transpose, renames
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *llama.Model.weight_rules,
        *renames({"mlp.router": "mlp.gate", "self_attn.sinks": "self_attn.attention.sinks"}),
        Transpose(r"\.experts\.(gate_up|down)_proj$"),
        Regroup(r"\.experts\.gate_up_proj", lambda config: (1, 1)),
    )
    implemented = {"hidden_act": ("silu",), "swiglu_alpha": (1.702,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, window=llama.window(config, index), sinks=True)
        return SelfAttention(config.hidden_size, spec, config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count, limit = config.hidden_size, config.num_local_experts, getattr(config, "swiglu_limit", 7.0)
        return MixtureOfExperts(
            # A softmax over the chosen logits equals the softmax over all of them, renormalised.
            Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1), bias=True),
            Experts(count, hidden, config.intermediate_size, "quick_gelu", bias=True, limit=limit, shift=1.0),
        )
