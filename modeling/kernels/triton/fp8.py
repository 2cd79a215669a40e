"""Casts to and from FP8, for the KV cache and for the activations of FP8 GEMMs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.triton.launch import INTERPRETED, await_inputs, pdl, pow2, row_major
from modeling.kernels.triton.norm import fused_norm_args

_INTERPRETED = tl.constexpr(INTERPRETED)
"""Triton's interpreter gets ties and subnormals wrong in FP8 casts, so there they are done with bit operations."""


@triton.jit
def narrow(x, DTYPE: tl.constexpr):
    """`x` as DTYPE. FP8 saturates in place of overflowing, and NaN stays NaN."""
    if DTYPE.primitive_bitwidth == 8:
        E4M3: tl.constexpr = tl.float8e4nv == DTYPE
        LARGEST: tl.constexpr = 448.0 if E4M3 else 57344.0
        x = x.to(tl.float32)
        x = tl.where(x > LARGEST, LARGEST, tl.where(x < -LARGEST, -LARGEST, x))
        if _INTERPRETED:
            DROPPED: tl.constexpr = 20 if E4M3 else 21
            bits = (tl.abs(x) * (2.0**-120 if E4M3 else 2.0**-112)).to(tl.int32, bitcast=True)
            code = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED
            code = tl.where(x == x, code, 127) | x.to(tl.int32, bitcast=True) >> 24 & 128
            return code.to(tl.uint8).to(DTYPE, bitcast=True)
        else:
            return x.to(DTYPE)
    else:
        return x.to(DTYPE)


@triton.jit
def widen(x, DTYPE: tl.constexpr):
    if _INTERPRETED and x.dtype.primitive_bitwidth == 8:
        bits = x.to(tl.int8, bitcast=True).to(tl.int16)
        if x.dtype == tl.float8e4nv:
            x = tl.where(bits & 127 == 127, float("nan"), (bits << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256)
        else:
            x = (bits << 8).to(tl.float16, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def widen_pairs(pairs, STORED: tl.constexpr):
    """The low and the high byte of each int16, both of the FP8 dtype STORED, as float16."""
    if _INTERPRETED:
        low, high = pairs.to(tl.int8).to(STORED, bitcast=True), (pairs >> 8).to(tl.int8).to(STORED, bitcast=True)
        return widen(low, tl.float16), widen(high, tl.float16)
    else:
        cast: tl.constexpr = "cvt.rn.f16x2.e4m3x2" if tl.float8e4nv == STORED else "cvt.rn.f16x2.e5m2x2"
        order: tl.constexpr = "{ .reg .b32 r; .reg .b16 a, b; prmt.b32 r, $2, $2, 0x3120; mov.b32 {a, b}, r; "
        code: tl.constexpr = order + cast + " $0, a; " + cast + " $1, b; }"
        return tl.inline_asm_elementwise(code, "=r,=r,r", [pairs], (tl.float16, tl.float16), is_pure=True, pack=2)


@triton.jit
def query_for_cache(query, cache):
    """A bfloat16 query as float16 if the cache is FP8: the GPU widens FP8 keys to that at a third of the cost."""
    if cache.dtype.element_ty.primitive_bitwidth == 8 and query.dtype == tl.bfloat16:
        wide = query.to(tl.float32)
        return tl.where(wide > 65504, 65504, tl.where(wide < -65504, -65504, wide)).to(tl.float16)
    else:
        return query


@triton.jit
def _quantise_per_token(
    x, gain, out, scales, x_stride, eps,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, OFFSET: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    await_inputs(PDL)
    y, factor = tl.load(x + token * x_stride + channel, channel < SIZE, 0.0).to(tl.float32), 1.0
    if gain is not None:
        factor = tl.rsqrt(tl.sum(y * y) / SIZE + eps)
        y *= tl.load(gain + channel, channel < SIZE, 0.0).to(tl.float32) + OFFSET
    scale = tl.maximum(tl.max(tl.abs(y)), 1e-30) / 448
    tl.store(scales + token, scale * factor)
    tl.store(out + token * WIDTH + channel, narrow(y * (1 / scale), tl.float8e4nv), channel < WIDTH)


def quantise_per_token(x: Tensor, norm: Normalisation | None, width: int) -> tuple[Tensor, Tensor]:
    """The RMSNorm of `x` as e4m3, filled up with zeros to `width`, and each token's scale.

    Spare rows follow the codes, so that TMA can read whole tiles: it is slow past the end of a tensor.
    """
    x, (tokens, size) = row_major(x), x.shape
    out = x.new_empty(triton.cdiv(tokens, 128) * 128, width, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(tokens, dtype=torch.float32)
    gain, eps, offset = fused_norm_args(norm)
    _quantise_per_token[(tokens,)](
        x, gain, out, scales, x.stride(0), eps, size, width, offset, pow2(width),
        num_warps=8 if size > 4096 else 4, **pdl(x.device),
    )  # fmt: skip
    return out[:tokens], scales
