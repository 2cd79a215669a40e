"""From config.json to a model class and a transformers config."""

import copy
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from modeling import checks, registry
from modeling.errors import ModelingError, unknown
from modeling.layers import CausalLM
from modeling.loading.limits import check_limits, is_count
from modeling.loading.quantised.formats import parse_format
from modeling.options.loading import DTYPES

_NUMBER_OR_FLAG = re.compile(r"true|false|-?\d[\d.e+-]*", re.IGNORECASE)
_KERNEL_CHOICE = re.compile(r"_?(attn|experts)_implementation(_internal)?")
_WHOLE_CHECKPOINT = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
_OF_A_CLASSIFIER = ("architectures", "id2label", "label2id")


def _names(raw: Mapping[str, Any]) -> list[Any]:
    """What a config calls its model, the narrower names first."""
    architectures = raw.get("architectures")
    return [*(architectures if isinstance(architectures, list) else []), raw.get("model_type")]


def _registered_family(raw: Mapping[str, Any]) -> str | None:
    return next((name for name in _names(raw) if isinstance(name, str) and name in registry.models.entries), None)


def _unknown_family(raw: Mapping[str, Any], origin: str) -> ModelingError:
    if not (name := raw.get("model_type") or next(filter(None, _names(raw)), None)):
        return ModelingError(f"{origin} names neither a model_type nor architectures.")
    return ModelingError(f"{origin}: {unknown('model type', name, registry.models.entries)}")


@contextmanager
def _validating(family: str, origin: str) -> Iterator[None]:
    from transformers import __version__

    try:
        yield
    except Exception as error:  # transformers validates fields with errors of many kinds
        reason = " ".join(str(error).split())
        raise ModelingError(
            f"{origin} is not a valid {family} config for transformers {__version__}: {reason}"
        ) from error


def fallback_types() -> set[str]:
    """The types for which transformers has code that turns text into logits."""
    from transformers.models.auto import modeling_auto as auto

    return {*auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}


def types_without_a_file() -> set[str]:
    return fallback_types() - registry.models.entries.keys()


def _parse_for_fallback(raw: dict[str, Any], origin: str) -> tuple[type[CausalLM], Any]:
    from transformers import CONFIG_MAPPING

    from modeling.fallback.model import Model

    for part in (raw, raw.get("text_config")):
        if isinstance(part, dict):
            _refuse_quoted_values(part, origin)
            _merge_rope_keys(part, origin)
    parse_format(raw.get("quantization_config"), origin)
    with _validating(raw["model_type"], origin):
        return Model, CONFIG_MAPPING[raw["model_type"]].from_dict(raw)


def _refuse_quoted_values(raw: Mapping[str, Any], origin: str, rotary: bool = False) -> None:
    """transformers checks the types of neither rotary settings nor undeclared sizes, and "false" counts as true."""
    for key, value in raw.items():
        if isinstance(value, dict) and (rotary or key in ("rope_parameters", "rope_scaling")):
            _refuse_quoted_values(value, origin, rotary=True)
        elif isinstance(value, str) and (rotary or is_count(str(key))) and _NUMBER_OR_FLAG.fullmatch(value):
            raise ModelingError(f"{origin}: {key} is the text {value!r}. Write it without quotes.")


def _merge_rope_keys(raw: dict[str, Any], origin: str) -> None:
    """Join `rope_scaling` and `rope_theta` with `rope_parameters`. transformers lets one silently undo the other."""
    parameters, scaling = raw.get("rope_parameters"), raw.get("rope_scaling")
    for key, value in (("rope_parameters", parameters), ("rope_scaling", scaling)):
        if not isinstance(value, dict | None):
            raise ModelingError(f"{origin}: {key} must be an object or null, not {value!r}.")
    if not parameters:
        return
    if any(isinstance(value, dict) for value in parameters.values()):
        if scaling:
            raise ModelingError(f"{origin} has rope_scaling beside rope_parameters for each kind of layer. Keep one.")
        return
    older = {"rope_type" if key == "type" else key: value for key, value in (scaling or {}).items()}
    if raw.get("rope_theta") is not None:
        older.setdefault("rope_theta", raw["rope_theta"])
    for key, value in older.items():
        if parameters.get(key) not in (None, "default", value):
            raise ModelingError(f"{origin} gives {key} twice: {value!r}, and {parameters[key]!r} in rope_parameters.")
    raw["rope_parameters"] = parameters | older
    raw.pop("rope_scaling", None)


def _text_part(raw: dict[str, Any], origin: str) -> dict[str, Any]:
    """The config of the language model inside a multimodal one. Keys about the whole checkpoint are the outer ones."""
    from transformers import CONFIG_MAPPING, AutoConfig

    may_be_flat = "vision_config" in raw or raw.get("model_type") == "glm5_next"
    if raw.get("text_config") is None and may_be_flat and _in_transformers(raw):
        raw = raw | {"text_config": _flat_text_part(raw, origin)}
    if (text := raw.get("text_config")) is None:
        return raw
    if not isinstance(text, dict):
        raise ModelingError(f"{origin}: text_config must be an object, not {text!r}.")
    outer = CONFIG_MAPPING[raw["model_type"]] if _in_transformers(raw) else None
    inner = getattr(outer, "sub_configs", {}).get("text_config")
    keys = _WHOLE_CHECKPOINT + _OF_A_CLASSIFIER * ("Classification" in str(raw.get("architectures")))
    keys += ("vision_config",) * (raw.get("model_type") == "mllama")  # Its cross-attention keeps the tower's tiles.
    whole = {key: raw[key] for key in keys if raw.get(key) is not None}
    if inner is AutoConfig and outer and "model_type" not in text:
        inner = type(outer().text_config)
    usual = getattr(inner, "model_type", raw.get("model_type"))
    if inner is not AutoConfig and not hasattr(inner, "tie_word_embeddings"):  # Only the outer class has a default.
        text = {"tie_word_embeddings": getattr(outer, "tie_word_embeddings", False), **text}
    return {"model_type": usual, **text, **whole}


def _flat_text_part(raw: dict[str, Any], origin: str) -> dict[str, Any] | None:
    """Qwen2.5-VL's published configs, and GLM-5.3's without a tower, keep the language model's keys at the top."""
    from transformers import CONFIG_MAPPING

    try:
        text = getattr(CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw)), "text_config", None)
    except Exception as error:  # transformers validates fields with errors of many kinds
        raise ModelingError(f"{origin} is not a valid {raw['model_type']} config: {error}") from error
    return text and text.to_dict()


def _native_class(family: str | None, raw: Mapping[str, Any]) -> type[CausalLM] | None:
    """A wrapper such as LLaVA holds a language model of any family, which is Llama unless it says otherwise."""
    if family is None:
        return None
    text = raw["text_config"] if isinstance(raw.get("text_config"), dict) else {}
    inner = _registered_family({"model_type": text.get("model_type", "llama")})
    return registry.models[family].around(registry.models[inner] if inner else None)


def _in_transformers(raw: Mapping[str, Any]) -> bool:
    from transformers import CONFIG_MAPPING

    return isinstance(raw.get("model_type"), str) and raw["model_type"] in CONFIG_MAPPING


def _config_without_class(raw: dict[str, Any], family: str, model_class: type[CausalLM]) -> Any:
    """A config for a family that transformers has no class for, with the keys spelled as in those that it has."""
    from transformers import PreTrainedConfig

    for key, default in model_class.config_defaults.items():
        if isinstance(default, int | float) and raw.get(key) is not None:
            (checks.flag if isinstance(default, bool) else checks.number)(key, raw[key])
    for key, value in raw.items():
        if isinstance(value, float) and is_count(key) and not isinstance(model_class.config_defaults.get(key), float):
            checks.integer(key, value)
    values = {**model_class.config_defaults, **raw, "model_type": family}
    values |= {usual: values[alias] for usual, alias in model_class.config_aliases.items() if alias in values}
    rotary = values.pop("rope_scaling", None) or values.get("rope_parameters") or {}
    kind = rotary.get("rope_type", rotary.get("type", "default"))
    values["rope_parameters"] = {"rope_theta": values.pop("rope_theta", 10000.0), **rotary, "rope_type": kind}
    if values.get("partial_rotary_factor") is not None:
        values["rope_parameters"].setdefault("partial_rotary_factor", values["partial_rotary_factor"])
    config = PreTrainedConfig()
    for key, value in values.items():
        if key != "torch_dtype":
            setattr(config, key, value)
    return config


def for_transformers(content: Mapping[str, Any]) -> dict[str, Any]:
    """A copy of a config.json as transformers' config classes take it. Kimi K2 is DeepSeek-V3 under another name."""
    raw = _without_kernel_choices(_untag_floats(copy.deepcopy(dict(content))))
    return raw | {"model_type": "deepseek_v3"} if raw.get("model_type") == "kimi_k2" else raw


def _without_kernel_choices(raw: dict[str, Any]) -> dict[str, Any]:
    """A config can name the kernels that it was trained with, which transformers would fetch from the hub."""
    return {
        key: _without_kernel_choices(value) if isinstance(value, dict) else value
        for key, value in raw.items()
        if not _KERNEL_CHOICE.fullmatch(str(key))
    }


def _untag_floats(value: Any) -> Any:
    """transformers saves the floats that JSON lacks as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_untag_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if len(value) == 1 and value.get("__float__") in ("Infinity", "-Infinity", "NaN"):
        return float(value["__float__"])
    return {key: _untag_floats(item) for key, item in value.items()}


def parse_config(content: Mapping[str, Any], origin: str, implementation: str = "native") -> tuple[type[CausalLM], Any]:
    """The model class for a config.json, and the config with that family's defaults filled in."""
    from transformers import CONFIG_MAPPING, __version__

    check_limits(content, origin)
    family = _registered_family(content)
    raw = for_transformers(content)
    model_class = _native_class(family, raw)
    if implementation == "transformers" or (implementation == "auto" and model_class is None):
        if _in_transformers(raw) and raw["model_type"] in fallback_types():
            return _parse_for_fallback(raw, origin)
        if family:
            raise ModelingError(
                f'{origin}: transformers has no code for {family}. Leave out implementation="transformers".'
            )
    if family is None:
        raise _unknown_family(content, origin)
    if model_class and registry.is_built_in(family) and not (model_class.config_defaults or _in_transformers(raw)):
        raise ModelingError(f"{origin}: {family} needs a newer transformers than {__version__}.")
    raw = _text_part(raw, origin)
    if model_class is None:
        raise ModelingError(f"{origin}: {family} has no native file for a {raw['model_type']} language model.")
    parse_format(raw.get("quantization_config"), origin)
    _refuse_quoted_values(raw, origin)
    _merge_rope_keys(raw, origin)
    with _validating(family, origin):
        if _in_transformers(raw) and not model_class.config_defaults:
            return model_class, CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
        return model_class, _config_without_class(raw, family, model_class)


def declared_dtype(raw: Mapping[str, Any]) -> torch.dtype | None:
    name = raw.get("dtype") or raw.get("torch_dtype")
    text = raw.get("text_config")
    if name is None and isinstance(text, dict):
        return declared_dtype(text)
    return DTYPES.get(str(name).removeprefix("torch."))
