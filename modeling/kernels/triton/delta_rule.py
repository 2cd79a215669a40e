"""The gated delta rule: one kernel for a single token, and two for the block form.

In the block form `_solve` does, for all blocks at once, whatever does not depend on the memory. `_scan` then walks
each request's blocks in order.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK, L2_NORM_EPS
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.conv import load_item
from modeling.kernels.triton.launch import await_inputs, block, card, chained, packed


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class Gates(NamedTuple):
    """beta = sigmoid(b) and log_decay = -exp(log_rate) * softplus(a + a_bias)."""

    b: Tensor
    a: Tensor
    a_bias: Tensor
    log_rate: Tensor


@triton.jit
def _gates(b, a, a_bias, log_rate, live):
    x = tl.load(a, live, 0.0).to(tl.float32) + tl.load(a_bias).to(tl.float32)
    beta = tl.sigmoid(tl.load(b, live, 0.0).to(tl.float32))
    log_decay = -tl.exp(tl.load(log_rate).to(tl.float32)) * softplus(x)
    return tl.where(live, beta, 0.0), tl.where(live, log_decay, 0.0)


@triton.jit
def _input_at(mixed, history, place, stride, wanted, resumes, CHANNELS: tl.constexpr, CONV_KERNEL: tl.constexpr):
    """The inputs at `place` among the request's new tokens. Negative places lie in its history."""
    old = tl.load(history + (place + CONV_KERNEL - 1) * CHANNELS, wanted & (place < 0) & resumes, 0.0)
    return tl.where(place < 0, old, tl.load(mixed + place.to(tl.int64) * stride, wanted & (place >= 0), 0.0))


@triton.jit
def _causal_conv1d(
    mixed, filters, history, out, items, rows, stride,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CONV_KERNEL: tl.constexpr,
    EPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, KEPT: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    row, token, offset, length, resumes = load_item(items, rows, tl.program_id(0))
    await_inputs(CHAINED)
    if length == 0:
        return
    head, lane = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    is_value = head >= 2 * KEY_HEADS
    channel = tl.minimum(head, 2 * KEY_HEADS) * K + tl.maximum(head - 2 * KEY_HEADS, 0) * V + lane
    inside = lane < (K if K == V else tl.where(is_value, V, K))
    mixed += token * stride + channel
    history += row * ((CONV_KERNEL - 1) * CHANNELS) + channel

    place = offset + tl.arange(0, TOKENS)[:, None]
    live = inside & (place < length)
    y = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(CONV_KERNEL):
        x = _input_at(mixed, history, place + (tap + 1 - CONV_KERNEL), stride, live, resumes, CHANNELS, CONV_KERNEL)
        y += x.to(tl.float32) * tl.load(filters + channel * CONV_KERNEL + tap, inside, 0.0).to(tl.float32)
    y *= tl.sigmoid(y)
    y *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(y * y, 1) + EPS))[:, None]
    tl.store(out + (token + place) * CHANNELS + channel, y, live)

    if offset == 0:  # Only a request's first item reads the history, so only that one may replace it.
        age = tl.arange(0, KEPT)[:, None]
        kept = inside & (age < CONV_KERNEL - 1)
        last = _input_at(mixed, history, length - (CONV_KERNEL - 1) + age, stride, kept, resumes, CHANNELS, CONV_KERNEL)
        tl.debug_barrier()
        tl.store(history + age * CHANNELS, last, kept)


def causal_conv1d(
    mixed: Tensor, filters: Tensor, history: Tensor, out: Tensor, items: Tensor, rows: Tensor, heads: Heads, tokens: int
) -> None:
    """Fill `out` with unit q, unit k and v for items of up to `tokens` tokens, and advance `history`."""
    mixed, conv_kernel = packed(mixed), filters.shape[1]
    _causal_conv1d[len(items), 2 * heads.key_heads + heads.value_heads](
        mixed, filters.contiguous(), history, out, items, rows, mixed.stride(0), *heads, conv_kernel,
        L2_NORM_EPS, tokens, block(max(heads.key_dim, heads.value_dim)), block(conv_kernel - 1),
        num_warps=1 if tokens == 1 else 8, **chained(mixed.device),
    )  # fmt: skip


@triton.jit
def _step(
    qkv, b, a, a_bias, log_rate, memory, out, items, rows, b_stride, a_stride,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, token, _, length, resumes = load_item(items, rows, tl.program_id(0))
    head = tl.program_id(1)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, inside = memory + ((row * VALUE_HEADS + head) * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    await_inputs(CHAINED)

    s = tl.load(cells, inside & resumes, 0.0)
    qkv += token * (2 * KEY_HEADS * K + VALUE_HEADS * V)
    key_channel = head // (VALUE_HEADS // KEY_HEADS) * K + i
    q = tl.load(qkv + key_channel, i < K, 0.0).to(tl.float32)[:, None]
    k = tl.load(qkv + KEY_HEADS * K + key_channel, i < K, 0.0).to(tl.float32)[:, None]
    v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + j, j < V, 0.0).to(tl.float32)
    beta, log_decay = _gates(
        b + token * b_stride + head, a + token * a_stride + head, a_bias + head, log_rate + head, length > 0
    )
    s *= tl.exp(log_decay)
    s += k * (beta * (v - tl.sum(k * s, 0)))[None, :]
    tl.store(cells, s, inside)
    tl.store(out + (token * VALUE_HEADS + head) * V + j, tl.sum(q * s, 0) * K**-0.5, j < V)


def recurrent_step(
    qkv: Tensor, gates: Gates, memory: Tensor, out: Tensor, items: Tensor, rows: Tensor, heads: Heads
) -> None:
    """Advance `memory` [rows, value heads, key size, value size] by one token for each item."""
    b, a, columns = packed(gates.b), packed(gates.a), min(block(heads.value_dim), 32)
    _step[len(items), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, b, a, gates.a_bias, gates.log_rate, memory, out, items, rows, b.stride(0), a.stride(0),
        *heads, block(heads.key_dim), columns, num_warps=4, **chained(qkv.device),
    )  # fmt: skip


@triton.jit
def _solve(
    qkv, b, a, a_bias, log_rate, probes, targets, scores, totals, items, rows, b_stride, a_stride,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TOKENS: tl.constexpr, LEVELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block writes `targets - probes @ memory`, and its queries read those writes with the weights `scores`."""
    _, token, offset, length, _ = load_item(items, rows, tl.program_id(0))
    if length == 0:
        return
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    token, live = token + offset + t, offset + t < length
    i, j = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    is_key, is_value = live[:, None] & (i < K), live[:, None] & (j < V)
    qkv += token[:, None] * (2 * KEY_HEADS * K + VALUE_HEADS * V)
    key_channel, own = head // (VALUE_HEADS // KEY_HEADS) * K + i, token * VALUE_HEADS + head

    beta, log_decay = _gates(
        b + token * b_stride + head, a + token * a_stride + head, a_bias + head, log_rate + head, live
    )
    total, later, earlier = tl.cumsum(log_decay, 0), t[:, None], t[None, :]
    tl.store(totals + own, total, live)
    between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], float("-inf")))
    q, k = tl.load(qkv + key_channel, is_key, 0.0), tl.load(qkv + KEY_HEADS * K + key_channel, is_key, 0.0)
    reads = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
    tl.store(scores + own[:, None] * TOKENS + earlier, reads, live[:, None])
    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta[:, None]

    # Invert I + strictly_lower(overlaps) by doubling the diagonal blocks. The shorter power series would cancel badly.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
    inverse *= beta[None, :]

    v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + j, is_value, 0.0)
    tl.store(targets + own[:, None] * V + j, tl.dot(inverse.to(v.dtype), v, input_precision=PRECISION), is_value)
    inverse *= tl.exp(total)[None, :]
    tl.store(probes + own[:, None] * K + i, tl.dot(inverse.to(k.dtype), k, input_precision=PRECISION), is_key)


@triton.jit
def _scan(
    qkv, probes, targets, scores, totals, memory, out, items, rows,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, first, _, length, resumes = load_item(items, rows, tl.program_id(0))
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, inside = memory + ((row * VALUE_HEADS + head) * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    s = tl.load(cells, inside & resumes, 0.0)
    for offset in range(0, length, TOKENS):
        token, live = (first + offset + t)[:, None], (offset + t < length)[:, None]
        own, is_key, is_value = token * VALUE_HEADS + head, live & (i < K), live & (j < V)
        q_at = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V) + head // (VALUE_HEADS // KEY_HEADS) * K + i
        q, k = tl.load(q_at, is_key, 0.0), tl.load(q_at + KEY_HEADS * K, is_key, 0.0)
        last = tl.load(totals + (first + tl.minimum(offset + TOKENS, length) - 1) * VALUE_HEADS + head)
        total, before = tl.load(totals + own, live, 0.0), s.to(q.dtype)

        predicted = tl.dot(tl.load(probes + own * K + i, is_key, 0.0), before, input_precision=PRECISION)
        writes = tl.load(targets + own * V + j, is_value, 0.0).to(tl.float32) - predicted
        o = tl.dot(q, before, input_precision=PRECISION) * tl.exp(total)
        o = tl.dot(tl.load(scores + own * TOKENS + t, live, 0.0), writes.to(q.dtype), o, input_precision=PRECISION)
        tl.store(out + own * V + j, o * K**-0.5, is_value)
        faded = (writes * tl.exp(last - total)).to(q.dtype)
        s = tl.dot(tl.trans(k), faded, s * tl.exp(last), input_precision=PRECISION)
    tl.store(cells, s, inside)


def _tiling(heads: Heads, qkv: Tensor) -> tuple[int, int, int, int]:
    """The key and value channels of a tile, warps and stages.

    With narrow tiles, Triton 3.6 gets these kernels wrong on Hopper's warpgroup products. Two warps keep off those.
    Heads of 128 are right there with two stages, and wrong with one.
    """
    keys, values = block(heads.key_dim, 16), block(heads.value_dim, 16)
    if qkv.dtype == torch.float32:
        return keys, values, 8, 1
    if heads.key_dim == heads.value_dim == 128:
        return keys, values, 4, 2 if card(qkv.device).ampere else 1
    return keys, values, 2, 1


def chunked_scan(
    qkv: Tensor, gates: Gates, memory: Tensor, out: Tensor, blocks: Tensor, requests: Tensor, rows: Tensor, heads: Heads
) -> None:
    """Advance `memory` through `requests`, which `blocks` lists again in items of BLOCK tokens."""
    b, a, shape = packed(gates.b), packed(gates.a), out.shape[:2]
    solved = (
        *(qkv.new_empty(*shape, size) for size in (heads.key_dim, heads.value_dim, BLOCK)),
        qkv.new_empty(shape, dtype=torch.float32),
    )
    keys, values, warps, stages = _tiling(heads, qkv)
    precision, columns = "ieee" if qkv.dtype == torch.float32 else None, min(values, 32)
    _solve[len(blocks), heads.value_heads](
        qkv, b, a, gates.a_bias, gates.log_rate, *solved, blocks, rows, b.stride(0), a.stride(0),
        *heads, BLOCK, BLOCK.bit_length() - 1, keys, values, precision, num_warps=warps, num_stages=1,
    )  # fmt: skip
    _scan[len(requests), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, *solved, memory, out, requests, rows, *heads, BLOCK, keys, columns, precision,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
