"""The inner loop of the quantised GEMV: a thread's words of codes times its inputs, in few instructions.

At four bits the GPU has time for about four instructions a weight, loads and sums included. `words` and `inputs` are
tuples of tensors that broadcast against each other, and `zero` is what integer codes count from.
"""

import triton
import triton.language as tl

from modeling.kernels.triton.launch import INTERPRETED
from modeling.kernels.triton.linear.dequantise import E2M1_BITS, E4M3_BITS, nf4_value

INPUT_PRESCALE = tl.constexpr(2.0**90)
_SHRUNK = {"uint4": 149, "uint8": 149, "e4m3": 120, "e2m1": 126}
"""The powers of two that a code's bits lack, when they are read as a float32."""
_ROUNDING = tl.constexpr(1.5 * 2.0**23)
"""Added to a float32, it leaves the nearest integer in the low bits."""
_INTERPRETED = tl.constexpr(INTERPRETED)


def float_dot_scale(quant_type: str) -> float:
    """The factor by which the results of `float_dot` exceed the true ones."""
    return 1.0 if quant_type in ("native", "nf4") else INPUT_PRESCALE.value * 2.0 ** -_SHRUNK[quant_type]


@triton.jit
def _converted(word, LANE: tl.constexpr):
    """One of a word's four e4m3 codes. The assembler converts each pair only once."""
    asm: tl.constexpr = (
        "{ .reg .b16 a, b, c, d; .reg .b32 p; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 p, "
        + ("a" if LANE < 2 else "b")
        + "; mov.b32 {c, d}, p; cvt.f32.f16 $0, "
        + ("c; }" if LANE % 2 == 0 else "d; }")
    )
    return tl.inline_asm_elementwise(asm, "=f,r", [word], tl.float32, is_pure=True, pack=1)


@triton.jit
def _lane_product(word, value, LANE: tl.constexpr, QUANT_TYPE: tl.constexpr):
    if QUANT_TYPE == "native":
        bits = _converted(word, LANE)
    elif QUANT_TYPE == "nf4":
        bits = nf4_value(word >> LANE * 4)
    elif QUANT_TYPE == "uint4":  # A nibble stays where it is in its half of the word.
        bits = word >> (LANE // 4 * 16) & (15 << LANE % 4 * 4)
        value *= INPUT_PRESCALE / (1 << LANE % 4 * 4)
    else:
        if QUANT_TYPE == "uint8":
            bits = word >> (LANE * 8) & 255
        elif QUANT_TYPE == "e4m3":
            bits = word << (24 - LANE * 8) >> 4 & E4M3_BITS
        else:
            bits = word << (28 - LANE * 4) >> 6 & E2M1_BITS
        value *= INPUT_PRESCALE
    return bits.to(tl.float32, bitcast=True) * value


@triton.jit
def float_dot(words, inputs, zero, QUANT_TYPE: tl.constexpr, HALF: tl.constexpr = None):
    """A code is not converted: masked out of its word, it is read as a tiny float32 (a subnormal one for integers).

    The inputs are enlarged to make up for that. Only the code "native", e4m3 on Hopper, has a cheaper instruction.
    With a HALF, only the first or the last 16 inputs of four interleaved words count.
    """
    LANES: tl.constexpr = len(inputs) // len(words)
    products, input_sum = tl.zeros(words[0].shape, tl.float32), tl.zeros_like(inputs[0])
    for offs in tl.static_range(len(inputs)):
        if HALF is None or offs % 4 // 2 == HALF:
            input_sum += inputs[offs]
            products += _lane_product(words[offs // LANES], inputs[offs], offs % LANES, QUANT_TYPE)
    if QUANT_TYPE == "uint4" or QUANT_TYPE == "uint8":
        products -= tl.cast(zero, tl.int32).to(tl.float32, bitcast=True) * (input_sum * INPUT_PRESCALE)
    return products


@triton.jit
def _add_two(acc, pair, word, HALF: tl.constexpr):
    """`acc` plus the products of the two int16 in `pair` with the bytes in one half of `word`."""
    if _INTERPRETED:
        return acc + (pair << 16 >> 16) * (word >> 16 * HALF & 255) + (pair >> 16) * (word >> 16 * HALF + 8 & 255)
    else:
        asm: tl.constexpr = ("dp2a.hi" if HALF else "dp2a.lo") + ".s32.u32 $0, $1, $2, $3;"
        return tl.inline_asm_elementwise(asm, "=r,r,r,r", [pair, word, acc], tl.int32, is_pure=True, pack=1)


@triton.jit
def fixed_point_dot(words, inputs, zero, BITS: tl.constexpr):
    """For integer codes, two to an instruction. Each input is rounded to a 16-bit share of the largest of them."""
    largest = tl.full(inputs[0].shape, 1e-30, tl.float32)
    for offs in tl.static_range(len(inputs)):
        largest = tl.maximum(largest, tl.abs(inputs[offs]), tl.PropagateNan.ALL)
    factor, input_sum = 32767 / largest, tl.zeros(largest.shape, tl.int32)
    acc = tl.zeros(words[0].shape, tl.int32)
    for nibble in tl.static_range(8 // BITS - 1, -1, -1):  # High nibbles stay where they are; their sum is shifted.
        acc >>= 4
        for half in tl.static_range(2 * len(words)):
            first = (inputs[half * 16 // BITS + nibble] * factor + _ROUNDING).to(tl.int32, bitcast=True)
            second = (inputs[(half * 16 + 8) // BITS + nibble] * factor + _ROUNDING).to(tl.int32, bitcast=True)
            pair = first & 0xFFFF | second << 16
            word = words[half // 2] if BITS == 8 else words[half // 2] & (~0x0F0F0F0F if nibble else 0x0F0F0F0F)
            acc, input_sum = _add_two(acc, pair, word, half % 2), _add_two(input_sum, pair, 0x0101, 0)
    return (acc - tl.cast(zero, tl.int32) * input_sum).to(tl.float32) * (largest * (1 / 32767))
