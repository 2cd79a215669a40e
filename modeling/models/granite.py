"""Granite 3 and 4: Llama with multipliers on the embedding, attention, the sublayers and the logits."""

from typing import Any

from torch import Tensor, nn

from modeling.errors import ModelingError, unknown
from modeling.layers import Experts, GatedMLP, MixtureOfExperts, Router, Routing, SelfAttention, renames
from modeling.layers.blocks import ScaledBlock
from modeling.layers.mamba2 import MAMBA2_RULES, bamba_mixer
from modeling.models import llama


class Model(llama.Model):
    def __init__(self, config: Any) -> None:
        for key in ("embedding_multiplier", "attention_multiplier", "logits_scaling"):
            if not getattr(config, key):
                raise ModelingError(f"{key} cannot be {getattr(config, key)}.")
        super().__init__(config)

    def block(self, config: Any, index: int) -> nn.Module:
        attention, mlp = self.attention(config, index), self.feed_forward(config, index)
        return ScaledBlock(attention, mlp, lambda: self.new_norm(config), config.residual_multiplier)

    def attention(self, config: Any, index: int) -> nn.Module:
        spec = llama.attention_spec(config, scale=config.attention_multiplier)
        return SelfAttention(config.hidden_size, spec, config.attention_bias)

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids) * self.config.embedding_multiplier

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).div_(self.config.logits_scaling)


class MoEModel(Model):
    """Granite 3 with MoE."""

    weight_rules = (
        *Model.weight_rules,
        *renames({"block_sparse_moe": "mlp", "router.layer": "gate", "router": "gate"}),
        *renames({"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}),
    )

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_local_experts
        return MixtureOfExperts(
            Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1)),
            Experts(count, hidden, config.intermediate_size, config.hidden_act),
        )


class HybridModel(Model):
    """Granite 4: Mamba-2 in most layers, optional RoPE, and a shared MLP beside any experts."""

    implemented = {"hidden_act": ("silu", "swish"), "position_embedding_type": ("rope", "nope")}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        shared = "mlp.shared_experts" if config.num_local_experts else "mlp"
        self.weight_rules = (
            *renames({"model": "", "mamba": "self_attn", "block_sparse_moe": "mlp"}),
            *renames({"shared_mlp.input_linear": f"{shared}.gate_up_proj"}),
            *renames({"shared_mlp.output_linear": f"{shared}.down_proj", "router.layer": "gate", "router": "gate"}),
            *renames({"input_linear.weight": "experts.gate_up_proj", "output_linear.weight": "experts.down_proj"}),
            *MAMBA2_RULES,
        )

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            return bamba_mixer(config)
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        positions: dict[str, Any] = {} if config.position_embedding_type == "rope" else {"rotary": None}
        spec = llama.attention_spec(config, scale=config.attention_multiplier, **positions)
        return SelfAttention(config.hidden_size, spec, config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_local_experts
        shared = GatedMLP(hidden, config.shared_intermediate_size)
        if not count:
            return shared
        router = Router(hidden, count, Routing(config.num_experts_per_tok, norm_order=1))
        return MixtureOfExperts(router, Experts(count, hidden, config.intermediate_size), shared)
