"""Mamba-2: a kernel for a single token, one for the block form, and the twin of the gate that follows.

H heads of size P, in G groups with a state of size S. A row of `xbc` is [x | B | C], after the convolution.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.conv import load_item
from modeling.kernels.triton.launch import await_inputs, block, card, chained, packed

UPDATE_CELLS = 4096
"""Of the memory, for each program of the one-token kernel."""


class Steps(NamedTuple):
    """The time step is softplus(dt + dt_bias) within `limit`, and log_decay is -exp(log_rate) times that."""

    dt: Tensor
    dt_bias: Tensor
    log_rate: Tensor
    skip: Tensor
    limit: tuple[float, ...]

    def arguments(self) -> tuple[object, ...]:
        dt, (least, most) = packed(self.dt), self.limit
        return dt, self.dt_bias, self.log_rate, self.skip, dt.stride(0), float(least), min(float(most), 1e30)


@triton.jit
def _time_step(dt, dt_bias, live, least, most):
    step = softplus(tl.load(dt, live, 0.0).to(tl.float32) + tl.load(dt_bias).to(tl.float32))
    return tl.where(live, tl.minimum(tl.maximum(step, least), most), 0.0)


@triton.jit
def _state_update(
    xbc, memory, out, items, rows, dt, dt_bias, log_rate, skip, dt_stride, least, most,
    H: tl.constexpr, P: tl.constexpr, S: tl.constexpr, G: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    parts: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    row, token, _, length, resumes = load_item(items, rows, tl.program_id(1))
    head, i, j = (
        tl.program_id(0) // parts,
        tl.program_id(0) % parts * BLOCK_P + tl.arange(0, BLOCK_P),
        tl.arange(0, BLOCK_S),
    )
    cells, inside = memory + ((row * H + head) * P + i[:, None]) * S + j, (i < P)[:, None] & (j < S)
    await_inputs(CHAINED)

    s = tl.load(cells, inside & resumes, 0.0, eviction_policy="evict_first")
    xbc += token * (H * P + 2 * G * S)
    x = tl.load(xbc + head * P + i, i < P, 0.0).to(tl.float32)
    b_at = xbc + H * P + head // (H // G) * S + j
    b, c = tl.load(b_at, j < S, 0.0).to(tl.float32), tl.load(b_at + G * S, j < S, 0.0).to(tl.float32)
    step = _time_step(dt + token * dt_stride + head, dt_bias + head, length > 0, least, most)
    s = s * tl.exp(-tl.exp(tl.load(log_rate + head).to(tl.float32)) * step) + (step * x)[:, None] * b[None, :]
    tl.store(cells, s, inside)
    y = tl.sum(s * c[None, :], 1) + tl.load(skip + head).to(tl.float32) * x
    tl.store(out + (token * H + head) * P + i, y, i < P)


def state_update(
    xbc: Tensor, steps: Steps, memory: Tensor, out: Tensor, items: Tensor, rows: Tensor, groups: int
) -> None:
    """Advance `memory` [rows, H, P, S] by one token for each item."""
    _, heads, size, state = memory.shape
    together = min(block(size), max(UPDATE_CELLS // block(state), 1))
    _state_update[heads * triton.cdiv(size, together), len(items)](
        xbc, memory, out, items, rows, *steps.arguments(), heads, size, state, groups, together, block(state),
        num_warps=4, **chained(xbc.device),
    )  # fmt: skip


@triton.jit
def _chunked_scan(
    xbc, memory, out, items, rows, dt, dt_bias, log_rate, skip, dt_stride, least, most,
    H: tl.constexpr, P: tl.constexpr, S: tl.constexpr, G: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, first, _, length, resumes = load_item(items, rows, tl.program_id(2))
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    i, j = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_S)
    cells, inside = memory + ((row * H + head) * P + i) * S + j[:, None], (j < S)[:, None] & (i < P)
    rate, direct = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(skip + head).to(tl.float32)
    s = tl.load(cells, inside & resumes, 0.0)
    for offset in range(0, length, TOKENS):
        token, live = first + offset + t, offset + t < length
        own, is_x, is_state = (
            xbc + token[:, None] * (H * P + 2 * G * S),
            live[:, None] & (i < P),
            live[:, None] & (j < S),
        )
        b_at = own + H * P + head // (H // G) * S + j
        x, b, c = (
            tl.load(own + head * P + i, is_x, 0.0),
            tl.load(b_at, is_state, 0.0),
            tl.load(b_at + G * S, is_state, 0.0),
        )
        step = _time_step(dt + token * dt_stride + head, dt_bias + head, live, least, most)
        total, last = tl.cumsum(-rate * step, 0), tl.sum(-rate * step, 0)

        between = tl.exp(tl.where(t[:, None] >= t[None, :], total[:, None] - total[None, :], float("-inf")))
        reads = tl.dot(c, tl.trans(b), input_precision=PRECISION) * between * step[None, :]
        y = tl.dot(c, s.to(x.dtype), input_precision=PRECISION) * tl.exp(total)[:, None]
        y = tl.dot(reads.to(x.dtype), x, y, input_precision=PRECISION)
        tl.store(out + (token[:, None] * H + head) * P + i, y + direct * x.to(tl.float32), is_x)
        faded = (x.to(tl.float32) * (step * tl.exp(last - total))[:, None]).to(x.dtype)
        s = tl.dot(tl.trans(b), faded, s * tl.exp(last), input_precision=PRECISION)
    tl.store(cells, s, inside)


def _tiling(size: int, state: int, xbc: Tensor) -> tuple[int, int, int]:
    """The channels of a head in a tile, warps and stages. Two warps keep narrow tiles off warpgroup products."""
    if xbc.dtype == torch.float32:
        return min(block(size, 16), 32), 8, 1
    if size >= 64 and state in (128, 256) and card(xbc.device).hopper:
        return 64, state // 32, 2
    return min(block(size, 16), 32), 2, 1


def chunked_scan(
    xbc: Tensor, steps: Steps, memory: Tensor, out: Tensor, items: Tensor, rows: Tensor, groups: int
) -> None:
    """Advance `memory` through the requests in `items`, BLOCK tokens at a time."""
    _, heads, size, state = memory.shape
    (together, warps, stages), precision = _tiling(size, state, xbc), "ieee" if xbc.dtype == torch.float32 else None
    _chunked_scan[triton.cdiv(size, together), heads, len(items)](
        xbc, memory, out, items, rows, *steps.arguments(), heads, size, state, groups,
        BLOCK, together, block(state, 16), precision, num_warps=warps, num_stages=stages,
    )  # fmt: skip


@triton.jit
def _gate_and_norm(
    x, gate, weight, out, gate_stride, eps,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    channel, inside = tl.program_id(1) * SIZE + lane, lane < SIZE
    if weight is not None:
        gain = tl.load(weight + channel, inside, 0.0).to(tl.float32)
    await_inputs(CHAINED, BRIEF=True)
    y = tl.load(x + token * CHANNELS + channel, inside, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + channel, inside, 0.0).to(tl.float32)
    gated = y * z * tl.sigmoid(z)
    if weight is not None:
        normed = gated if GATE_FIRST else y
        gated *= tl.rsqrt(tl.sum(normed * normed, 0) / SIZE + eps) * gain
    tl.store(out + token * CHANNELS + channel, gated, inside)


def gate_and_norm(x: Tensor, gate: Tensor, weight: Tensor | None, size: int, eps: float, gate_first: bool) -> Tensor:
    (tokens, channels), gate, out = x.shape, packed(gate), x.new_empty(x.shape)
    _gate_and_norm[tokens, channels // size](
        x.contiguous(), gate, weight, out, gate.stride(0), eps, channels, size, gate_first, block(size),
        num_warps=8 if size > 2048 else 4, **chained(x.device),
    )  # fmt: skip
    return out
