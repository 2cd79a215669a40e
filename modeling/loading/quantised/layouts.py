"""Turns the codes, scales and zero points of each format into one `PackedWeight`. It works on meta tensors too."""

import json
import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import NF4 as NF4_VALUES
from modeling.kernels.reference.quantisation import Parts, nibbles, pair_nibbles
from modeling.loading.quantised.declared import FP4, NF4, NVFP4, Format

_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight outputs."""


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ValueError(
            f"its {name} is {list(tensor.shape)} of {tensor.dtype}, but should be {list(shape)} of {dtypes[0]}"
        )
    return tensor


def _fp8_or_int8(qweight: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    """FP8 or int8 in blocks, rows or whole; or DeepSeek-V4's FP4, two to a byte. A block's rows repeat its scale."""
    if len(aux_tensors) != 1:
        raise ValueError(f"it needs one tensor of scales, but has {', '.join(aux_tensors) or 'none'}")
    assert quant_format.linears is not None
    ((name, scales),), (*outer, outputs, inputs) = aux_tensors.items(), qweight.shape
    scheme, rows = quant_format.linears, quant_format.block_rows
    if scheme.quant_type == "uint8":
        qweight = _expect("weight", qweight, qweight.shape, (torch.int8,)).view(torch.uint8) ^ 128
    elif qweight.dtype != torch.float8_e4m3fn:
        scheme, rows, inputs = FP4, 1, 2 * inputs
    if not scheme.group and scales.numel() == qweight.shape[:-2].numel():
        scales, rows = scales.reshape(*outer, 1, 1), outputs
    elif not scheme.group and scales.dim() < qweight.dim():
        scales = scales[..., None]
    _expect(name, scales, (*outer, -(-outputs // rows), scheme.groups(inputs)), _FLOATS + _EXPONENTS)
    if quant_format.inverse_scales:
        scales = _expect(name, scales, scales.shape, _FLOATS).float().reciprocal()
    scales = scales.view(torch.uint8) if scales.dtype in _EXPONENTS else scales.float()
    scales = scales.index_select(-2, torch.arange(outputs, device=scales.device) // rows)
    return PackedWeight(Parts(qweight.view(torch.uint8), scales), scheme._replace(scale_dtype=scales.dtype), inputs)


def _mxfp4(blocks: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    _expect("blocks", blocks, (*blocks.shape[:3], 16), (torch.uint8,))
    scales = _expect("scales", aux_tensors["_scales"], blocks.shape[:3], _EXPONENTS).view(torch.uint8)
    return PackedWeight(Parts(blocks.flatten(2), scales), FP4, blocks.shape[2] * 32)


def _nvfp4(
    global_scale: str,
    apply: Callable[[Tensor, Tensor], Tensor],
    qweight: Tensor,
    aux_tensors: Mapping[str, Tensor],
    quant_format: Format,
) -> PackedWeight:
    """compressed-tensors divides by the `global_scale` scale of a tensor, and ModelOpt multiplies."""
    outputs = len(_expect("weight", qweight, qweight.shape[:2], (torch.uint8,)))
    inputs = 2 * qweight.shape[1]
    scales = _expect(
        "weight_scale", aux_tensors[".weight_scale"], (outputs, NVFP4.groups(inputs)), (torch.float8_e4m3fn,)
    )
    return PackedWeight(
        Parts(qweight, apply(scales.float(), aux_tensors[global_scale].float().reshape(()))), NVFP4, inputs
    )


def _bitsandbytes(qweight: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    """Blocks run through the flattened weight, and a byte's high nibble comes first. The scales may be codes too."""
    state = json.loads(bytes(aux_tensors[".weight.quant_state.bitsandbytes__nf4"].tolist()))
    (outputs, inputs), block, scales = state["shape"], state["blocksize"], aux_tensors[".weight.absmax"]
    if not torch.equal(aux_tensors[".weight.quant_map"].float(), torch.tensor(NF4_VALUES)):
        raise ValueError("its quant_map is not that of NF4")
    if inputs % 2:
        raise ValueError(f"it has an odd number of inputs, {inputs}")
    qweight = _expect("weight", qweight, (outputs * inputs // 2, 1), (torch.uint8,)).view(outputs, -1)
    blocks = (-(-outputs * inputs // block),)
    if "nested_offset" in state:
        levels = aux_tensors[".weight.nested_quant_map"].to(scales.device)[
            _expect("absmax", scales, blocks, (torch.uint8,)).int()
        ]
        factors = aux_tensors[".weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(levels)]
        scales = levels * factors + state["nested_offset"]
    group = math.gcd(block, inputs)
    scales = _expect("absmax", scales, blocks, (torch.float32,)).repeat_interleave(block // group)
    parts = Parts(qweight >> 4 | qweight << 4, scales[: outputs * inputs // group].view(outputs, -1))
    return PackedWeight(parts, NF4._replace(group=group), inputs)


def _unpacked_words(words: Tensor) -> Tensor:
    return nibbles(words.contiguous().view(torch.uint8))


def _four_bits(
    qweight: Tensor,
    zeros: Callable[[Tensor], Tensor],
    aux_tensors: Mapping[str, Tensor],
    quant_format: Format,
    order: Tensor | None,
) -> PackedWeight:
    assert quant_format.linears is not None
    outputs = len(qweight)
    inputs = 2 * qweight.shape[1]
    groups = quant_format.linears.groups(inputs)
    scales = _expect("scales", aux_tensors[".scales"], (groups, outputs), _FLOATS[::-1])
    words = _expect("qzeros", aux_tensors[".qzeros"], (groups, -(-outputs // 8)), (torch.int32,))
    parts = Parts(qweight, scales.T, zeros(words)[:, :outputs].T)
    return PackedWeight(parts, quant_format.linears._replace(scale_dtype=scales.dtype), inputs, order=order)


def _awq(words: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    def in_order(values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, 8))[..., _AWQ_ORDER].flatten(1)

    def zeros(stored: Tensor) -> Tensor:
        return in_order(_unpacked_words(stored))

    values = _unpacked_words(_expect("qweight", words, words.shape[:2], (torch.int32,)))
    return _four_bits(in_order(values[0::2] | values[1::2] << 4).T.contiguous(), zeros, aux_tensors, quant_format, None)


def _gptq_zeros(words: Tensor, quant_format: Format) -> Tensor:
    """In v1, a zero point of 0 is stored as 15, and what that does to the rest of its word depends on the producer."""
    zeros = _unpacked_words(words + 0x11111111 if quant_format.zero_offset == "word" else words)
    if quant_format.zero_offset == "nibble":
        zeros = (zeros + 1) & 15
    if zeros.is_meta:
        return zeros
    if quant_format.symmetric and not (zeros == 8).any():
        other = "gptq" if quant_format.zero_offset == "none" else "gptq_v2"
        raise ValueError(
            f"the config says sym, so its zero points should be 8, but they read as {int(zeros[0, 0])}. If the file is "
            f"mislabelled, set checkpoint_format and format to {other!r} in config.json"
        )
    wrapped = zeros.unflatten(1, (-1, 8)) == 0
    if (
        quant_format.zero_offset == "nibble" and (wrapped[..., :-1] & ~wrapped[..., 1:]).any()
    ):  # AutoGPTQ fills the word.
        raise ValueError(
            "it has a zero point of 0, which producers of GPTQ v1 store in different ways, and the config names none. "
            'If GPTQModel wrote it, add "meta": {"quantizer": ["gptqmodel"]} to quantization_config'
        )
    return zeros


def _gptq(words: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    """With act-order, the columns are sorted by group, and a product takes its inputs in that order."""
    assert quant_format.linears is not None
    qweight = _expect("qweight", words, words.shape[:2], (torch.int32,)).T.contiguous().view(torch.uint8)
    order = None
    if quant_format.act_order or ".g_idx" in aux_tensors:
        inputs = 8 * len(words)
        groups = _expect("g_idx", aux_tensors[".g_idx"], (inputs,), (torch.int32, torch.int64)).long()
        regular = torch.arange(inputs) // (quant_format.linears.group or inputs)
        ranked = groups.sort(stable=True)
        if not torch.equal(ranked.values, regular):
            raise ValueError("its g_idx does not form groups of the config's group_size")
        if not torch.equal(groups, regular):
            order = ranked.indices.int()
            qweight = pair_nibbles(nibbles(qweight).index_select(1, order.to(qweight.device)))
    return _four_bits(qweight, lambda stored: _gptq_zeros(stored, quant_format), aux_tensors, quant_format, order)


def _pack_quantized(words: Tensor, aux_tensors: Mapping[str, Tensor], quant_format: Format) -> PackedWeight:
    """compressed-tensors' signed codes and zero points are stored plus 8, which cancels."""
    assert quant_format.linears is not None
    qweight = _expect("weight_packed", words, words.shape[:2], (torch.int32,)).contiguous().view(torch.uint8)
    outputs = len(qweight)
    inputs = 2 * qweight.shape[1]
    groups = quant_format.linears.groups(inputs)
    scales = _expect("weight_scale", aux_tensors[".weight_scale"], (outputs, groups), _FLOATS)
    if quant_format.symmetric:
        if ".weight_zero_point" in aux_tensors:
            raise ValueError("it has a weight_zero_point, but the config says symmetric")
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    else:
        stored = _expect(
            "weight_zero_point", aux_tensors[".weight_zero_point"], (-(-outputs // 8), groups), (torch.int32,)
        )
        zeros = _unpacked_words(stored.T.flatten()).view(groups, -1)[:, :outputs].T
    return PackedWeight(Parts(qweight, scales, zeros), quant_format.linears._replace(scale_dtype=scales.dtype), inputs)


class Layout(NamedTuple):
    """Codes whose name has the ending `qweight` stand for the tensor with the ending `weight`."""

    qweight: str
    weight: str
    aux_tensors: tuple[str, ...]
    read: Callable[[Tensor, Mapping[str, Tensor], Format], PackedWeight]
    stored_out_in: bool = True
    """Whether the result is [out, in] even in a family whose plain checkpoints are not."""


_BITSANDBYTES = tuple(
    f".weight.{name}"
    for name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.bitsandbytes__nf4")
)
METADATA_SUFFIXES = (".g_idx", ".quant_map", ".bitsandbytes__nf4")
"""Small tensors whose values are needed even to read a header."""
LAYOUTS: dict[str, tuple[Layout, ...]] = {
    "fp8": (
        Layout(
            ".weight", ".weight", (".weight_scale_inv", ".weight_scale", ".scale"), _fp8_or_int8, stored_out_in=False
        ),
        Layout("_proj", "_proj", ("_proj_scale_inv",), _fp8_or_int8, stored_out_in=False),
    ),
    "int-quantized": (Layout(".weight", ".weight", (".weight_scale",), _fp8_or_int8, stored_out_in=False),),
    "nvfp4": tuple(
        Layout(qweight, ".weight", (".weight_scale", overall), partial(_nvfp4, overall, apply))
        for qweight, overall, apply in (
            (".weight_packed", ".weight_global_scale", torch.div),
            (".weight", ".weight_scale_2", torch.mul),
        )
    ),
    "bitsandbytes": (Layout(".weight", ".weight", _BITSANDBYTES, _bitsandbytes),),
    "mxfp4": (Layout("_blocks", "", ("_scales",), _mxfp4),),
    "awq": (Layout(".qweight", ".weight", (".qzeros", ".scales"), _awq),),
    "gptq": (Layout(".qweight", ".weight", (".qzeros", ".scales", ".g_idx"), _gptq),),
    "pack-quantized": (
        Layout(".weight_packed", ".weight", (".weight_scale", ".weight_zero_point", ".weight_shape"), _pack_quantized),
    ),
}
