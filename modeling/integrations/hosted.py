"""What the adapters for host engines share."""

from typing import Any

from modeling.attention import AttentionSpec, Spec
from modeling.errors import ModelingError
from modeling.layers import CausalLM


def beyond_keys_and_values(spec: Spec) -> list[str]:
    """Why a cache of keys and values of one size cannot serve `spec`."""
    if not isinstance(spec, AttentionSpec):
        return [f"its cache holds keys and values, not the state of {spec.kind} layers"]
    return [] if spec.value_dim == spec.head_dim else ["its keys and values have one size"]


def plain_config(model: CausalLM, host: str) -> dict[str, Any]:
    """The sizes that a host reads, under Llama's names whatever the family calls them."""
    shapes = set()
    for index, spec in enumerate(model.specs):
        if reasons := beyond_keys_and_values(spec):
            raise ModelingError(f"{host} cannot run layer {index} of this {model.config.model_type}: {reasons[0]}.")
        assert isinstance(spec, AttentionSpec)
        shapes.add((spec.heads, spec.kv_heads, spec.head_dim))
    if len(shapes) != 1:
        raise ModelingError(f"{host} needs the same heads in every layer, but this model has {sorted(shapes)}.")
    return {
        **dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), shapes.pop(), strict=True)),
        **{name: getattr(model.config, name, None) for name in ("bos_token_id", "eos_token_id")},
        "num_hidden_layers": len(model.specs),
        "hidden_size": model.lm_head.weight.shape[1],
        "vocab_size": model.vocab_size,
        "max_position_embeddings": min(spec.max_length or model.context_length for spec in model.specs),
    }
