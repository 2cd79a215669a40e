"""Casts to and from FP8, for the KV cache and for the activations of FP8 GEMMs."""

import triton
import triton.language as tl

from modeling.kernels.triton.launch import INTERPRETED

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
