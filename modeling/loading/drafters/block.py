"""A block drafter's config, from the formats of z-lab and SpecForge, DeepSpec, speculators and transformers."""

from collections.abc import Mapping
from typing import Any

from modeling import checks
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.config import parse_config
from modeling.loading.drafters.head_config import check_layer_ids, integers, layer_config, set_target_sizes

_DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": 256, "selector_top_k": 16}
_DSPARK = {"markov_rank": 256, "enable_confidence_head": True, "confidence_head_with_markov": True}
_SPECULATORS = {"block_size": 8, "draft_vocab_size": 32000, "sliding_window_non_causal": False}
SPECULATORS_TYPES: dict[str, dict[str, Any]] = {
    "dflash": _SPECULATORS,
    "dflash2": _SPECULATORS | _DFLASH2 | {"sliding_window_non_causal": True},
    "dspark": _SPECULATORS | _DSPARK,
}
"""With the values of the keys that a config leaves out."""
_MUSE = "muse_glimmer_assistant"
_LAYER_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads",
    "head_dim", "hidden_act", "rms_norm_eps", "attention_bias", "max_position_embeddings", "rope_theta", "rope_scaling",
    "rope_parameters", "quantization_config",
)  # fmt: skip
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "markov_head_type": ("vanilla", "gated", "rnn"),
    "projector_type": ("dspark",),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "add_swa_attention_sink_bias": (False,),
    "attention_value_scale": (1,),
}


def is_block_drafter(raw: Mapping[str, Any]) -> bool:
    named = any(name in str(raw.get("architectures")) for name in ("DFlash", "DSpark"))
    return named or raw.get("speculators_model_type") in SPECULATORS_TYPES or raw.get("model_type") == _MUSE


def block_config(raw: Mapping[str, Any], origin: str, target: CausalLM) -> Any:
    """The config of its layers, with the keys that `models.draft.dflash` reads."""
    kind, classes = raw.get("speculators_model_type"), str(raw.get("architectures"))
    layer, nested = raw.get("transformer_layer_config") if kind else raw, raw.get("dflash_config") or {}
    if not isinstance(layer, Mapping) or not isinstance(nested, Mapping):
        raise ModelingError(f"{origin}: transformer_layer_config and dflash_config must be objects.")
    if len({keys["sample_from_anchor"] for keys in (raw, nested) if keys.get("sample_from_anchor") is not None}) > 1:
        raise ModelingError(f"{origin}: sample_from_anchor is given twice, with different values.")
    given = {"sample_from_anchor": "dspark" in (kind or classes).lower(), **SPECULATORS_TYPES.get(str(kind), {})}
    given |= {key: value for keys in (raw, nested) for key, value in keys.items() if value is not None}
    if raw.get("model_type") == _MUSE and target.config.model_type == "muse_glimmer_text":  # It has no LM head.
        given = {key: getattr(target.config, key) for key in ("output_multiplier", "final_logit_softcapping")} | given
    for key, values in _IMPLEMENTED.items():
        if given.get(key, values[0]) not in values:
            raise ModelingError(f"{origin}: {key}={given[key]!r} is not implemented for block drafters.")
    if "Gemma4" in classes:
        config = _gemma4_layers(layer, origin)
    else:
        config = _qwen3_layers({"vocab_size": target.vocab_size, **layer}, origin)
        config.block_masks = _masks(given, layer, config.num_hidden_layers, origin)
    _set_options(config, given, origin)
    set_target_sizes(config, given, origin, target)
    _set_taps(config, given, origin, target.config.num_hidden_layers)
    _check(config, origin)
    return config


def _gemma4_layers(layer: Mapping[str, Any], origin: str) -> Any:
    """With only one type of layer left, transformers saves flat RoPE keys beside those of each type."""
    if isinstance(rope := layer.get("rope_parameters"), dict):
        rope = {kind: parameters for kind, parameters in rope.items() if isinstance(parameters, dict)}
    return parse_config({**layer, "architectures": None, "rope_parameters": rope}, origin)[1]


def _qwen3_layers(layer: Mapping[str, Any], origin: str) -> Any:
    """The layers are Qwen3's, whichever family the config was copied from. So RoPE turns whole heads."""
    values = {key: layer[key] for key in _LAYER_KEYS if layer.get(key) is not None}
    if isinstance(rope := values.get("rope_parameters"), dict):
        rope = rope.get("sliding_attention") or rope
        values["rope_parameters"] = {key: rope[key] for key in rope.keys() - {"partial_rotary_factor", "mrope_section"}}
    config = layer_config({**values, "model_type": "qwen3"}, origin)
    if "head_dim" not in values and layer.get("model_type", "qwen3") != "qwen3":
        config.head_dim = config.hidden_size // config.num_attention_heads
    return config


def _set_options(config: Any, given: Mapping[str, Any], origin: str) -> None:
    for name, least in (("block_size", 2), ("mask_token_id", 0)):
        setattr(config, name, checks.integer(f"{origin}: {name}", given.get(name), least))
    for name in ("markov_rank", *_DFLASH2):
        setattr(config, name, checks.integer(f"{origin}: {name}", given.get(name, 0), 0))
    for name in ("sample_from_anchor", "enable_confidence_head", "confidence_head_with_markov", "is_neox_style"):
        setattr(config, name, checks.flag(f"{origin}: {name}", given.get(name, name == "is_neox_style")))
    scales = {
        "input_embedding_scale": given.get("input_embedding_scale", 1),
        "output_multiplier": given.get("output_multiplier", given.get("logit_scale", 1)),
        "final_logit_softcapping": given.get("final_logit_softcapping"),
    }
    for name, scale in scales.items():
        setattr(config, name, scale and checks.positive(f"{origin}: {name}", scale))
    config.markov_head_type = given.get("markov_head_type", "vanilla")


def _masks(
    given: Mapping[str, Any], layer: Mapping[str, Any], count: int, origin: str
) -> list[tuple[int | None, bool, bool]]:
    """Each layer's window, and whether it is `causal` and `anchored`, as each format's trainer has them."""
    is_muse = given.get("model_type") == _MUSE
    kinds = layer.get("layer_types") or ["sliding_attention" if is_muse else "full_attention"] * count
    if (
        not isinstance(kinds, list)
        or len(kinds) != count
        or set(map(str, kinds)) - {"sliding_attention", "full_attention"}
    ):
        raise ModelingError(f"{origin}: layer_types must name full or sliding attention for each of {count} layers.")

    def mask(sliding: bool) -> tuple[int | None, bool, bool]:
        causal = bool(given.get("is_causal", given.get("causal", sliding)))
        if not (sliding or given.get("use_swa")):
            return None, causal, False
        size = given.get("swa_window_size", layer.get("sliding_window"))
        window = checks.integer(f"{origin}: sliding_window", size, 1)
        if "speculators_model_type" in given:
            return window + 1, not given["sliding_window_non_causal"], True
        return (window + 1, False, False) if is_muse else (window, causal, False)

    return [mask(kind == "sliding_attention") for kind in kinds]


def _set_taps(config: Any, given: Mapping[str, Any], origin: str, layers: int) -> None:
    """speculators names the target's layers by their inputs. The others name outputs, and take the last one normed."""
    if given.get("num_target_layers", layers) != layers:
        raise ModelingError(
            f"{origin} is for a model of {given['num_target_layers']} layers, but this one has {layers}."
        )
    if nested := "speculators_model_type" in given:
        ids = integers(f"{origin}: aux_hidden_state_layer_ids", given.get("aux_hidden_state_layer_ids"))
    else:
        count = config.num_hidden_layers
        spread = [round(1 + j * (layers - 4) / (count - 1)) for j in range(count)] if count > 1 else [layers // 2]
        ids = [index + 1 for index in integers(f"{origin}: target_layer_ids", given.get("target_layer_ids", spread))]
    config.reads_final_state = not nested and ids[-1:] == [layers]
    config.aux_layer_ids = check_layer_ids(ids, layers, origin)[: len(ids) - config.reads_final_state]


def _check(config: Any, origin: str) -> None:
    taps, group, selector = config.conv_kernel_size, config.conv_group_size, config.selector_rank
    faults = {
        "mask_token_id lies outside the vocabulary": config.mask_token_id >= config.vocab_size,
        "conv_group_size must divide hidden_size": taps and (not group or config.hidden_size % group),
        "conv_kernel_size exceeds block_size": taps > config.block_size,
        "selector_top_k must lie within the vocabulary": selector
        and not 0 < config.selector_top_k <= config.vocab_size,
        "a selector needs the whole vocabulary": selector and config.draft_vocab_size != config.vocab_size,
        "a selector beside a Markov head is not implemented": selector and config.markov_rank,
    }
    if fault := next((fault for fault, holds in faults.items() if holds), None):
        raise ModelingError(f"{origin}: {fault}.")
