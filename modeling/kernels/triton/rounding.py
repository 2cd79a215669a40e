"""Activation quantisation in Triton, with a fused RMSNorm: back to the model's dtype, or as codes for the FP8 GEMM."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.rounding import GRIDS, Rounding, device_table
from modeling.kernels.triton.fp8 import narrow
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major
from modeling.kernels.triton.norm import fused_norm_args, is_fusable, normalise


@triton.jit
def _nearest(x, LOWEST: tl.constexpr, HIGHEST: tl.constexpr, MANTISSA_BITS: tl.constexpr, MIN_NORMAL: tl.constexpr):
    """The nearest number of a `Grid`, ties to even: adding a large enough power of two drops the lower bits."""
    x = tl.where(x > HIGHEST, HIGHEST, tl.where(x < LOWEST, LOWEST, x))
    exponent = (tl.maximum(tl.abs(x), MIN_NORMAL).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    large = exponent * (1.5 * 2.0 ** (23 - MANTISSA_BITS))
    return (x + large) - large


@triton.jit
def _quantise(
    x, gain, out, out_scales, table, ids, x_stride, eps, scale, zero,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr, REPEATS: tl.constexpr,
    LOWEST: tl.constexpr, HIGHEST: tl.constexpr, MANTISSA_BITS: tl.constexpr, MIN_NORMAL: tl.constexpr,
    DYNAMIC: tl.constexpr, SYMMETRIC: tl.constexpr, SCALE_FORMAT: tl.constexpr, MAX_PEAK: tl.constexpr,
    GROUP: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_C: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program for each row of `out`. With `out_scales` it stores e4m3 codes, and without, their values."""
    row, member = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_C)[None, :]
    channel = tl.arange(0, BLOCK_G)[:, None] * GROUP + member
    in_group = (member < GROUP) | (GROUP == BLOCK_C)
    in_bounds = in_group & (channel < SIZE)
    pdl_wait(PDL)
    y = tl.load(x + row // REPEATS * x_stride + channel, in_bounds, 0.0).to(tl.float32)
    if gain is not None:
        y *= tl.rsqrt(tl.sum(y * y) / SIZE + eps) * (tl.load(gain + channel, in_bounds, 0.0).to(tl.float32) + OFFSET)
    if table is not None:
        entry = table + 2 * tl.load(ids + row)
        scale, zero = tl.load(entry), tl.load(entry + 1)
    scales, zeros = tl.zeros((BLOCK_G, 1), tl.float32) + scale, tl.zeros((BLOCK_G, 1), tl.float32) + zero
    if DYNAMIC:
        if SYMMETRIC:
            peak = tl.max(tl.abs(y), 1, keep_dims=True)
            span = 2 * (peak if MAX_PEAK is None else tl.minimum(peak, MAX_PEAK))
        else:
            low = tl.minimum(tl.min(y, 1, keep_dims=True), 0.0)
            span = tl.maximum(tl.max(y, 1, keep_dims=True), 0.0) - low
        spanning = tl.div_rn(span, HIGHEST - LOWEST)
        if SCALE_FORMAT == "power of two":
            spanning = (spanning.to(tl.int32, bitcast=True) + 0x7FFFFF & 0x7F800000).to(tl.float32, bitcast=True)
        elif SCALE_FORMAT == "e4m3":
            spanning = _nearest(tl.div_rn(spanning, scales), -448.0, 448.0, 3, 2.0**-6) * scales
        scales = tl.where(spanning > 0, spanning, scales)
        if not SYMMETRIC:
            zeros = _nearest(LOWEST - tl.div_rn(low, scales), LOWEST, HIGHEST, MANTISSA_BITS, MIN_NORMAL)
    if out_scales is None:
        y = (_nearest(tl.div_rn(y, scales) + zeros, LOWEST, HIGHEST, MANTISSA_BITS, MIN_NORMAL) - zeros) * scales
    else:  # An exact division is slower. It only settles ties, which are common with a calibrated scale.
        y = y * (1 / scales) if DYNAMIC else tl.div_rn(y, scales)
        tl.store(out_scales + row, tl.max(scales))
    tl.store(out + row * WIDTH + channel, narrow(y, out.dtype.element_ty), in_group & (channel < WIDTH))


def _launch(
    x: Tensor, rounding: Rounding, norm: Normalisation | None, ids: Tensor | None, out: Tensor, scales: Tensor | None
) -> None:
    if norm is not None and not is_fusable(norm):
        x, norm = normalise(x, norm), None
    x, (rows, width) = row_major(x), out.shape
    gain, eps, offset = fused_norm_args(norm)
    table = None if ids is None else device_table(rounding.calibrated, x.device)
    group = rounding.group or pow2(width)
    _quantise[(rows,)](
        x, gain, out, scales, table, ids, x.stride(0), eps, *rounding.calibrated[0],
        x.shape[1], width, offset, rows // len(x), *GRIDS[rounding.code],
        rounding.dynamic, rounding.symmetric, rounding.scale_format, rounding.max_peak,
        group, pow2(triton.cdiv(width, group)), pow2(group),
        num_warps=8 if width > 4096 else 4, **pdl(x.device),
    )  # fmt: skip


def fake_quantise(
    x: Tensor, rounding: Rounding, norm: Normalisation | None = None, ids: Tensor | None = None
) -> Tensor:
    ids = ids.contiguous() if ids is not None and len(rounding.calibrated) > 1 else None
    out = x.new_empty(len(x) if ids is None else ids.numel(), x.shape[1])
    _launch(x, rounding, norm, ids, out, None)
    return out


def quantise_to_fp8(x: Tensor, rounding: Rounding, norm: Normalisation | None, width: int) -> tuple[Tensor, Tensor]:
    """norm(x) as e4m3 codes, filled up with zeros to `width`, and one scale for each token.

    Spare rows follow the codes, so that TMA can read whole tiles: it is slow past the end of a tensor.
    """
    qweight = x.new_empty(triton.cdiv(len(x), 128) * 128, width, dtype=torch.float8_e4m3fn)[: len(x)]
    scales = x.new_empty(len(x), dtype=torch.float32)
    _launch(x, rounding, norm, None, qweight, scales)
    return qweight, scales
