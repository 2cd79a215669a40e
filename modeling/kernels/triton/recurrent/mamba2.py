"""Mamba-2's SSM in Triton: one kernel that goes token by token, and one for chunked prefill.

H heads of size P, in G groups with a state of size S. A row of `xbc` is [x | B | C], after the convolution.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2, row_major
from modeling.kernels.triton.recurrent.conv import Walk, load_item

UPDATE_ELEMENTS = 4096
"""How many values of the state a program of the decode kernel updates."""


class Steps(NamedTuple):
    """The time step is softplus(dt + dt_bias) within `limit`, and log_decay is -exp(A_log) times that."""

    dt: Tensor
    dt_bias: Tensor
    A_log: Tensor
    skip: Tensor
    limit: tuple[float, ...]

    def arguments(self) -> tuple[object, ...]:
        dt = row_major(self.dt)
        dt_min, dt_max = self.limit
        return dt, self.dt_bias, self.A_log, self.skip, dt.stride(0), float(dt_min), min(float(dt_max), 1e30)


@triton.jit
def _time_step(dt, dt_bias, valid, dt_min, dt_max):
    step = softplus(tl.load(dt, valid, 0.0).to(tl.float32) + tl.load(dt_bias).to(tl.float32))
    return tl.where(valid, tl.minimum(tl.maximum(step, dt_min), dt_max), 0.0)


@triton.jit
def _token_scan(
    xbc, state, out, items, rows, accepted, dt, dt_bias, A_log, skip, dt_stride, dt_min, dt_max,
    H: tl.constexpr, P: tl.constexpr, S: tl.constexpr, G: tl.constexpr,
    BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr, ONE_TOKEN: tl.constexpr, ADVANCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    parts: tl.constexpr = (P + BLOCK_P - 1) // BLOCK_P
    if accepted is not None:
        pdl_wait(PDL, SHORT_KERNEL=True)
    row, first, _, length, has_initial_state = load_item(items, rows, tl.program_id(1), accepted)
    head = tl.program_id(0) // parts
    i, j = tl.program_id(0) % parts * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_S)
    state_ptrs, in_bounds = state + ((row * H + head) * P + i[:, None]) * S + j, (i < P)[:, None] & (j < S)
    if accepted is None:
        pdl_wait(PDL)

    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0, eviction_policy="evict_first")
    for offs in range(1 if ONE_TOKEN else length):
        token = first + offs
        xbc_row = xbc + token * (H * P + 2 * G * S)
        x = tl.load(xbc_row + head * P + i, i < P, 0.0).to(tl.float32)
        b_at = xbc_row + H * P + head // (H // G) * S + j
        b, c = tl.load(b_at, j < S, 0.0).to(tl.float32), tl.load(b_at + G * S, j < S, 0.0).to(tl.float32)
        step = _time_step(dt + token * dt_stride + head, dt_bias + head, length > 0, dt_min, dt_max)
        s = s * tl.exp(-tl.exp(tl.load(A_log + head).to(tl.float32)) * step) + (step * x)[:, None] * b[None, :]
        if out is not None:
            y = tl.sum(s * c[None, :], 1) + tl.load(skip + head).to(tl.float32) * x
            tl.store(out + (token * H + head) * P + i, y, i < P)
    if ADVANCE:
        tl.store(state_ptrs, s, in_bounds)


def token_scan(xbc: Tensor, steps: Steps, state: Tensor, out: Tensor | None, walk: Walk, groups: int) -> None:
    """Go token by token from `state` [rows, H, P, S]."""
    _, heads, size, state_size = state.shape
    block_heads = min(pow2(size), max(UPDATE_ELEMENTS // pow2(state_size), 1))
    _token_scan[heads * triton.cdiv(size, block_heads), len(walk.items)](
        xbc, state, out, walk.items, walk.rows, walk.accepted, *steps.arguments(), heads, size, state_size, groups,
        block_heads, pow2(state_size), walk.one_token, walk.advance, num_warps=4, **pdl(xbc.device),
    )  # fmt: skip


@triton.jit
def _chunked_scan(
    xbc, state, out, items, rows, dt, dt_bias, A_log, skip, dt_stride, dt_min, dt_max,
    H: tl.constexpr, P: tl.constexpr, S: tl.constexpr, G: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_S: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, first, _, length, has_initial_state = load_item(items, rows, tl.program_id(2))
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    i, j = tl.program_id(0) * BLOCK_P + tl.arange(0, BLOCK_P), tl.arange(0, BLOCK_S)
    state_ptrs, in_bounds = state + ((row * H + head) * P + i) * S + j[:, None], (j < S)[:, None] & (i < P)
    rate, direct = tl.exp(tl.load(A_log + head).to(tl.float32)), tl.load(skip + head).to(tl.float32)
    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0)
    for offset in range(0, length, TOKENS):
        token, valid = first + offset + t, offset + t < length
        xbc_row = xbc + token[:, None] * (H * P + 2 * G * S)
        is_x, is_state = valid[:, None] & (i < P), valid[:, None] & (j < S)
        b_at = xbc_row + H * P + head // (H // G) * S + j
        x = tl.load(xbc_row + head * P + i, is_x, 0.0)
        b, c = tl.load(b_at, is_state, 0.0), tl.load(b_at + G * S, is_state, 0.0)
        step = _time_step(dt + token * dt_stride + head, dt_bias + head, valid, dt_min, dt_max)
        total, last = tl.cumsum(-rate * step, 0), tl.sum(-rate * step, 0)

        between = tl.exp(tl.where(t[:, None] >= t[None, :], total[:, None] - total[None, :], float("-inf")))
        reads = tl.dot(c, tl.trans(b), input_precision=PRECISION) * between * step[None, :]
        y = tl.dot(c, s.to(x.dtype), input_precision=PRECISION) * tl.exp(total)[:, None]
        y = tl.dot(reads.to(x.dtype), x, y, input_precision=PRECISION)
        tl.store(out + (token[:, None] * H + head) * P + i, y + direct * x.to(tl.float32), is_x)
        decayed = (x.to(tl.float32) * (step * tl.exp(last - total))[:, None]).to(x.dtype)
        s = tl.dot(tl.trans(b), decayed, s * tl.exp(last), input_precision=PRECISION)
    tl.store(state_ptrs, s, in_bounds)


def _tiling(size: int, state_size: int, xbc: Tensor) -> tuple[int, int, int]:
    """The channels of a head in a tile, warps and stages. Two warps keep narrow tiles off Hopper's wgmma."""
    if xbc.dtype == torch.float32:
        return min(pow2(size, 16), 32), 8, 1
    if size >= 64 and state_size in (128, 256) and gpu_info(xbc.device).hopper:
        return 64, state_size // 32, 2
    return min(pow2(size, 16), 32), 2, 1


def chunked_scan(
    xbc: Tensor, steps: Steps, state: Tensor, out: Tensor, items: Tensor, rows: Tensor, groups: int
) -> None:
    """Advance `state` through the requests in `items`, BLOCK tokens at a time."""
    _, heads, size, state_size = state.shape
    block_heads, warps, stages = _tiling(size, state_size, xbc)
    precision = "ieee" if xbc.dtype == torch.float32 else None
    _chunked_scan[triton.cdiv(size, block_heads), heads, len(items)](
        xbc, state, out, items, rows, *steps.arguments(), heads, size, state_size, groups,
        BLOCK, block_heads, pow2(state_size, 16), precision, num_warps=warps, num_stages=stages,
    )  # fmt: skip
