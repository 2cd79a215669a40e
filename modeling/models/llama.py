"""Llama 1 to 3: pre-norm blocks of GQA with RoPE and a SwiGLU MLP. Most other families override a method or two."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RotarySpec
from modeling.errors import ModelingError
from modeling.layers import CausalLM, Embedding, GatedMLP, Head, RMSNorm, SelfAttention, donate, rotary_from_config
from modeling.layers.rotary import rotary_width
from modeling.layers.weights import Rename, Rules


class Block(nn.Module):
    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = norm(), self_attn
        self.post_attention_layernorm, self.mlp = norm(), mlp

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """x = x + attention(norm(x)), then x + mlp(norm(x)). A sublayer fuses its norm, and may add into x in place."""
        x = self.self_attn(x, batch, norm=self.input_layernorm, residual=donate(x))
        return self.mlp(x, norm=self.post_attention_layernorm, residual=donate(x))


class Model(CausalLM):
    weight_rules: Rules = (Rename(r"^model\.", ""),)
    block_class: ClassVar[type[nn.Module]] = Block

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_tokens = self.embedding(config)
        self.layers = nn.ModuleList(self.block(config, index) for index in range(config.num_hidden_layers))
        self.norm = self.final_norm(config)
        self.lm_head = Head(self.embed_tokens, config.tie_word_embeddings)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.embed_inputs(input_ids, batch)
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x)

    def embedding(self, config: Any) -> Embedding:
        return Embedding(config.vocab_size, config.hidden_size)

    def block(self, config: Any, index: int) -> nn.Module:
        attention, mlp = self.attention(config, index), self.feed_forward(config, index)
        return self.block_class(attention, mlp, lambda: self.new_norm(config))

    def attention(self, config: Any, index: int) -> nn.Module:
        return SelfAttention(config.hidden_size, attention_spec(config), config.attention_bias)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        bias = getattr(config, "mlp_bias", False)
        return GatedMLP(config.hidden_size, config.intermediate_size, config.hidden_act, bias)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.rms_norm_eps)

    def final_norm(self, config: Any) -> nn.Module:
        return self.new_norm(config)


def attention_spec(config: Any, adjacent: bool = False, **changes: Any) -> AttentionSpec:
    """Llama's attention, read from Llama's config keys."""
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if "rotary" not in changes:
        require_full_rope(config, config.rope_parameters)
        changes["rotary"] = rotary_from_config(config, head_dim, adjacent=adjacent)
    return AttentionSpec(heads, getattr(config, "num_key_value_heads", None) or heads, head_dim, **changes)


# What follows reads the config keys that Llama's descendants add.

DEFAULTS: dict[str, Any] = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 2048,
    "attention_bias": False,
    "tie_word_embeddings": False,
}
"""The `config_defaults` that families with Llama's keys start from."""
DEFAULT_ROPE_PARAMETERS = {"rope_type": "default", "rope_theta": 10000}
"""The `rope_parameters` of a config that says nothing about them."""


def partial_rope(config: Any, adjacent: bool = False, **changes: Any) -> RotarySpec:
    """RoPE on the first `partial_rotary_factor` of a head's channels. `changes` replace some `rope_parameters`."""
    parameters = config.rope_parameters | changes
    width = rotary_width(attention_spec(config, rotary=None).head_dim, parameters)
    return rotary_from_config(config, width, parameters, adjacent)


def full_rope(config: Any) -> RotarySpec:
    """RoPE on the whole head, for a family that takes no `partial_rotary_factor` but that of proportional RoPE."""
    return rotary_from_config(config, attention_spec(config, rotary=None).head_dim)


def window(config: Any, index: int) -> int | None:
    """The window of a layer: `sliding_window`, unless `layer_types` marks the layer as full."""
    kinds = getattr(config, "layer_types", None)
    if not kinds or (kinds[index] == "sliding_attention" and config.sliding_window is not None):
        return config.sliding_window
    if kinds[index] != "full_attention":
        raise ModelingError(f"layer_types has {kinds[index]!r}, which is not implemented or lacks a sliding_window.")
    return None


def require_full_rope(config: Any, parameters: Mapping[str, Any]) -> None:
    if parameters.get("partial_rotary_factor", 1) != 1 and parameters.get("rope_type") != "proportional":
        raise ModelingError(f"partial_rotary_factor is not implemented for {config.model_type} models.")
