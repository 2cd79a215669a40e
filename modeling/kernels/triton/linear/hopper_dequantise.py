"""Dequantises codes in registers for Hopper's tensor cores, in about four instructions for two values.

Everything works on pairs: the 16-bit floats of two neighbouring inputs, in one int32.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from modeling.kernels.triton.linear.dequantise import nf4_value, widen_scale

BOTH = gl.constexpr(0x10001)
"""Multiplying a 16-bit value by this puts it in both halves of an int32."""
E2M1_HEADROOM = gl.constexpr(32)
"""FP4 values come out too small by 2 to this power, so that one product both widens and scales them."""


@gluon.constexpr_function
def _integers(dtype):
    """The pair of floats whose last mantissa bit counts 1. An integer code is ORed into it."""
    return (0x4300 if dtype == gl.bfloat16 else 0x6400) * BOTH.value


@gluon.constexpr_function
def missing_scale_factor(code, group, dtype):
    """The factor that dequantised values lack, besides a scale for the whole row."""
    if code == "e2m1":
        return 2.0**E2M1_HEADROOM.value
    return 256.0 if code == "e4m3" and dtype == gl.float16 and not group else 1.0


@gluon.jit
def _ternary(OPERATION: gl.constexpr, a, b, c):
    return gl.inline_asm_elementwise(OPERATION, "=r,r,r,r", [a, b, c], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _masked_xor(bits, mask, other):
    """`bits & mask ^ other`, for which the compiler would take two instructions."""
    return _ternary("lop3.b32 $0, $1, $2, $3, 0x6A;", bits, mask, other)


@gluon.jit
def _pairwise(NAME: gl.constexpr, a, b, DTYPE: gl.constexpr):
    code: gl.constexpr = NAME + (".rn.bf16x2" if gl.bfloat16 == DTYPE else ".rn.f16x2") + " $0, $1, $2;"
    return gl.inline_asm_elementwise(code, "=r,r,r", [a, b], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _twice(value):
    return value.to(gl.uint16, bitcast=True).to(gl.int32) * BOTH


@gluon.jit
def coefficients(scale, zero, QUANT_TYPE: gl.constexpr, GROUP: gl.constexpr, DTYPE: gl.constexpr):
    """For `dequantise`: the pair to subtract, and a group's scale as one pair, or two if one would lose bits."""
    offset = _integers(DTYPE) + zero.to(gl.int32) * BOTH
    if GROUP == 0:
        return (offset,)
    elif QUANT_TYPE == "nf4":
        return offset, scale.to(gl.float32).to(gl.int32, bitcast=True)
    elif QUANT_TYPE == "e2m1" and scale.dtype == gl.uint8:
        return offset, gl.minimum(scale.to(gl.int32) + (126 - E2M1_HEADROOM), 255) * (BOTH << 7)
    elif scale.dtype == DTYPE and QUANT_TYPE != "e4m3" and QUANT_TYPE != "e2m1":
        return offset, _twice(scale)
    else:
        wide = widen_scale(scale) * (256.0 if QUANT_TYPE == "e4m3" and gl.float16 == DTYPE else 1.0)
        if QUANT_TYPE == "e2m1":
            wide *= 2.0 ** (126 - E2M1_HEADROOM)
        return offset, _twice(wide.to(DTYPE)), _twice((wide - wide.to(DTYPE).to(gl.float32)).to(DTYPE))


@gluon.jit
def _widen(word, PAIR: gl.constexpr, offset, QUANT_TYPE: gl.constexpr, DTYPE: gl.constexpr):
    if QUANT_TYPE == "uint4":
        return _pairwise("sub", _masked_xor(word >> 4 * PAIR, 15 * BOTH, _integers(DTYPE)), offset, DTYPE)
    elif QUANT_TYPE == "e2m1":  # One product moves a nibble's sign and its other bits to their places.
        nibbles = word >> PAIR // 2 * 8 & (15 * BOTH << PAIR % 2 * 4)
        return nibbles * (0x1040 >> PAIR % 2 * 4) & (0x81C0 * BOTH - (1 << 32))
    else:
        extended = _ternary("prmt.b32 $0, $1, $2, $3;", word, 0, 0xB3A2 if PAIR else 0x9180)  # two bytes, with sign
        if (
            QUANT_TYPE == "uint8" and gl.bfloat16 == DTYPE
        ):  # The mantissa takes 7 bits. The eighth says what to subtract.
            low = _masked_xor(extended, 127 * BOTH, _integers(DTYPE))
            return _pairwise("sub", low, _masked_xor(extended, 128 * BOTH, 0x4380 * BOTH), DTYPE)
        elif QUANT_TYPE == "uint8":
            return _pairwise("sub", _masked_xor(extended, 255 * BOTH, _integers(DTYPE)), offset, DTYPE)
        elif gl.bfloat16 == DTYPE:
            return _pairwise("mul", extended << 4 & (0x87F0 * BOTH - (1 << 32)), (127 + 120 << 7) * BOTH, DTYPE)
        else:
            return extended << 7 & (0xBF80 * BOTH - (1 << 32))


@gluon.jit
def _nf4_pair(word, PAIR: gl.constexpr, scale_and_bias, DTYPE: gl.constexpr):
    """A pair of NF4 values, scaled in float32 and rounded once, as bitsandbytes does."""
    low, high = nf4_value(word >> 4 * PAIR), nf4_value(word >> 4 * PAIR + 16)
    if len(scale_and_bias) > 1:
        scale = scale_and_bias[1].to(gl.float32, bitcast=True)
        low, high = low * scale, high * scale
    code: gl.constexpr = ("cvt.rn.bf16x2.f32" if gl.bfloat16 == DTYPE else "cvt.rn.f16x2.f32") + " $0, $2, $1;"
    return gl.inline_asm_elementwise(code, "=r,f,f", [low, high], gl.int32, is_pure=True, pack=1)


@gluon.jit
def dequantise(word, PAIR: gl.constexpr, scale_and_bias, QUANT_TYPE: gl.constexpr, DTYPE: gl.constexpr):
    """One of the pairs in a word, which has four of interleaved nibbles, two of bytes, or one that is plain."""
    if QUANT_TYPE == "nf4":
        pair = _nf4_pair(word, PAIR, scale_and_bias, DTYPE)
    else:
        pair = word if QUANT_TYPE is None else _widen(word, PAIR, scale_and_bias[0], QUANT_TYPE, DTYPE)
        if len(scale_and_bias) == 2:
            pair = _pairwise("mul", pair, scale_and_bias[1], DTYPE)
        elif len(scale_and_bias) == 3:
            code: gl.constexpr = ("fma.rn.bf16x2" if gl.bfloat16 == DTYPE else "fma.rn.f16x2") + " $0, $1, $2, $3;"
            pair = _ternary(code, pair, scale_and_bias[1], _pairwise("mul", pair, scale_and_bias[2], DTYPE))
    return pair


@gluon.jit
def unpack_half2(pairs, DTYPE: gl.constexpr):
    """The floats, along a new last axis. It costs no instruction, and keeps the work on them from being put off."""
    code: gl.constexpr = "mov.b32 {$0, $1}, $2;"
    low, high = gl.inline_asm_elementwise(code, "=h,=h,r", [pairs], (gl.int16, gl.int16), is_pure=False, pack=1)
    return gl.join(low, high).to(DTYPE, bitcast=True)
