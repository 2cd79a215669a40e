"""Experts for a few tokens: two kernels of matrix-vector products, bound by the chosen weights' bytes."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton.activation import apply, apply_gated
from modeling.kernels.triton.launch import INTERPRETED, await_inputs, block, chained


class Tile(NamedTuple):
    outputs: int
    weights: int
    """So many are loaded at a time."""
    warps: int

    def columns(self, inputs: int, rows_per_output: int) -> int:
        return max(min(block(inputs), self.weights // (self.outputs * rows_per_output)), 8)


# From a sweep over the experts of Qwen3-30B-A3B and DeepSeek-V2-Lite on an H200.
GATE_UP = Tile(32, 8192, 4) if INTERPRETED else Tile(1, 4096, 4)
DOWN = Tile(32, 4096, 4) if INTERPRETED else Tile(4, 8192, 8)


@triton.jit
def _row_products(rows, vectors, live, INPUTS: tl.constexpr, COLUMNS: tl.constexpr, AWAIT: tl.constexpr):
    """The dot product of each row with its vector, both given as columns of pointers. Rows are loaded a step ahead."""
    column = tl.arange(0, COLUMNS)[None, :]
    ahead = tl.load(rows + column, live & (column < INPUTS), 0.0, eviction_policy="evict_first")
    await_inputs(AWAIT)
    total = tl.zeros((rows.shape[0], COLUMNS // 8), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        tile, values = ahead, tl.load(vectors + start + column, start + column < INPUTS, 0.0)
        if start + COLUMNS < INPUTS:
            following = start + COLUMNS + column
            ahead = tl.load(rows + following, live & (following < INPUTS), 0.0, eviction_policy="evict_first")
        total += tl.sum(tl.reshape(tile.to(tl.float32) * values.to(tl.float32), (rows.shape[0], COLUMNS // 8, 8)), 2)
    return tl.sum(total, 1)


@triton.jit
def _gate_up(
    x, weight, bias, ids, out, WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    pair, both = tl.program_id(0), tl.arange(0, 2 * ROWS)
    output = tl.program_id(1) * ROWS + both // 2
    await_inputs(CHAINED)
    row = tl.load(ids + pair).to(tl.int64) * (2 * WIDTH) + both % 2 * WIDTH + output
    vector = x + pair // TOP_K * SIZE
    y = _row_products(weight + row[:, None] * SIZE, vector, (output < WIDTH)[:, None], SIZE, COLUMNS, False)
    if bias is not None:
        y += tl.load(bias + row, output < WIDTH).to(tl.float32)
    gate, up = tl.split(tl.reshape(y, (ROWS, 2)))
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    tl.store(out + pair * WIDTH + output, apply_gated(gate, up, FUNCTION, LIMIT, SHIFT), output < WIDTH)


@triton.jit
def _up(
    x, weight, bias, ids, out, WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, FUNCTION: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """In place of `_gate_up`, for experts with no gate."""
    pair, output = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    await_inputs(CHAINED)
    row, vector = tl.load(ids + pair).to(tl.int64) * WIDTH + output, x + pair // TOP_K * SIZE
    y = _row_products(weight + row[:, None] * SIZE, vector, (output < WIDTH)[:, None], SIZE, COLUMNS, False)
    if bias is not None:
        y += tl.load(bias + row, output < WIDTH).to(tl.float32)
    tl.store(out + pair * WIDTH + output, apply(y, FUNCTION), output < WIDTH)


@triton.jit
def _down(
    inner, weight, bias, ids, weights, residual, out, WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, each = tl.program_id(0), tl.arange(0, ROWS * BLOCK_K)
    output, pair = tl.program_id(1) * ROWS + each // BLOCK_K, token * TOP_K + tl.minimum(each % BLOCK_K, TOP_K - 1)
    live = (output < SIZE) & (each % BLOCK_K < TOP_K)
    # The routes can be read before waiting: `_gate_up` let this kernel start only after it had waited for them itself.
    row, share = tl.load(ids + pair).to(tl.int64) * SIZE + output, tl.load(weights + pair, live, 0.0)
    rows, vectors = weight + row[:, None] * WIDTH, inner + pair[:, None] * WIDTH
    y = _row_products(rows, vectors, live[:, None], WIDTH, COLUMNS, CHAINED)
    if bias is not None:
        y += tl.load(bias + row, live, 0.0).to(tl.float32)
    total = tl.sum(tl.reshape(y * share, (ROWS, BLOCK_K)), 1)
    output = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if residual is not None:
        total += tl.load(residual + token * SIZE + output, output < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + output, total, output < SIZE)


def moe_gemv(
    x: Tensor, routes: Routes, gate_up: Stacked, down: Stacked, activation: Activation, residual: Tensor | None
) -> Tensor:
    """`mix_experts` for contiguous tensors. Programs for the same rows run together, and share them in the L2 cache."""
    (tokens, top_k), (_, size, width), launch = routes.ids.shape, down.weight.shape, chained(x.device)
    inner, out = x.new_empty(tokens * top_k, width), torch.empty_like(x)
    if activation.gated:
        first, rows, function = _gate_up, GATE_UP.outputs, (activation.function, activation.limit, activation.shift)
    else:
        first, rows, function = _up, 2 * GATE_UP.outputs, (activation.function,)  # type: ignore[assignment]
    first[tokens * top_k, triton.cdiv(width, rows)](
        x, *gate_up, routes.ids, inner, width, size, top_k, *function,
        rows, GATE_UP.columns(size, 2), num_warps=GATE_UP.warps, **launch,
    )  # fmt: skip
    _down[tokens, triton.cdiv(size, DOWN.outputs)](
        inner, *down, *routes, residual, out, width, size, top_k,
        block(top_k), DOWN.outputs, DOWN.columns(width, block(top_k)), num_warps=DOWN.warps, **launch,
    )  # fmt: skip
    return out
