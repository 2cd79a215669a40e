"""The `quantization_config` that NVIDIA's ModelOpt writes."""

from collections.abc import Mapping
from typing import Any

from modeling.kernels.reference.rounding import Rounding
from modeling.loading.quantised import keys
from modeling.loading.quantised.compressed_tensors import kv_cache_rounding
from modeling.loading.quantised.declared import NVFP4, NVFP4_INPUTS, STATIC_FP8, Format, fp8_blocks, require

_FORMATS = {
    "fp8": fp8_blocks("", None, STATIC_FP8),
    "fp8_per_channel_per_token": fp8_blocks("", None, Rounding("e4m3")),
    "nvfp4": Format("nvfp4", NVFP4, NVFP4, inputs=NVFP4_INPUTS),
    "w4a16_nvfp4": Format("nvfp4", NVFP4, NVFP4),
}


def _objects(settings: Mapping[str, Any], key: str) -> Mapping[str, Mapping[str, Any]]:
    named = settings.get(key) or {}
    if not isinstance(named, Mapping) or not all(isinstance(value, Mapping) for value in named.values()):
        raise ValueError(f"{key} must map names to objects")
    return named


def _uniform(settings: Mapping[str, Any]) -> Format:
    require(settings, quant_algo=tuple(_FORMATS))
    if (quant_format := _FORMATS[settings["quant_algo"].lower()]).layout == "nvfp4":
        require(settings, group_size=(None, NVFP4.group), has_zero_point=(None, False), pre_quant_scale=(None, False))
    return quant_format


def _mixed(settings: Mapping[str, Any]) -> Format:
    modules = {}
    for name, layer in _objects(settings, "quantized_layers").items():
        try:
            keys.refuse_unknown(layer, keys.MODELOPT_LAYER)
            modules[name] = _uniform(layer)
        except ValueError as error:
            raise ValueError(f"for {name!r:.80}, {error}") from error
    if not modules:
        raise ValueError("MIXED_PRECISION needs the quantized_layers")
    return Format.mixed(modules)


def parse(settings: Mapping[str, Any]) -> Format:
    require(settings, quant_algo=(*_FORMATS, "mixed_precision"))
    if settings["quant_algo"].lower() == "mixed_precision":
        quant_format = _mixed(settings)
    else:
        quant_format = _uniform(settings)
        if settings.get("quantized_layers"):
            raise ValueError("quantized_layers needs quant_algo='MIXED_PRECISION'")
    for group in _objects(settings, "config_groups").values():
        keys.refuse_unknown(group, keys.CONFIG_GROUP)
        if isinstance(weights := group.get("weights"), Mapping):
            keys.refuse_unknown(weights, keys.QUANTIZATION_ARGS)
    kv_cache = settings.get("kv_cache_scheme") or settings.get("kv_cache_quant_algo")
    return quant_format._replace(kv_cache=kv_cache_rounding(kv_cache))
