"""One token times a packed weight, with the norm, activation and residual folded in.

At four bits the card has time for about four instructions a weight. So a code is never converted: masked out of its
word, it is read as a tiny float32 (a subnormal one for integers), and the inputs are enlarged to make up for that.
Only e4m3 on Hopper, which has an instruction for it, is cheaper to convert.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.triton.activation import apply, apply_gated
from modeling.kernels.triton.codes import E2M1_BITS, E4M3_BITS, operands, widen_scale
from modeling.kernels.triton.launch import INTERPRETED, await_inputs, block, card, chained

ENLARGED = tl.constexpr(2.0**90)
_SHRUNK = {"uint4": 149, "uint8": 149, "e4m3": 120, "e2m1": 126}
"""The powers of two that a code's bits lack, when they are read as a float32."""


class Tile(NamedTuple):
    rows: int
    warps: int


def choose_tile(outputs: int, inputs: int, bits: int) -> Tile:
    """From a sweep on an H100, timing whole layers of an 8B model, since each kernel overlaps its neighbours."""
    if INTERPRETED:
        return Tile(128, 1)
    if inputs > 8192:
        tile = Tile(8, 4) if bits == 8 else Tile(4, 2)
    else:
        tile = Tile(4, 4) if bits == 8 else Tile(8, 4 if outputs > 8192 else 2)
    return tile._replace(warps=min(tile.warps, block(triton.cdiv(inputs * bits, 32 * 128))))


@triton.jit
def _load_chunks(
    words, scales, zeros, row, first, CHUNKS: tl.constexpr, WORDS: tl.constexpr,
    BITS: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """A chunk is a thread's WORDS words of a row, which share a scale. Returns [rows, CHUNKS, WORDS], and those."""
    word = first * WORDS + tl.arange(0, CHUNKS * WORDS)[None, :]
    inside = (word < STRIDE // 4) | (STRIDE // 4 % (CHUNKS * WORDS) == 0)
    tile = tl.load(words + row[:, None] * (STRIDE // 4) + word, inside, 0, eviction_policy="evict_first")
    scale, zero = 0, 0
    if GROUP > 0:
        group = tl.minimum((first + tl.arange(0, CHUNKS)) * (WORDS * 32 // BITS) // GROUP, GROUPS - 1)
        place = row[:, None] * GROUPS + group[None, :]
        scale = tl.load(scales + place)
        if zeros is not None:
            zero = tl.load(zeros + place)
    return tl.reshape(tile, (row.shape[0], CHUNKS, WORDS)), scale, zero


@triton.jit
def _unstack(tile):
    """The slices along the last axis of three. Each stays in its thread's registers, where a broadcast would not."""
    if tile.shape[2] == 1:
        return (tl.reshape(tile, (tile.shape[0], tile.shape[1])),)
    elif tile.shape[2] == 2:
        return tl.split(tile)
    else:
        pairs = tl.reshape(tile, (tile.shape[0], tile.shape[1], 2, tile.shape[2] // 2))
        first, second = tl.split(tl.permute(pairs, (0, 1, 3, 2)))
        return _unstack(first) + _unstack(second)


@triton.jit
def _converted(word, LANE: tl.constexpr):
    """One of a word's four e4m3 codes. The assembler converts each pair only once."""
    code: tl.constexpr = (
        "{ .reg .b16 a, b, c, d; .reg .b32 p; mov.b32 {a, b}, $1; cvt.rn.f16x2.e4m3x2 p, "
        + ("a" if LANE < 2 else "b")
        + "; mov.b32 {c, d}, p; cvt.f32.f16 $0, "
        + ("c; }" if LANE % 2 == 0 else "d; }")
    )
    return tl.inline_asm_elementwise(code, "=f,r", [word], tl.float32, is_pure=True, pack=1)


@triton.jit
def _lane_product(word, value, LANE: tl.constexpr, CODE: tl.constexpr):
    if CODE == "native":
        bits = _converted(word, LANE)
    elif CODE == "uint4":  # A nibble stays where it is in its half of the word.
        bits = word >> (LANE // 4 * 16) & (15 << LANE % 4 * 4)
        value *= ENLARGED / (1 << LANE % 4 * 4)
    else:
        if CODE == "uint8":
            bits = word >> (LANE * 8) & 255
        elif CODE == "e4m3":
            bits = word << (24 - LANE * 8) >> 4 & E4M3_BITS
        else:
            bits = word << (28 - LANE * 4) >> 6 & E2M1_BITS
        value *= ENLARGED
    return bits.to(tl.float32, bitcast=True) * value


@triton.jit
def _packed_matvec(
    x, codes, scales, zeros, bias, gain, residual, experts, out, eps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, OFFSET: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    CODE: tl.constexpr, BITS: tl.constexpr, MIDDLE: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, UNIT: tl.constexpr,
    ROWS: tl.constexpr, CHUNKS: tl.constexpr, WORDS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    LANES: tl.constexpr = 32 // BITS
    STEP: tl.constexpr = CHUNKS * WORDS * LANES
    WIDTH: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    # With a gate, rows alternate between gate and up. Rows past the end repeat the last, and are not stored.
    pair, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if OUTPUTS % ROWS != 0:
        row = tl.minimum(row, OUTPUTS - 1)
    if GATED:
        row = row // 2 + row % 2 * WIDTH
    row = row.to(tl.int64)
    if experts is not None:
        await_inputs(CHAINED)
        row += tl.load(experts + pair).to(tl.int64) * OUTPUTS
        x += pair // PAIRS_PER_ROW * INPUTS
    words = codes.to(tl.pointer_type(tl.int32))
    ahead = _load_chunks(words, scales, zeros, row, 0, CHUNKS, WORDS, BITS, GROUP, GROUPS, STRIDE)
    if experts is None:
        await_inputs(CHAINED)  # Not BRIEF, for the same reason as in `linear`.

    total = tl.zeros((ROWS, CHUNKS), tl.float32)
    squares, whole_sum = tl.zeros((1, CHUNKS), tl.float32), tl.zeros((1, CHUNKS), tl.float32)
    column = tl.arange(0, CHUNKS)[None, :, None] * (WORDS * LANES) + tl.arange(0, LANES)[None, None, :]
    for step in tl.static_range((INPUTS + STEP - 1) // STEP):
        tile, scale, zero = ahead
        if (step + 1) * STEP < INPUTS:
            ahead = _load_chunks(
                words, scales, zeros, row, (step + 1) * CHUNKS, CHUNKS, WORDS, BITS, GROUP, GROUPS, STRIDE
            )
        own = _unstack(tile)
        products, input_sum = tl.zeros((ROWS, CHUNKS), tl.float32), tl.zeros((1, CHUNKS), tl.float32)
        for word in tl.static_range(WORDS):
            here = step * STEP + word * LANES + column
            inside = (here < INPUTS) | ((step + 1) * STEP <= INPUTS)
            values = tl.load(x + here, inside, 0.0).to(tl.float32)
            if gain is not None:
                squares += tl.sum(values * values, 2)
                factor = tl.load(gain + here, inside, 0.0).to(tl.float32)
                values *= factor if OFFSET == 0 else factor + OFFSET
            lanes = _unstack(values)
            for lane in tl.static_range(LANES):
                input_sum += lanes[lane]
                products += _lane_product(own[word], lanes[lane], lane, CODE)
        if GROUP == 0:
            total, whole_sum = total + products, whole_sum + input_sum
        else:
            if zeros is not None:
                products -= zero.to(tl.int32).to(tl.float32, bitcast=True) * (input_sum * ENLARGED)
            elif MIDDLE > 0:
                products -= input_sum * (MIDDLE * UNIT)
            total += products * widen_scale(scale)

    if GROUP == 0 and MIDDLE > 0:
        middle = MIDDLE if zeros is None else tl.load(zeros + row).to(tl.float32)[:, None]
        total -= middle * (whole_sum * UNIT)
    y = tl.sum(total, 1) * (1 / UNIT)
    if GROUP == 0:
        y *= widen_scale(tl.load(scales + row))
    if gain is not None:
        y *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        y = apply_gated(gate, up, FUNCTION, LIMIT, SHIFT)
    else:
        y = apply(y, FUNCTION)
    output = tl.program_id(0) * y.shape[0] + tl.arange(0, y.shape[0])
    if residual is not None:
        y += tl.load(residual + output, output < WIDTH).to(tl.float32)
    tl.store(out + pair * WIDTH + output, y, output < WIDTH)


def packed_matvec(
    x: Tensor,
    weight: PackedWeight,
    bias: Tensor | None,
    norm: Normalisation | None,
    activation: Activation | None,
    residual: Tensor | None,
    experts: Tensor | None = None,
    tile: Tile | None = None,
) -> Tensor:
    """`x` is in the order of the codes, and `norm` an RMSNorm. With `experts`, each gives one row of the result."""
    (outputs, inputs), (*parts, form) = weight.extent[-2:], operands(weight)
    pairs, tile = 1 if experts is None else experts.numel(), tile or choose_tile(outputs, inputs, form.bits)
    unit = ENLARGED.value * 2.0 ** -_SHRUNK[weight.scheme.code]
    if form.code == "e4m3" and card(x.device).hopper:
        form, unit = form._replace(code="native"), 1.0
    gain, eps, offset = (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)
    out = x.new_empty(pairs, outputs // 2 if activation and activation.gated else outputs)
    _packed_matvec[triton.cdiv(outputs, tile.rows), pairs](
        x.contiguous(), *parts, bias, gain, None if residual is None else residual.contiguous(), experts, out, eps,
        outputs, inputs, pairs // len(x), offset, *(activation or (None, False, None, 0.0)),
        *form, unit,
        tile.rows, 32 * tile.warps, 1 if form.group * form.bits % 128 else 4, num_warps=tile.warps, **chained(x.device),
    )  # fmt: skip
    return out
