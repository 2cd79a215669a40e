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
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]
"""The nibble of a word that holds each of its eight outputs."""


def _expect(name: str, tensor: Tensor, shape: tuple[int, ...], dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if tensor.shape != shape or tensor.dtype not in dtypes:
        raise ValueError(
            f"its {name} is {list(tensor.shape)} of {tensor.dtype}, but should be {list(shape)} of {dtypes[0]}"
        )
    return tensor


def _bytes(codes: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    """FP8 or int8 in blocks, rows or whole; or DeepSeek-V4's FP4, two to a byte. A block's rows repeat its scale."""
    if len(companions) != 1:
        raise ValueError(f"it needs one tensor of scales, but has {', '.join(companions) or 'none'}")
    assert form.linears is not None
    ((name, scales),), (*outer, outputs, inputs) = companions.items(), codes.shape
    scheme, rows = form.linears, form.block_rows
    if scheme.code == "uint8":
        codes = _expect("weight", codes, codes.shape, (torch.int8,)).view(torch.uint8) ^ 128
    elif codes.dtype != torch.float8_e4m3fn:
        scheme, rows, inputs = FP4, 1, 2 * inputs
    if not scheme.group and scales.numel() == codes.shape[:-2].numel():
        scales, rows = scales.reshape(*outer, 1, 1), outputs
    elif not scheme.group and scales.dim() < codes.dim():
        scales = scales[..., None]
    _expect(name, scales, (*outer, -(-outputs // rows), scheme.groups(inputs)), _FLOATS + _EXPONENTS)
    if form.inverse_scales:
        scales = _expect(name, scales, scales.shape, _FLOATS).float().reciprocal()
    scales = scales.view(torch.uint8) if scales.dtype in _EXPONENTS else scales.float()
    scales = scales.index_select(-2, torch.arange(outputs, device=scales.device) // rows)
    return PackedWeight(Parts(codes.view(torch.uint8), scales), scheme._replace(scale_dtype=scales.dtype), inputs)


def _mxfp4(blocks: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    _expect("blocks", blocks, (*blocks.shape[:3], 16), (torch.uint8,))
    scales = _expect("scales", companions["_scales"], blocks.shape[:3], _EXPONENTS).view(torch.uint8)
    return PackedWeight(Parts(blocks.flatten(2), scales), FP4, blocks.shape[2] * 32)


def _nvfp4(
    overall: str,
    apply: Callable[[Tensor, Tensor], Tensor],
    codes: Tensor,
    companions: Mapping[str, Tensor],
    form: Format,
) -> PackedWeight:
    """compressed-tensors divides by the `overall` scale of a tensor, and ModelOpt multiplies."""
    outputs = len(_expect("weight", codes, codes.shape[:2], (torch.uint8,)))
    inputs = 2 * codes.shape[1]
    scales = _expect(
        "weight_scale", companions[".weight_scale"], (outputs, NVFP4.groups(inputs)), (torch.float8_e4m3fn,)
    )
    return PackedWeight(Parts(codes, apply(scales.float(), companions[overall].float().reshape(()))), NVFP4, inputs)


def _bitsandbytes(codes: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    """Blocks run through the flattened weight, and a byte's high nibble comes first. The scales may be codes too."""
    state = json.loads(bytes(companions[".weight.quant_state.bitsandbytes__nf4"].tolist()))
    (outputs, inputs), block, scales = state["shape"], state["blocksize"], companions[".weight.absmax"]
    if not torch.equal(companions[".weight.quant_map"].float(), torch.tensor(NF4_VALUES)):
        raise ValueError("its quant_map is not that of NF4")
    if inputs % 2:
        raise ValueError(f"it has an odd number of inputs, {inputs}")
    codes = _expect("weight", codes, (outputs * inputs // 2, 1), (torch.uint8,)).view(outputs, -1)
    blocks = (-(-outputs * inputs // block),)
    if "nested_offset" in state:
        levels = companions[".weight.nested_quant_map"].to(scales.device)[
            _expect("absmax", scales, blocks, (torch.uint8,)).int()
        ]
        factors = companions[".weight.nested_absmax"].repeat_interleave(state["nested_blocksize"])[: len(levels)]
        scales = levels * factors + state["nested_offset"]
    group = math.gcd(block, inputs)
    scales = _expect("absmax", scales, blocks, (torch.float32,)).repeat_interleave(block // group)
    parts = Parts(codes >> 4 | codes << 4, scales[: outputs * inputs // group].view(outputs, -1))
    return PackedWeight(parts, NF4._replace(group=group), inputs)


def _unpacked_words(words: Tensor) -> Tensor:
    return nibbles(words.contiguous().view(torch.uint8))


def _four_bits(
    codes: Tensor,
    zeros: Callable[[Tensor], Tensor],
    companions: Mapping[str, Tensor],
    form: Format,
    order: Tensor | None,
) -> PackedWeight:
    assert form.linears is not None
    outputs = len(codes)
    inputs = 2 * codes.shape[1]
    groups = form.linears.groups(inputs)
    scales = _expect("scales", companions[".scales"], (groups, outputs), _FLOATS[::-1])
    words = _expect("qzeros", companions[".qzeros"], (groups, -(-outputs // 8)), (torch.int32,))
    parts = Parts(codes, scales.T, zeros(words)[:, :outputs].T)
    return PackedWeight(parts, form.linears._replace(scale_dtype=scales.dtype), inputs, order=order)


def _awq(words: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    def in_order(values: Tensor) -> Tensor:
        return values.unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1)

    def zeros(stored: Tensor) -> Tensor:
        return in_order(_unpacked_words(stored))

    values = _unpacked_words(_expect("qweight", words, words.shape[:2], (torch.int32,)))
    return _four_bits(in_order(values[0::2] | values[1::2] << 4).T.contiguous(), zeros, companions, form, None)


def _gptq_zeros(words: Tensor, form: Format) -> Tensor:
    """In v1, a zero point of 0 is stored as 15, and what that does to the rest of its word depends on the producer."""
    zeros = _unpacked_words(words + 0x11111111 if form.zero_offset == "word" else words)
    if form.zero_offset == "nibble":
        zeros = (zeros + 1) & 15
    if zeros.is_meta:
        return zeros
    if form.symmetric and not (zeros == 8).any():
        other = "gptq" if form.zero_offset == "none" else "gptq_v2"
        raise ValueError(
            f"the config says sym, so its zero points should be 8, but they read as {int(zeros[0, 0])}. If the file is "
            f"mislabelled, set checkpoint_format and format to {other!r} in config.json"
        )
    wrapped = zeros.unflatten(1, (-1, 8)) == 0
    if form.zero_offset == "nibble" and (wrapped[..., :-1] & ~wrapped[..., 1:]).any():  # AutoGPTQ fills the word.
        raise ValueError(
            "it has a zero point of 0, which producers of GPTQ v1 store in different ways, and the config names none. "
            'If GPTQModel wrote it, add "meta": {"quantizer": ["gptqmodel"]} to quantization_config'
        )
    return zeros


def _gptq(words: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    """With act-order, the columns are sorted by group, and a product takes its inputs in that order."""
    assert form.linears is not None
    codes = _expect("qweight", words, words.shape[:2], (torch.int32,)).T.contiguous().view(torch.uint8)
    order = None
    if form.act_order or ".g_idx" in companions:
        inputs = 8 * len(words)
        groups = _expect("g_idx", companions[".g_idx"], (inputs,), (torch.int32, torch.int64)).long()
        regular = torch.arange(inputs) // (form.linears.group or inputs)
        ranked = groups.sort(stable=True)
        if not torch.equal(ranked.values, regular):
            raise ValueError("its g_idx does not form groups of the config's group_size")
        if not torch.equal(groups, regular):
            order = ranked.indices.int()
            codes = pair_nibbles(nibbles(codes).index_select(1, order.to(codes.device)))
    return _four_bits(codes, lambda stored: _gptq_zeros(stored, form), companions, form, order)


def _pack_quantized(words: Tensor, companions: Mapping[str, Tensor], form: Format) -> PackedWeight:
    """compressed-tensors' signed codes and zero points are stored plus 8, which cancels."""
    assert form.linears is not None
    codes = _expect("weight_packed", words, words.shape[:2], (torch.int32,)).contiguous().view(torch.uint8)
    outputs = len(codes)
    inputs = 2 * codes.shape[1]
    groups = form.linears.groups(inputs)
    scales = _expect("weight_scale", companions[".weight_scale"], (outputs, groups), _FLOATS)
    if form.symmetric:
        if ".weight_zero_point" in companions:
            raise ValueError("it has a weight_zero_point, but the config says symmetric")
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    else:
        stored = _expect(
            "weight_zero_point", companions[".weight_zero_point"], (-(-outputs // 8), groups), (torch.int32,)
        )
        zeros = _unpacked_words(stored.T.flatten()).view(groups, -1)[:, :outputs].T
    return PackedWeight(Parts(codes, scales, zeros), form.linears._replace(scale_dtype=scales.dtype), inputs)


class Layout(NamedTuple):
    """Codes whose name has the ending `codes` stand for the tensor with the ending `weight`."""

    codes: str
    weight: str
    companions: tuple[str, ...]
    read: Callable[[Tensor, Mapping[str, Tensor], Format], PackedWeight]
    upright: bool = True
    """Whether the result is [out, in] even in a family whose plain checkpoints are not."""


_BITSANDBYTES = tuple(
    f".weight.{name}"
    for name in ("absmax", "quant_map", "nested_absmax", "nested_quant_map", "quant_state.bitsandbytes__nf4")
)
DESCRIPTIVE = (".g_idx", ".quant_map", ".bitsandbytes__nf4")
"""Small tensors whose values are needed even to read a header."""
LAYOUTS: dict[str, tuple[Layout, ...]] = {
    "fp8": (
        Layout(".weight", ".weight", (".weight_scale_inv", ".weight_scale", ".scale"), _bytes, upright=False),
        Layout("_proj", "_proj", ("_proj_scale_inv",), _bytes, upright=False),
    ),
    "int-quantized": (Layout(".weight", ".weight", (".weight_scale",), _bytes, upright=False),),
    "nvfp4": tuple(
        Layout(codes, ".weight", (".weight_scale", overall), partial(_nvfp4, overall, apply))
        for codes, overall, apply in (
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
