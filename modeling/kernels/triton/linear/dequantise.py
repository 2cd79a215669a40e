"""Dequantises weights in registers. Codes are widened with bit operations, which every GPU runs at full rate."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import NF4
from modeling.kernels.triton.launch import INTERPRETED

E4M3_BITS = tl.constexpr(0x87F00000 - (1 << 32))
E2M1_BITS = tl.constexpr(0x81C00000 - (1 << 32))
"""Where the sign, exponent and mantissa of a code lie in a float32. Its value then lacks only a power of two."""
_NF4 = tl.constexpr(NF4)
_INTERPRETED = tl.constexpr(INTERPRETED)


class WeightFormat(NamedTuple):
    """The constants that a kernel is compiled for.

    A plain weight has no `quant_type`. `stride` counts a row's elements.
    """

    quant_type: str | None
    bits: int
    zero_point: int
    group: int
    groups: int
    stride: int
    interleaved: bool = False


def operands(weight: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None, WeightFormat]:
    """A weight as kernel arguments: its codes, scales, zero points and format."""
    if not isinstance(weight, PackedWeight):
        return weight, None, None, WeightFormat(None, 8, 0, 0, 1, weight.shape[-1])
    scheme, (qweight, scales, zeros) = weight.scheme, weight.parts
    groups = scales.shape[-1]
    group = scheme.group * (groups > 1)
    fmt = WeightFormat(
        scheme.quant_type, scheme.bits, scheme.zero_point, group, groups, qweight.shape[-1], scheme.interleaved
    )
    return qweight, scales, zeros, fmt


def permute_for_act_order(x: Tensor, weight: Tensor) -> Tensor:
    """`x` with its channels in the order of the weight's codes, which differs under GPTQ's act-order."""
    return x.index_select(1, weight.order) if isinstance(weight, PackedWeight) and weight.order is not None else x


@triton.jit
def widen_scale(scale):
    if scale.dtype == tl.uint8:
        return tl.maximum(scale.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    else:
        return scale.to(tl.float32)


@triton.jit
def widen_integer(value):
    """Exactly 2 ** 23 + value."""
    return (value.to(tl.int32) | 0x4B000000).to(tl.float32, bitcast=True)


@triton.jit
def _look_up(code, FIRST: tl.constexpr, COUNT: tl.constexpr):
    if COUNT == 2:
        return tl.where(code & 1 == 0, _NF4.value[FIRST], _NF4.value[FIRST + 1])
    else:
        HALF: tl.constexpr = COUNT // 2
        return tl.where(code & HALF == 0, _look_up(code, FIRST, HALF), _look_up(code, FIRST + HALF, HALF))


@triton.jit
def nf4_value(code):
    """The NF4 value of an int32's low nibble. On NVIDIA GPUs a warp holds the table, and a shuffle reads it."""
    if not _INTERPRETED and is_cuda():
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, is_pure=True, pack=1)
        shuffle: tl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
        return tl.inline_asm_elementwise(shuffle, "=f,f,r", [_look_up(lane, 0, 16), code], tl.float32, True, 1)
    else:
        return _look_up(code, 0, 16)


@triton.jit
def load_tile(
    qweight, scales, zeros, row, start, K: tl.constexpr, BLOCK_K: tl.constexpr,
    QUANT_TYPE: tl.constexpr, BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    """The values of the rows `row` [n, 1] at BLOCK_K inputs from `start`. Past the last input they are finite."""
    offs = start // (8 // BITS) + tl.arange(0, BLOCK_K * BITS // 8)[None, :]
    if K % BLOCK_K == 0:
        tile = tl.load(qweight + row * STRIDE + offs)
    else:
        tile = tl.load(qweight + row * STRIDE + offs, offs < STRIDE, 0)
    if QUANT_TYPE is not None:
        if BITS == 4:
            tile = tl.interleave(tile & 15, tile >> 4)
        if INTERLEAVED:
            tile = tl.reshape(
                tl.permute(tl.reshape(tile, (row.shape[0], BLOCK_K // 32, 8, 4)), (0, 1, 3, 2)), tile.shape
            )
        if GROUP == 0:
            group = row
        elif GROUP % BLOCK_K == 0:
            group = row * GROUPS + start // GROUP
        else:  # Each run of inputs that is sure to lie in one group needs one scale.
            RUN: tl.constexpr = GROUP & (0 - GROUP)
            first = start + tl.arange(0, BLOCK_K // RUN)[None, :] * RUN
            group = (row * GROUPS + tl.minimum(first // GROUP, GROUPS - 1))[:, :, None]
            tile = tl.reshape(tile, (row.shape[0], BLOCK_K // RUN, RUN))
        if QUANT_TYPE == "e4m3":
            tile = (tile.to(tl.int32) << 24 >> 4 & E4M3_BITS).to(tl.float32, bitcast=True) * 2.0**120
        elif QUANT_TYPE == "e2m1":
            tile = (tile.to(tl.int32) << 28 >> 6 & E2M1_BITS).to(tl.float32, bitcast=True) * 2.0**126
        elif QUANT_TYPE == "nf4":
            tile = nf4_value(tile.to(tl.int32))
        elif zeros is None:
            tile = widen_integer(tile) - (2.0**23 + ZERO_POINT)
        else:
            tile = widen_integer(tile) - widen_integer(tl.load(zeros + group))
        tile = tl.reshape(tile * widen_scale(tl.load(scales + group)), (row.shape[0], BLOCK_K))
    return tile


@triton.jit
def _dequantise(
    qweight, scales, zeros, out, N: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr,
    QUANT_TYPE: tl.constexpr, BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
):  # fmt: skip
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), N - 1).to(tl.int64)[:, None]
    start = tl.program_id(0) * BLOCK_K
    tile = load_tile(
        qweight, scales, zeros, row, start, K, BLOCK_K, QUANT_TYPE, BITS, ZERO_POINT, GROUP, GROUPS, STRIDE, INTERLEAVED
    )
    column = start + tl.arange(0, BLOCK_K)[None, :]
    tl.store(out + row * K + column, tile, column < K)


def dequantise(weight: PackedWeight) -> Tensor:
    """The plain values of a matrix, with its columns in the order of the codes."""
    outputs, inputs = weight.extent
    *parts, fmt = operands(weight)
    rows, block_k = 32, 128
    out = weight.parts.qweight.new_empty(outputs, inputs, dtype=weight.dtype)
    _dequantise[triton.cdiv(inputs, block_k), triton.cdiv(outputs, rows)](
        *parts, out, outputs, inputs, rows, block_k, *fmt
    )
    return out
