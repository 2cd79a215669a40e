"""MoE experts for a few tokens: two GEMV kernels, whose pace is set by the bytes of the chosen weights."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Shared, Stacked
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton.activation import apply, apply_gated
from modeling.kernels.triton.launch import INTERPRETED, pdl, pdl_wait, pow2


class Tile(NamedTuple):
    outputs: int
    weights: int
    """How many weights are loaded at a time."""
    warps: int

    def columns(self, inputs: int, rows_per_output: int) -> int:
        return max(min(pow2(inputs), self.weights // (self.outputs * rows_per_output)), 8)


# From a sweep over the experts of Qwen3-30B-A3B and DeepSeek-V2-Lite on an H200, and of Qwen4 on an H100.
GATE_UP = Tile(32, 8192, 4) if INTERPRETED else Tile(1, 4096, 4)
DOWN = Tile(32, 4096, 4) if INTERPRETED else Tile(4, 8192, 8)
NARROW_DOWN, NARROW_WIDTH = DOWN if INTERPRETED else Tile(2, 4096, 4), 512


@triton.jit
def _row_products(rows, vectors, valid, K: tl.constexpr, COLUMNS: tl.constexpr, PDL_WAIT: tl.constexpr):
    """The dot product of each row with its vector, both given as columns of pointers. Rows are loaded a step ahead."""
    column = tl.arange(0, COLUMNS)[None, :]
    prefetched = tl.load(rows + column, valid & (column < K), 0.0, eviction_policy="evict_first")
    pdl_wait(PDL_WAIT)
    total = tl.zeros((rows.shape[0], COLUMNS // 8), tl.float32)
    for start in tl.static_range(0, K, COLUMNS):
        tile, values = prefetched, tl.load(vectors + start + column, start + column < K, 0.0)
        if start + COLUMNS < K:
            following = start + COLUMNS + column
            prefetched = tl.load(rows + following, valid & (following < K), 0.0, eviction_policy="evict_first")
        total += tl.sum(tl.reshape(tile.to(tl.float32) * values.to(tl.float32), (rows.shape[0], COLUMNS // 8, 8)), 2)
    return tl.sum(total, 1)


@triton.jit
def _gate_up(
    x, weight, bias, shared, shared_gate, ids, out, WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_S: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """ROWS outputs of one pair. With a gate, the rows that are read alternate between gate and up.

    A lone token's `shared` expert is one more pair. Its programs come first, and load while the router still runs.
    They also apply its gate.
    """
    HALVES: tl.constexpr = 2 if GATED else 1
    pair, block, lane = tl.program_id(0), tl.program_id(1), tl.arange(0, HALVES * ROWS)
    if shared is not None:
        routed = block * (TOP_K + 1) + pair - tl.num_programs(1)
        pair, block = (
            tl.where(routed < 0, TOP_K, routed % TOP_K),
            tl.where(routed < 0, routed + tl.num_programs(1), routed // TOP_K),
        )
    output = block * ROWS + lane // HALVES
    row, valid = lane % HALVES * WIDTH + output, output < WIDTH
    share = 1.0
    if shared is not None and pair == TOP_K:
        channel = tl.arange(0, BLOCK_S)
        if shared_gate is not None:
            gate_row = tl.load(shared_gate + channel, channel < SIZE, 0.0)
        y = _row_products(shared + row[:, None] * SIZE, x, valid[:, None], SIZE, COLUMNS, PDL)
        if shared_gate is not None:
            share = tl.sigmoid(tl.sum(gate_row * tl.load(x + channel, channel < SIZE, 0.0).to(tl.float32)))
    else:
        pdl_wait(PDL)
        stacked = tl.load(ids + pair).to(tl.int64) * (HALVES * WIDTH) + row
        y = _row_products(
            weight + stacked[:, None] * SIZE, x + pair // TOP_K * SIZE, valid[:, None], SIZE, COLUMNS, False
        )
        if bias is not None:
            y += tl.load(bias + stacked, valid).to(tl.float32)
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, 2)))
        y = apply_gated(gate, up, ACTIVATION, CLAMP, UP_BIAS)
    else:
        y = apply(y, ACTIVATION)
    output = block * ROWS + tl.arange(0, ROWS)
    tl.store(out + pair * WIDTH + output, y * share, output < WIDTH)


@triton.jit
def _down(
    inner, weight, bias, ids, weights, shared, residual, out,
    WIDTH: tl.constexpr, SIZE: tl.constexpr, TOP_K: tl.constexpr, BLOCK_W: tl.constexpr,
    BLOCK_K: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0), tl.arange(0, ROWS * BLOCK_K)
    output, pair = tl.program_id(1) * ROWS + lane // BLOCK_K, token * TOP_K + tl.minimum(lane % BLOCK_K, TOP_K - 1)
    valid = (output < SIZE) & (lane % BLOCK_K < TOP_K)
    # The routes can be read before waiting: `_gate_up` let this kernel start only after it had waited itself.
    row, route_weight = tl.load(ids + pair).to(tl.int64) * SIZE + output, tl.load(weights + pair, valid, 0.0)
    rows, vectors = weight + row[:, None] * WIDTH, inner + pair[:, None] * WIDTH
    own = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if shared is not None:
        column = tl.arange(0, BLOCK_W)[None, :]
        tile = tl.load(shared + own[:, None] * WIDTH + column, (own < SIZE)[:, None] & (column < WIDTH), 0.0)
    y = _row_products(rows, vectors, valid[:, None], WIDTH, COLUMNS, PDL)
    if bias is not None:
        y += tl.load(bias + row, valid, 0.0).to(tl.float32)
    total = tl.sum(tl.reshape(y * route_weight, (ROWS, BLOCK_K)), 1)
    if shared is not None:
        total += tl.sum(tile * tl.load(inner + TOP_K * WIDTH + column, column < WIDTH, 0.0).to(tl.float32), 1)
    if residual is not None:
        total += tl.load(residual + token * SIZE + own, own < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + own, total, own < SIZE)


def moe_gemv(
    x: Tensor,
    routes: Routes,
    gate_up: Stacked,
    down: Stacked,
    activation: Activation,
    residual: Tensor | None,
    shared: Shared | None = None,
) -> Tensor:
    """`mix_experts` for contiguous tensors. Programs for the same rows run together, and share them in the L2 cache."""
    (tokens, top_k), (_, size, width) = routes.ids.shape, down.weight.shape
    launch = pdl(x.device)
    shared_gate_up, shared_down, shared_gate = shared or (None, None, None)
    inner, out = x.new_empty(tokens * top_k + bool(shared), width), torch.empty_like(x)
    rows = GATE_UP.outputs * (1 if activation.gated else 2)
    _gate_up[len(inner), triton.cdiv(width, rows)](
        x, *gate_up[:2], shared_gate_up, shared_gate, routes.ids, inner, width, size, top_k, *activation,
        rows, GATE_UP.columns(size, 2), pow2(size), num_warps=GATE_UP.warps, **launch,
    )  # fmt: skip
    tile = NARROW_DOWN if width <= NARROW_WIDTH else DOWN
    _down[tokens, triton.cdiv(size, tile.outputs)](
        inner, *down[:2], *routes, shared_down, residual, out, width, size, top_k, pow2(width),
        pow2(top_k), tile.outputs, tile.columns(width, pow2(top_k)), num_warps=tile.warps, **launch,
    )  # fmt: skip
    return out
