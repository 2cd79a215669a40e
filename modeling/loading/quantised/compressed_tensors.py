"""The configs of compressed-tensors, which llm-compressor writes."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from modeling.kernels.reference.quantisation import Scheme
from modeling.loading.quantised import keys
from modeling.loading.quantised.declared import NVFP4, Format, fp8_blocks, require, size, without_scales

Arguments = Mapping[str, Any]


def _require_inputs(inputs: Arguments | None, **allowed: tuple[Any, ...]) -> None:
    if inputs is not None:
        keys.refuse_unknown(inputs, keys.QUANTIZATION_ARGS)
        require({f"input_{key}": value for key, value in inputs.items()}, **allowed)


def _group_size(weights: Arguments) -> int:
    require(weights, actorder=(None, False, "weight", "static"))
    return size("group_size", weights.get("group_size")) if "group" in weights["strategy"].lower() else 0


def _fp8(weights: Arguments, inputs: Arguments | None) -> Format:
    require(weights, type=("float",), num_bits=(8,), symmetric=(None, True), strategy=("channel", "tensor", "block"))
    require(weights, actorder=(None, False, "weight", "static"))
    _require_inputs(inputs, input_type=("float",))
    block = weights.get("block_structure") or [] if weights["strategy"].lower() == "block" else None
    form = fp8_blocks("block_structure", block, rounds_inputs=inputs is not None)
    return without_scales(form, inputs and not inputs.get("dynamic"), False)


def _w8a8(weights: Arguments, inputs: Arguments | None) -> Format:
    require(weights, type=("int",), num_bits=(8,), symmetric=(None, True), strategy=("channel", "tensor", "group"))
    _require_inputs(inputs, input_type=("int",))
    scheme = Scheme("uint8", _group_size(weights))
    return without_scales(Format("int-quantized", scheme, scheme), inputs, False)


def _w4a16(weights: Arguments, inputs: Arguments | None) -> Format:
    require({"input_activations": inputs}, input_activations=(None,))
    require(weights, type=("int",), num_bits=(4,), strategy=("group", "channel"), symmetric=(None, True, False))
    scheme = Scheme("uint4", _group_size(weights), torch.float16, zeros=True)
    return Format("pack-quantized", scheme, scheme, symmetric=weights.get("symmetric") is not False)


def _nvfp4(weights: Arguments, inputs: Arguments | None) -> Format:
    require(weights, type=("float",), num_bits=(4,), symmetric=(None, True), strategy=("tensor_group",))
    require({"group_size": _group_size(weights)}, group_size=(NVFP4.group,))
    _require_inputs(inputs, input_type=("float",))
    return without_scales(Format("nvfp4", NVFP4, NVFP4), inputs, False)


def _naive(weights: Arguments, inputs: Arguments | None) -> Format:
    return (_w8a8 if str(weights.get("type")).lower() == "int" else _fp8)(weights, inputs)


_FORMATS: dict[str, Callable[[Arguments, Arguments | None], Format]] = {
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
        found.add(_FORMATS[settings["format"].lower()](weights, inputs))
    if len(found) > 1:
        raise ValueError("config_groups of different kinds are not implemented")
    return without_scales(form := found.pop(), form.unused_scales, settings.get("kv_cache_scheme"))
