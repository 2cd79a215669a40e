"""One token times a quantised weight, with the norm, activation and residual fused in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.triton.activation import apply, apply_gated
from modeling.kernels.triton.launch import INTERPRETED, gpu_info, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear.dequantise import operands, widen_scale
from modeling.kernels.triton.linear.gemm import Epilogue
from modeling.kernels.triton.linear.packed_dot import fixed_point_dot, float_dot, float_dot_scale
from modeling.kernels.triton.norm import fused_norm_args


class Tile(NamedTuple):
    rows: int
    warps: int


def choose_tile(outputs: int, inputs: int, bits: int, fixed: bool, experts: bool) -> Tile:
    """From a sweep on an H100 that timed whole steps of an 8B model, since each kernel overlaps its neighbours."""
    if INTERPRETED:
        return Tile(128, 1)
    if experts and bits == 4 and not fixed:  # From gpt-oss, whose rows of 2,880 would leave more warps partly idle.
        tile = Tile(8, 1)
    elif bits == 8:
        tile = Tile(8 if inputs > 8192 else 4, 4)
    elif fixed:
        tile = Tile(8, 8) if inputs > 8192 else Tile(16 if outputs > 4096 else 8, 4)
    elif inputs > 8192:
        tile = Tile(4, 4)
    else:
        tile = Tile(8, 4) if outputs > 8192 else Tile(8 if outputs > 4096 else 4, 2)
    return tile._replace(warps=min(tile.warps, pow2(triton.cdiv(inputs * bits, 32 * 128))))


@triton.jit
def _load_flat(table, indices):
    """Load as a vector. As a matrix, rows would be spread over the threads and have to pass through shared memory."""
    return tl.reshape(tl.load(table + tl.reshape(indices, (indices.numel,))), indices.shape)


@triton.jit
def _load_chunks(
    words, scales, zeros, row, first, CHUNKS: tl.constexpr, WORDS: tl.constexpr,
    BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    """A chunk is a thread's WORDS words of a row. Returns [rows, CHUNKS, WORDS], and its one or two groups."""
    word = first * WORDS + tl.arange(0, CHUNKS * WORDS)[None, :]
    in_bounds = (word < STRIDE // 4) | (STRIDE // 4 % (CHUNKS * WORDS) == 0)
    tile = tl.load(words + row[:, None] * (STRIDE // 4) + word, in_bounds, 0, eviction_policy="evict_first")
    K_PER_LOAD: tl.constexpr = WORDS * 32 // BITS
    groups = ()
    for half in tl.static_range(2 if GROUP % K_PER_LOAD else 1):
        offs, scale = row[:, None] * GROUPS, tl.zeros((), tl.float32)
        if GROUP > 0:
            offs += tl.minimum(((first + tl.arange(0, CHUNKS)) * K_PER_LOAD + half * 16) // GROUP, GROUPS - 1)[None, :]
            scale = _load_flat(scales, offs)
        groups += ((scale, tl.full((), ZERO_POINT, tl.int32) if zeros is None else _load_flat(zeros, offs)),)
    return tl.reshape(tile, (row.shape[0], CHUNKS, WORDS)), groups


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
def _quantised_gemv(
    x, qweight, scales, zeros, bias, norm_weight, residual, experts, out, eps,
    N: tl.constexpr, K: tl.constexpr, PAIRS_PER_ROW: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    QUANT_TYPE: tl.constexpr, BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, UNIT: tl.constexpr, FIXED: tl.constexpr,
    ROWS: tl.constexpr, CHUNKS: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    LANES: tl.constexpr = 32 // BITS
    STEP: tl.constexpr = CHUNKS * WORDS * LANES
    WIDTH: tl.constexpr = N // 2 if GATED else N
    # With a gate, rows alternate between gate and up. Rows past the end repeat the last, and are not stored.
    pair, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    if N % ROWS != 0:
        row = tl.minimum(row, N - 1)
    if GATED:
        row = row // 2 + row % 2 * WIDTH
    row = row.to(tl.int64)
    if experts is not None:
        pdl_wait(PDL)
        row += tl.load(experts + pair).to(tl.int64) * N
        x += pair // PAIRS_PER_ROW * K
    words = qweight.to(tl.pointer_type(tl.int32))
    prefetched = _load_chunks(words, scales, zeros, row, 0, CHUNKS, WORDS, BITS, ZERO_POINT, GROUP, GROUPS, STRIDE)
    if experts is None:
        pdl_wait(PDL)  # Not SHORT_KERNEL, for the same reason as in `gemv`.

    acc = tl.zeros((ROWS, CHUNKS), tl.float32)
    squares = tl.zeros((1, CHUNKS), tl.float32)
    column = tl.arange(0, CHUNKS)[None, :, None] * (WORDS * LANES) + tl.arange(0, LANES)[None, None, :]
    for step in tl.static_range((K + STEP - 1) // STEP):
        tile, groups = prefetched
        if (step + 1) * STEP < K:
            prefetched = _load_chunks(
                words, scales, zeros, row, (step + 1) * CHUNKS, CHUNKS, WORDS, BITS, ZERO_POINT, GROUP, GROUPS, STRIDE
            )
        inputs = ()
        for word in tl.static_range(WORDS):
            here = step * STEP + word * LANES + column
            in_bounds = (here < K) | ((step + 1) * STEP <= K)
            values = tl.load(x + here, in_bounds, 0.0).to(tl.float32)
            if norm_weight is not None:
                squares += tl.sum(values * values, 2)
                factor = tl.load(norm_weight + here, in_bounds, 0.0).to(tl.float32)
                values *= factor if NORM_WEIGHT_OFFSET == 0 else factor + NORM_WEIGHT_OFFSET
            inputs += _unstack(values)
        if INTERLEAVED:
            natural, inputs = inputs, ()
            for nibble in tl.static_range(32):
                inputs += (natural[nibble % 4 * 8 + nibble // 4],)
        for half in tl.static_range(len(groups)):
            scale, zero = groups[half]
            if FIXED:
                products = fixed_point_dot(_unstack(tile), inputs, zero, BITS)
            else:
                products = float_dot(_unstack(tile), inputs, zero, QUANT_TYPE, half if len(groups) > 1 else None)
            acc += products * widen_scale(scale) if GROUP > 0 else products

    y = tl.sum(acc, 1) * (1 / UNIT)
    if GROUP == 0:
        y *= widen_scale(tl.load(scales + row))
    if norm_weight is not None:
        y *= tl.rsqrt(tl.sum(squares) / K + eps)
    if bias is not None:
        y += tl.load(bias + row).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS // 2, 2)))
        y = apply_gated(gate, up, ACTIVATION, CLAMP, UP_BIAS)
    else:
        y = apply(y, ACTIVATION)
    output = tl.program_id(0) * y.shape[0] + tl.arange(0, y.shape[0])
    if residual is not None:
        y += tl.load(residual + output, output < WIDTH).to(tl.float32)
    tl.store(out + pair * WIDTH + output, y, output < WIDTH)


def quantised_gemv(
    x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue, experts: Tensor | None = None
) -> Tensor:
    """`x` is in the order of the codes, and `norm` an RMSNorm. With `experts`, each gives one row of the result."""
    assert isinstance(weight, PackedWeight)
    outputs, inputs = weight.extent[-2:]
    *parts, fmt = operands(weight)
    bias, residual, *activation = epilogue.arguments()
    code = "native" if fmt.quant_type == "e4m3" and gpu_info(x.device).hopper else weight.scheme.quant_type
    fixed = code.startswith("uint") and x.itemsize == 2 and (INTERPRETED or gpu_info(x.device).hopper)
    words = 1 if fmt.group * fmt.bits % 128 and not fmt.interleaved else 4
    pairs = 1 if experts is None else experts.numel()
    tile = choose_tile(outputs, inputs, fmt.bits, fixed, experts is not None)
    norm_weight, eps, offset = fused_norm_args(norm)
    out = x.new_empty(pairs, outputs // (1 + epilogue.gated))
    _quantised_gemv[triton.cdiv(outputs, tile.rows), pairs](
        x.contiguous(), *parts, bias, norm_weight, residual, experts, out, eps,
        outputs, inputs, pairs // len(x), offset, *activation,
        *fmt._replace(quant_type=code), 1.0 if fixed else float_dot_scale(code), fixed,
        tile.rows, 32 * tile.warps, words, num_warps=tile.warps, **pdl(x.device),
    )  # fmt: skip
    return out
