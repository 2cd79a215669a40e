"""From config.json to a model class and a transformers config."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from modeling import registry
from modeling.errors import ModelingError, unknown
from modeling.layers import CausalLM
from modeling.options import DTYPES


def find_family(raw: Mapping[str, Any], origin: str) -> str:
    architectures = raw.get("architectures")
    names = [raw.get("model_type"), *(architectures if isinstance(architectures, list) else [])]
    for name in names:
        if isinstance(name, str) and name in registry.models.entries:
            return name
    if not any(names):
        raise ModelingError(f"{origin} names neither a model_type nor architectures.")
    raise ModelingError(f"{origin}: {unknown('model type', next(filter(None, names)), registry.models.entries)}")


def _one_rotary_spelling(raw: dict[str, Any], origin: str) -> None:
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


def parse_config(content: Mapping[str, Any], origin: str) -> tuple[type[CausalLM], Any]:
    """The model class for a config.json, and the config with that family's defaults filled in."""
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    family = find_family(content, origin)
    model_class, raw = registry.models[family], copy.deepcopy(dict(content))
    if quantised := raw.get("quantization_config"):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else quantised
        raise ModelingError(f"{origin}: checkpoints quantised with {method!r} are not implemented.")
    _one_rotary_spelling(raw, origin)
    try:
        if raw.get("model_type") in CONFIG_MAPPING:
            return model_class, CONFIG_MAPPING[raw["model_type"]].from_dict(raw)
        config = PreTrainedConfig()
        for key, value in {"model_type": family, **model_class.config_defaults, **raw}.items():
            setattr(config, key, value)
        return model_class, config
    except Exception as error:  # transformers validates fields with errors of many kinds
        raise ModelingError(f"{origin} is not a valid {family} config: {' '.join(str(error).split())}") from error


def declared_dtype(raw: Mapping[str, Any]) -> torch.dtype | None:
    return DTYPES.get(str(raw.get("dtype") or raw.get("torch_dtype")).removeprefix("torch."))
