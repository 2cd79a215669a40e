"""What the configs of all draft heads have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modeling import checks
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.config import parse_config
from modeling.loading.weight_files import read_weight_file


def layer_config(given: Mapping[str, Any], origin: str) -> Any:
    """The config of a head's Llama or Qwen3 layers."""
    values = dict(given)
    for key in ("rope_scaling", "rope_parameters"):  # On text, M-RoPE is plain RoPE.
        if isinstance(rope := values.get(key), dict) and "mrope" in (rope.get("type"), rope.get("rope_type")):
            values[key] = {name: rope[name] for name in rope.keys() & {"rope_theta"}} | {"rope_type": "default"}
    hidden, heads = values.get("hidden_size"), values.get("num_attention_heads")
    if values.get("head_dim") and isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
        values["hidden_size"] += -hidden % heads  # `LlamaConfig` wants a multiple of the heads, even with a `head_dim`.
    _, config = parse_config(values, origin)
    config.hidden_size = hidden or config.hidden_size
    return config


def integers(name: str, given: object) -> list[int]:
    if not isinstance(given, list):
        raise ModelingError(f"{name} must be a list, not {given!r}.")
    return [checks.integer(name, value) for value in given]


def check_layer_ids(ids: list[int], layers: int, origin: str) -> list[int]:
    if not all(0 <= index <= layers for index in ids):
        raise ModelingError(f"{origin} reads the inputs of the layers {ids}, but the model has {layers} layers.")
    return ids


def check_target(hidden_size: int, vocab_size: int, origin: str, target: CausalLM) -> None:
    if (hidden_size, vocab_size) != (target.config.hidden_size, target.vocab_size):
        raise ModelingError(
            f"{origin} is for a model with hidden size {hidden_size} and a vocabulary of {vocab_size}, "
            f"but this one has {target.config.hidden_size} and {target.vocab_size}."
        )


def set_target_sizes(config: Any, raw: Mapping[str, Any], origin: str, target: CausalLM) -> None:
    config.draft_vocab_size = checks.integer("draft_vocab_size", raw.get("draft_vocab_size") or config.vocab_size, 1)
    config.target_hidden_size = raw.get("target_hidden_size") or config.hidden_size
    check_target(config.target_hidden_size, config.vocab_size, origin, target)


def set_own_tables(config: Any, files: Sequence[Path]) -> None:
    """A head borrows the target's embedding and LM head, unless it stores its own or needs other shapes."""
    stored = {tensor.name.removeprefix("model.") for file in files for tensor in read_weight_file(file)}
    reduced, narrower = config.draft_vocab_size != config.vocab_size, config.hidden_size != config.target_hidden_size
    config.has_embedding = "embed_tokens.weight" in stored or narrower
    config.has_head = "lm_head.weight" in stored or reduced or narrower
    config.has_vocabulary_map = "d2t" in stored or reduced
