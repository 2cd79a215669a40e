"""What several kernels do with vectors: elementary functions, reductions, transposes, and the product of tiles."""

import math
from collections.abc import Callable, Sequence
from itertools import product

import torch

from modeling.kernels.cpu.language import (
    LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    call,
    constant,
    fma,
    full,
    intrinsic,
    loop,
    maximum,
    minimum,
    tracing,
    where,
)

TILE = LANES * LANES
"""The values in a tile, which has a vector for each of 16 rows."""
_LN2_HIGH = 0.693359375
_ERFC = (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0.0)
"""Abramowitz and Stegun, formula 7.1.26. Its error is below 1.5e-7."""


def ceil_div(count: Value, size: Operand) -> Value:
    return (count + size - 1) // size


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = fma(total, x, coefficient)
    return total


def exp(x: Value) -> Value:
    """To float32's precision. It is 0 below -80, so that no product with it is subnormal, which is slow."""
    bounded = minimum(maximum(x, -80.0), 88.0)
    shifted = fma(bounded, 1 / math.log(2), 1.5 * 2**23)  # Its low bits are the nearest integer.
    power = shifted - 1.5 * 2**23
    remainder = fma(power, _LN2_HIGH - math.log(2), fma(power, -_LN2_HIGH, bounded))
    series = _polynomial(remainder, [1 / math.factorial(order) for order in range(7, -1, -1)])
    return where(x < -80.0, 0.0, series * ((shifted.view("i32") + 127) << 23).view("float"))


def sigmoid(x: Value) -> Value:
    return 1.0 / (exp(-x) + 1.0)


def tanh(x: Value) -> Value:
    square = x * x
    near_zero = x * _polynomial(square, (62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1.0))
    return where(square < 0.06, near_zero, sigmoid(x * 2.0) * 2.0 - 1.0)


def normal_cdf(x: Value) -> Value:
    tail = _polynomial(1.0 / fma(intrinsic("fabs", x), 0.3275911 / math.sqrt(2), 1.0), _ERFC) * exp(x * x * -0.5) * 0.5
    return where(x < 0.0, tail, 1.0 - tail)


def _log_of_ratio(ratio: Value) -> Value:
    """log((1 + ratio) / (1 - ratio)), for a ratio of at most 1/3."""
    return ratio * _polynomial(ratio * ratio, [2 / order for order in range(15, 0, -2)])


def log(x: Value) -> Value:
    """Of a positive normal number."""
    exponent = (x * math.sqrt(2)).view("i32") >> 23
    near_one = (x.view("i32") - (exponent - 127 << 23)).view("float")
    return fma((exponent - 127).to("float"), math.log(2), _log_of_ratio((near_one - 1.0) / (near_one + 1.0)))


def softplus(x: Value) -> Value:
    small = exp(-intrinsic("fabs", x))
    return _log_of_ratio(small / (small + 2.0)) + maximum(x, 0.0)


def reduce_each(vectors: Sequence[Value], combine: Callable[[Value, Value], Value] = Value.__add__) -> Value:
    """A vector whose lane i is the sum of vectors[i]. Their number is a power of two."""
    vectors, width = list(vectors), LANES
    while width > 1:
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        lanes = vectors[0].lanes * min(len(vectors), 2)
        low = [lane for lane in range(lanes) if lane % width < width // 2]
        width //= 2
        high = [lane + width for lane in low]
        vectors = [combine(first.shuffle(low, second), first.shuffle(high, second)) for first, second in pairs]
    return vectors[0]


def total(vector: Value) -> Value:
    return reduce_each([vector]).lane(0)


def largest(vector: Value) -> Value:
    return reduce_each([vector], maximum).lane(0)


def transpose(source: Pointer, source_stride: Operand, target: Pointer, target_stride: Operand = LANES) -> None:
    """Write 16 rows of 16 values as columns."""
    rows, half = [source.load(source_stride * row) for row in range(LANES)], LANES // 2
    zipped = [lane // 2 + lane % 2 * LANES for lane in range(LANES)]
    for _ in range(4):
        pairs = product(range(half), (0, half))
        rows = [rows[row].shuffle([lane + start for lane in zipped], rows[row + half]) for row, start in pairs]
    for row, vector in enumerate(rows):
        target.store(target_stride * row, vector)


def look_up(table: Value, indices: Value) -> Value:
    """table[indices % 16]"""
    if tracing.get().target.avx512:
        return call("llvm.x86.avx512.permvar.sf.512", table, indices, returns="float", lanes=LANES)
    halves = range(8), range(8, LANES)

    def in_half(half: range) -> Value:
        operands = ((table.shuffle(half), indices.shuffle(lanes)) for lanes in halves)
        low, high = (call("llvm.x86.avx2.permps", *pair, returns="float", lanes=8) for pair in operands)
        return low.shuffle(range(LANES), high)

    return where(indices << constant(28, "i32") < 0, in_half(halves[1]), in_half(halves[0]))


def as_pairs(low: Value, high: Value) -> Value:
    """32 values, rounded to bfloat16, as 16 words."""
    return call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", high, low, returns="bfloat", lanes=32).view("float")


def multiply_add(first: Value, second: Value, addend: Value, dtype: torch.dtype) -> Value:
    """addend + first * second, of words. In bfloat16 the two products of a pair are summed."""
    if dtype == torch.float32:
        return fma(first, second, addend)
    pairs = first.view("bfloat"), second.view("i32").broadcast().view("bfloat")
    return call("llvm.x86.avx512bf16.dpbf16ps.512", addend, *pairs, returns="float", lanes=LANES)


def multiply_tiles(
    left: Callable[[Value], Pointer],
    dtype: torch.dtype,
    right: Sequence[Pointer],
    depth: Operand,
    out: Sequence[Pointer],
    left_stride: Operand = 1,
    chains: int = 1,
    each_step: Callable[[Value, Value, Value], None] = lambda first_row, step, words_done: None,
) -> None:
    """out[t][i] += left(i)[k] * right[t][k] for 16 rows i and all words k < depth. Of `right` and `out`, vectors.

    Words are of `dtype`, and there are one or two tiles t. With two `chains`, even and odd k are summed apart, and the
    depth must be even. Then `left` may also be in bfloat16 against words of float32.
    """
    rows = 8 if tracing.get().target.avx512 else 4 // (len(right) * chains)

    def word(row: Pointer, step: Value, chain: int) -> Value:
        if row.dtype == dtype:
            return row.view(torch.float32)[(step + chain) * left_stride]
        pair = (row + step).view(torch.float32)[0].view("i32").broadcast()
        return (pair & -(1 << 16) if chain else pair << 16).view("float")

    for first in loop(0, LANES, rows):  # As many sums as keep the multipliers busy, and fit in the registers.
        scalars, places = [left(first + row) for row in range(rows)], list(product(range(rows), range(len(right))))
        sums = [{(row, t): Variable(full(0)) for row, t in places} for _ in range(chains)]
        for step in loop(0, depth, chains):
            each_step(first, step, first * depth + step * rows)
            vectors = [[tile.load((step + chain) * LANES) for tile in right] for chain in range(chains)]
            for (row, tile), chain in product(places, range(chains)):
                held = sums[chain][row, tile]
                held.set(multiply_add(vectors[chain][tile], word(scalars[row], step, chain), held, dtype))
        for row, tile in places:
            cell = out[tile] + (first + row) * LANES
            cell.store(0, sum((chain_sums[row, tile] for chain_sums in sums), cell.load()))


def fill(array: Pointer, size: Operand, number: float = 0.0) -> None:
    """`size` is a multiple of 16."""
    for offset in loop(0, size, LANES):
        array.store(offset, full(number))
