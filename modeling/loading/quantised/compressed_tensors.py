"""The configs of compressed-tensors, which llm-compressor writes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.rounding import Rounding
from modeling.loading.quantised import keys
from modeling.loading.quantised.declared import NVFP4, NVFP4_INPUTS, STATIC_FP8, Format, fp8_blocks, require, size

Arguments = Mapping[str, Any]


def _rounding(what: str, arguments: Arguments) -> Rounding:
    """A dynamic scale for a whole tensor would depend on the batch. As in vLLM, each token gets one."""
    keys.refuse_unknown(arguments, keys.QUANTIZATION_ARGS)
    settings = {f"{what}_{key}": value for key, value in arguments.items()}

    def allow(**allowed: tuple[Any, ...]) -> None:
        require(settings, **{f"{what}_{key}": values for key, values in allowed.items()})

    allow(type=(None, "int", "float"), dynamic=(None, False, True, "local"))
    floats, dynamic = str(arguments.get("type")).lower() == "float", bool(arguments.get("dynamic"))
    allow(symmetric=(None, True) if floats else (None, True, False), num_bits=(None, 8, 4) if floats else (None, 8))
    if arguments.get("num_bits") == 4:
        allow(dynamic=("local",), strategy=("tensor_group",), group_size=(NVFP4.group,))
        return NVFP4_INPUTS
    allow(scale_dtype=(None, "torch.float32", "torch.bfloat16", "torch.float16"))
    allow(strategy=(None, "tensor", *(("token", "group") if dynamic else ("attn_head",) * (what == "kv_cache"))))
    grouped = dynamic and (arguments.get("group_size") or str(arguments.get("strategy")).lower() == "group")
    group = size(f"{what}_group_size", arguments.get("group_size")) if grouped else 0
    return Rounding("e4m3" if floats else "int8", dynamic, group, arguments.get("symmetric") is not False)


def kv_cache_rounding(scheme: Any) -> Rounding | None:
    """For a `kv_cache_scheme`, which other producers write in the same form, or as one word."""
    if not isinstance(scheme, Mapping):
        require({"kv_cache_scheme": scheme or None}, kv_cache_scheme=(None, "fp8", "static"))
        return STATIC_FP8 if scheme else None
    settings = {f"kv_cache_{key}": value for key, value in scheme.items()}
    require(settings, kv_cache_dynamic=(None, False), kv_cache_symmetric=(None, True), kv_cache_num_bits=(None, 8))
    return _rounding("kv_cache", scheme) if scheme else None


def _group_size(weights: Arguments) -> int:
    require(weights, actorder=(None, False, "weight", "static"))
    return size("group_size", weights.get("group_size")) if "group" in weights["strategy"].lower() else 0


def _fp8(weights: Arguments, inputs: Rounding | None) -> Format:
    require(weights, type=("float",), num_bits=(8,), symmetric=(None, True), strategy=("channel", "tensor", "block"))
    require(weights, actorder=(None, False, "weight", "static"))
    block = weights.get("block_structure") or [] if weights["strategy"].lower() == "block" else None
    return fp8_blocks("block_structure", block, inputs)


def _w8a8(weights: Arguments, inputs: Rounding | None) -> Format:
    require(weights, type=("int",), num_bits=(8,), symmetric=(None, True), strategy=("channel", "tensor", "group"))
    scheme = Scheme("uint8", _group_size(weights))
    return Format("int-quantized", scheme, scheme, inputs=inputs)


def _w4a16(weights: Arguments, inputs: Rounding | None) -> Format:
    require({"input_activations": inputs and str(inputs)}, input_activations=(None,))
    require(weights, type=("int",), num_bits=(4,), strategy=("group", "channel"), symmetric=(None, True, False))
    scheme = Scheme("uint4", _group_size(weights), torch.float16, zeros=True)
    return Format("pack-quantized", scheme, scheme, symmetric=weights.get("symmetric") is not False)


def _nvfp4(weights: Arguments, inputs: Rounding | None) -> Format:
    require(weights, type=("float",), num_bits=(4,), symmetric=(None, True), strategy=("tensor_group",))
    require({"group_size": _group_size(weights)}, group_size=(NVFP4.group,))
    return Format("nvfp4", NVFP4, NVFP4, inputs=inputs)


def _naive(weights: Arguments, inputs: Rounding | None) -> Format:
    return (_w8a8 if str(weights.get("type")).lower() == "int" else _fp8)(weights, inputs)


_FORMATS: dict[str, Callable[[Arguments, Rounding | None], Format]] = {
    "float-quantized": _fp8,
    "int-quantized": _w8a8,
    "naive-quantized": _naive,
    "pack-quantized": _w4a16,
    "nvfp4-pack-quantized": _nvfp4,
}


def parse(settings: Mapping[str, Any]) -> Format:
    require(settings, format=tuple(_FORMATS), transform_config=(None, {}))
    require(settings, quantization_status=(None, "compressed", "frozen"))
    if (sparsity := settings.get("sparsity_config")) and not (
        isinstance(sparsity, dict) and sparsity.get("format") == "dense"
    ):
        raise ValueError("sparsity_config is not implemented")
    groups = settings.get("config_groups")
    found = set()
    if not isinstance(groups, dict) or not groups:
        raise ValueError("config_groups must hold at least one group")
    for name, group in groups.items():
        weights, inputs = (group.get("weights"), group.get("input_activations")) if isinstance(group, dict) else (0, 0)
        if not isinstance(weights, dict) or not isinstance(inputs, dict | None):
            raise ValueError(f"the group {name!r} must describe its weights and input_activations with objects")
        keys.refuse_unknown(group, keys.CONFIG_GROUP)
        keys.refuse_unknown(weights, keys.QUANTIZATION_ARGS)
        require(group, format=(None, settings["format"].lower(), "naive-quantized"))
        found.add(_FORMATS[settings["format"].lower()](weights, None if inputs is None else _rounding("input", inputs)))
    if len(found) > 1:
        raise ValueError("config_groups of different kinds are not implemented")
    return found.pop()._replace(kv_cache=kv_cache_rounding(settings.get("kv_cache_scheme")))
