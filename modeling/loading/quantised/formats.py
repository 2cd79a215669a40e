"""The `quantization_config` of a checkpoint. Whatever would change the arithmetic is understood or refused."""

import re
from collections.abc import Callable, Mapping
from typing import Any

import torch

from modeling.errors import ModelingError
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.rounding import Rounding
from modeling.loading.quantised import compressed_tensors, keys, modelopt
from modeling.loading.quantised.compressed_tensors import kv_cache_rounding
from modeling.loading.quantised.declared import (
    FP4,
    NF4,
    STATIC_FP8,
    Format,
    fp8_blocks,
    require,
    size,
)
from modeling.loading.source import Source
from modeling.loading.weight_files import find_weight_files, read_weight_file

_INDEX = "model.safetensors.index.json"
FBGEMM_MAX_PEAK = 1200.0
"""transformers' default for `activation_scale_ub`."""


def _require_uniform_layers(settings: Mapping[str, Any]) -> None:
    """GPTQModel's `dynamic` maps patterns to overrides. A pattern that starts with "-:" only leaves layers plain."""
    rules = settings.get("dynamic") or {}
    if not isinstance(rules, Mapping) or any(rule and not str(key).startswith("-:") for key, rule in rules.items()):
        raise ValueError(f"dynamic={rules!r:.80} is not implemented, only rules that exclude layers")


def _fp8(settings: Mapping[str, Any]) -> Format:
    require(settings, activation_scheme=(None, "dynamic", "static"))
    require(settings, fmt=(None, "e4m3"), scale_fmt=(None, "float", "ue8m0"))
    require(settings, bits=(None, 8), store_dtype=(None, "fp8"), weight_scale_semantics=(None, "inverse"))
    require(settings, format=(None, "fp8", "float8_e4m3fn"), checkpoint_format=(None, "fp8", "float8_e4m3fn"))
    require(settings, weight_scale_method=(None, "tensor", "row", "block"), expert_dtype=(None, "fp8", "fp4"))
    _require_uniform_layers(settings)
    gptqmodel = bool(settings.get("weight_scale_semantics") or settings.get("weight_scale_method"))
    block = settings.get("weight_block_size")
    scheme = fp8_blocks("weight_block_size", block, None).linears
    assert scheme
    inputs = Rounding("e4m3", group=scheme.group)
    if str(settings.get("activation_scheme")).lower() == "static":
        inputs = STATIC_FP8
    elif str(settings.get("scale_fmt")).lower() == "ue8m0":
        inputs = inputs._replace(scale_format="power of two")
    found = fp8_blocks("weight_block_size", block, None if gptqmodel else inputs)
    found = found._replace(experts=FP4) if str(settings.get("expert_dtype")).lower() == "fp4" else found
    return found._replace(inverse_scales=gptqmodel, kv_cache=kv_cache_rounding(settings.get("kv_cache_scheme")))


def _fbgemm(settings: Mapping[str, Any]) -> Format:
    bound = settings.get("activation_scale_ub", FBGEMM_MAX_PEAK)
    if bound is not None and not (isinstance(bound, int | float) and bound > 0):
        raise ValueError(f"activation_scale_ub must be a positive number, not {bound!r:.80}")
    return fp8_blocks("", None, Rounding("e4m3", max_peak=bound and float(bound)))


def _bitsandbytes(settings: Mapping[str, Any]) -> Format:
    require({"load_in_4bit": settings.get("load_in_4bit", settings.get("_load_in_4bit"))}, load_in_4bit=(True,))
    require(settings, bnb_4bit_quant_type=("nf4",), bnb_4bit_quant_storage=(None, "uint8"))
    return Format("bitsandbytes", NF4, None)


def _four_bits(layout: str, settings: Mapping[str, Any]) -> Format:
    require({"bits": settings.get("bits", settings.get("w_bit"))}, bits=(4,))
    require(settings, pack_dtype=(None, "int32"), is_marlin_format=(None, False))
    require(settings, data_type=(None, "int", "int_sym", "int_asym"), act_bits=(None, 16, 32))
    _require_uniform_layers(settings)
    group = settings.get("group_size", settings.get("q_group_size", 128))
    scheme = Scheme("uint4", 0 if group == -1 else size("group_size", group), torch.float16, zeros=True)
    return Format(layout, scheme, scheme)


def _awq(settings: Mapping[str, Any]) -> Format:
    require(settings, version=(None, "gemm"), format=(None, "gemm"), checkpoint_format=(None, "gemm"))
    require(settings, zero_point=(None, True))
    if settings.get("backend") == "llm-awq":
        raise ValueError("backend='llm-awq' is not implemented")
    return _four_bits("awq", settings)


def _gptq(settings: Mapping[str, Any]) -> Format:
    require(settings, checkpoint_format=(None, "gptq", "gptq_v2"), format=(None, "gptq", "gptq_v2"))
    versions = {settings[key].lower() for key in ("checkpoint_format", "format") if settings.get(key)}
    if len(versions) > 1:
        raise ValueError("format and checkpoint_format disagree on whether it is gptq or gptq_v2")
    ordered = bool(settings.get("desc_act")) and settings.get("group_size") != -1
    found = _four_bits("gptq", settings)._replace(act_order=ordered, symmetric=settings.get("sym") is not False)
    if versions == {"gptq_v2"}:
        return found
    quantizer = meta.get("quantizer") if isinstance(meta := settings.get("meta"), Mapping) else None
    return found._replace(zero_offset="word" if "gptqmodel" in str(quantizer).lower() else "nibble")


_METHODS: dict[str, tuple[Callable[[Mapping[str, Any]], Format], frozenset[str]]] = {
    "fp8": (_fp8, keys.FP8),
    "fbgemm_fp8": (_fbgemm, keys.FBGEMM),
    "compressed-tensors": (compressed_tensors.parse, keys.COMPRESSED_TENSORS),
    "modelopt": (modelopt.parse, keys.MODELOPT),
    "bitsandbytes": (_bitsandbytes, keys.BITSANDBYTES),
    "awq": (_awq, keys.AWQ),
    "gptq": (_gptq, keys.GPTQ),
    "mxfp4": (lambda settings: Format("mxfp4", None, FP4), keys.MXFP4),
}


def declaration_in(raw: Mapping[str, Any]) -> Any:
    """The `quantization_config` of a config.json. Early compressed-tensors renames it, and some nest it."""
    text = raw["text_config"] if isinstance(raw.get("text_config"), Mapping) else {}
    return raw.get("quantization_config") or raw.get("compression_config") or text.get("quantization_config")


def parse_format(settings: Any, origin: str) -> Format | None:
    if settings is None or settings == {}:
        return None
    if not isinstance(settings, Mapping):
        raise ModelingError(f"{origin}: quantization_config must be an object, not {settings!r:.80}.")
    method = settings.get("quant_method", "modelopt" if "quant_algo" in settings else None)
    if not isinstance(method, str) or method not in _METHODS:
        raise ModelingError(
            f"{origin}: checkpoints quantised with {method!r:.80} are not implemented, only {', '.join(_METHODS)}."
        )
    parse, known = _METHODS[method]
    try:
        keys.refuse_unknown(settings, known)
        require(settings, method=(None, method))
        return parse(settings)
    except ValueError as error:
        raise ModelingError(f"{origin}: in a checkpoint quantised with {method!r}, {error}.") from error


def _lacks_modelopt_scales(source: Source) -> bool:
    if _INDEX in source:
        names = str(source.json(_INDEX).get("weight_map"))
    else:
        names = str([stored.name for file in find_weight_files(source) for stored in read_weight_file(file)])
    return not re.search(r"\.weight_scale(?!_inv)", names)


def with_modelopt_declaration(raw: Mapping[str, Any], source: Source) -> Mapping[str, Any]:
    """`raw` with the `quantization_config` that some ModelOpt checkpoints give only in a file of their own.

    Copies that were made plain, or quantised anew, may still carry that file.
    """
    declaration, in_config = "hf_quant_config.json", raw.get("quantization_config")
    method = in_config.get("quant_method") if isinstance(in_config, Mapping) else None
    if declaration not in source or method not in (None, "fp8"):
        return raw
    needs_no_download = source.local or _INDEX in source
    if needs_no_download and _lacks_modelopt_scales(source):
        return raw
    if not isinstance(settings := source.json(declaration).get("quantization"), dict):
        raise ModelingError(f"{source.fetch(declaration)} must have an object under the key quantization.")
    parse_format(settings := settings | {"quant_method": "modelopt"}, str(source.fetch(declaration)))
    return {**raw, "quantization_config": settings} if needs_no_download or not _lacks_modelopt_scales(source) else raw


def format_of(config: Any) -> Format | None:
    found = parse_format(getattr(config, "quantization_config", None), "The config")
    return found._replace(experts=FP4) if found and getattr(config, "expert_dtype", None) == "fp4" else found
