"""Grok-1, as converted by hpcai-tech or under Mixtral's names: Llama with sandwich blocks and MoE."""

from typing import Any

from torch import Tensor, nn

from modeling.layers import Experts, MixtureOfExperts, Router, Routing, SelfAttention, renames
from modeling.layers.sandwich_norm import SandwichBlock
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "scale": "weight", "attn": "self_attn", "moe_block": "mlp"}),
        *renames({"pre_attn_norm": "input_layernorm", "post_attn_norm": "post_attention_layernorm"}),
        *renames({"pre_moe_norm": "pre_feedforward_layernorm", "post_moe_norm": "post_feedforward_layernorm"}),
        *renames({"linear": "gate_proj", "linear_v": "up_proj", "linear_1": "down_proj"}),
        *renames({"block_sparse_moe": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
    )
    config_defaults = {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 8192,
        "attn_output_multiplier": 128**-0.5,
        "max_attn_value": 30.0,
        "tie_word_embeddings": True,
    }
    config_aliases = {"num_experts": "num_local_experts"}
    implemented = {"rope_parameters": (llama.DEFAULT_ROPE_PARAMETERS,), "sliding_window": ()}

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.input_scale = float(config.embedding_multiplier_scale)
        self.output_scale = float(config.output_multiplier_scale)

    def block(self, config: Any, index: int) -> nn.Module:
        hidden, count = config.hidden_size, config.num_experts
        spec = llama.attention_spec(config, scale=config.attn_output_multiplier, soft_cap=config.max_attn_value)
        experts = MixtureOfExperts(
            Router(hidden, count, Routing(config.num_experts_per_tok)),
            Experts(count, hidden, config.intermediate_size, "gelu"),
        )
        return SandwichBlock(SelfAttention(hidden, spec), experts, lambda: self.new_norm(config))

    def embed(self, input_ids: Tensor) -> Tensor:
        return self.embed_tokens(input_ids) * self.input_scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(hidden).mul_(self.output_scale)
