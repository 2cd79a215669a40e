"""One token times a plain weight. The weight's bytes set the pace, so norm, activation and residual are fused in."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.triton.activation import apply, apply_gated
from modeling.kernels.triton.launch import INTERPRETED, SMALL_WEIGHT, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear.gemm import Epilogue
from modeling.kernels.triton.norm import fused_norm_args


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tile(outputs: int, inputs: int, gated: bool) -> Tile:
    """From a sweep over the layers of 0.6B, 1B and 8B models on an H200."""
    if INTERPRETED:
        return Tile(128, min(pow2(inputs), 64), 4)
    if outputs * inputs * (1 + gated) < SMALL_WEIGHT and inputs <= 4096:  # Whole rows are loaded before the wait.
        tile = Tile(4, 4096, 8) if inputs > 2048 else Tile(4, 2048, 8) if inputs > 1024 else Tile(2, 1024, 2)
    elif outputs > inputs and inputs % 2048:
        tile = Tile(2, 1024, 2)
    elif gated:
        tile = Tile(2, 2048, 4) if inputs > 2048 else Tile(4, 1024, 4)
    elif inputs == 2048 < outputs <= 16384:
        tile = Tile(4, 1024, 2)
    elif outputs > inputs or (inputs > 8192 and outputs >= 4096):
        tile = Tile(8, 2048, 8)
    elif inputs > 2048:
        tile = Tile(4, 2048, 8) if inputs <= 4096 else Tile(2, 2048, 4)
    else:
        tile = Tile(4, 1024, 4)
    columns = min(pow2(inputs), tile.columns)
    return Tile(min(tile.rows * tile.columns // columns, 32), columns, tile.warps)


@triton.jit
def _load_tile(rows, in_bounds, column, K: tl.constexpr):
    return tl.load(
        rows + column[None, :], in_bounds[:, None] & (column < K)[None, :], 0.0, eviction_policy="evict_first"
    )


@triton.jit
def _gemv(
    x, weight, bias, norm_weight, residual, out, eps,
    N: tl.constexpr, K: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, SHORT_KERNEL: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    in_bounds = (row < N) | (N % ROWS == 0)
    column = tl.arange(0, COLUMNS)
    rows = weight + row.to(tl.int64)[:, None] * K
    up_rows = weight + (row + N).to(tl.int64)[:, None] * K

    # Weights are loaded one step ahead. The first tile is on its way while the previous kernel finishes.
    tile = _load_tile(rows, in_bounds, column, K)
    if GATED:
        up_tile = _load_tile(up_rows, in_bounds, column, K)
    pdl_wait(PDL, SHORT_KERNEL)

    # A thread's eight neighbouring products are summed at once; sums across threads wait until the end.
    acc = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    up_total = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    squares = tl.zeros((1, COLUMNS // 8), tl.float32)
    for start in tl.static_range(0, K, COLUMNS):
        here = (start + column)[None, :]
        values = tl.load(x + here, here < K, 0.0).to(tl.float32)
        if norm_weight is not None:
            squares += tl.sum(tl.reshape(values * values, (1, COLUMNS // 8, 8)), 2)
            values *= tl.load(norm_weight + here, here < K, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
        current = tile
        if start + COLUMNS < K:
            tile = _load_tile(rows, in_bounds, start + COLUMNS + column, K)
        acc += tl.sum(tl.reshape(current.to(tl.float32) * values, (ROWS, COLUMNS // 8, 8)), 2)
        if GATED:
            current = up_tile
            if start + COLUMNS < K:
                up_tile = _load_tile(up_rows, in_bounds, start + COLUMNS + column, K)
            up_total += tl.sum(tl.reshape(current.to(tl.float32) * values, (ROWS, COLUMNS // 8, 8)), 2)

    scale = 1.0
    if norm_weight is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / K + eps)
    y = tl.sum(acc, 1) * scale
    if bias is not None:
        y += tl.load(bias + row, in_bounds).to(tl.float32)
    if GATED:
        up = tl.sum(up_total, 1) * scale
        if bias is not None:
            up += tl.load(bias + N + row, in_bounds).to(tl.float32)
        y = apply_gated(y, up, ACTIVATION, CLAMP, UP_BIAS)
    else:
        y = apply(y, ACTIVATION)
    if residual is not None:
        y += tl.load(residual + row, in_bounds).to(tl.float32)
    tl.store(out + row, y, in_bounds)


def gemv(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue) -> Tensor:
    """`norm` must be an RMSNorm."""
    bias, residual, *activation = epilogue.arguments()
    outputs, inputs = len(weight) // (1 + epilogue.gated), weight.shape[1]
    tile = choose_tile(outputs, inputs, epilogue.gated)
    norm_weight, eps, offset = fused_norm_args(norm)
    out = x.new_empty(1, outputs)
    _gemv[(triton.cdiv(outputs, tile.rows),)](
        x.contiguous(), weight, bias, norm_weight, residual, out, eps, outputs, inputs, offset, *activation,
        tile.rows, max(tile.columns, 8), weight.numel() < SMALL_WEIGHT, num_warps=tile.warps, **pdl(x.device),
    )  # fmt: skip
    return out
