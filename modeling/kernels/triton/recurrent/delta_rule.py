"""The gated delta rule in Triton. One kernel goes token by token, and two do Gated DeltaNet's chunked prefill.

In chunked prefill `_solve` does, for all blocks at once, whatever does not depend on the recurrent state. `_scan` then
walks each request's blocks in order. The rows of a state may lie any distance apart, as in a host engine's cache.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK, L2_NORM_EPS
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2, row_major
from modeling.kernels.triton.recurrent.conv import Walk, input_at, load_item, replace_history


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class Gates(NamedTuple):
    """beta = sigmoid(b) and log_decay = -exp(A_log) * softplus(a + dt_bias)."""

    b: Tensor
    a: Tensor
    dt_bias: Tensor
    A_log: Tensor


@triton.jit
def _gates(b, a, dt_bias, A_log, valid):
    x = tl.load(a, valid, 0.0).to(tl.float32) + tl.load(dt_bias).to(tl.float32)
    beta = tl.sigmoid(tl.load(b, valid, 0.0).to(tl.float32))
    log_decay = -tl.exp(tl.load(A_log).to(tl.float32)) * softplus(x)
    return tl.where(valid, beta, 0.0), tl.where(valid, log_decay, 0.0)


@triton.jit
def _causal_conv1d(
    conv_input, conv_weight, history, out, items, rows, stride, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CONV_KERNEL: tl.constexpr,
    EPS: tl.constexpr, TOKENS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_KEPT: tl.constexpr, ADVANCE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    KEPT: tl.constexpr = CONV_KERNEL - 1
    row, token, offset, length, has_initial_state = load_item(items, rows, tl.program_id(0))
    pdl_wait(PDL)
    if length == 0:
        return
    head, lane = tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    is_value = head >= 2 * KEY_HEADS
    channel = tl.minimum(head, 2 * KEY_HEADS) * K + tl.maximum(head - 2 * KEY_HEADS, 0) * V + lane
    in_bounds = lane < (K if K == V else tl.where(is_value, V, K))
    conv_input += token * stride + channel
    history += row * ROW + channel

    offs = offset + tl.arange(0, TOKENS)[:, None]
    valid = in_bounds & (offs < length)
    y = tl.zeros((TOKENS, WIDTH), tl.float32)
    for tap in tl.static_range(CONV_KERNEL):
        x = input_at(
            conv_input, None, history, offs + (tap - KEPT), stride, 0, valid, has_initial_state, CHANNELS, KEPT
        )
        y += x.to(tl.float32) * tl.load(conv_weight + channel * CONV_KERNEL + tap, in_bounds, 0.0).to(tl.float32)
    y *= tl.sigmoid(y)
    y *= tl.where(is_value, 1.0, tl.rsqrt(tl.sum(y * y, 1) + EPS))[:, None]
    tl.store(out + (token + offs) * CHANNELS + channel, y, valid)

    if ADVANCE and offset == 0:  # Only a request's first item reads the history, so only that one may replace it.
        replace_history(
            conv_input, None, history, length, stride, 0, in_bounds, has_initial_state, CHANNELS, KEPT, BLOCK_KEPT
        )


def causal_conv1d(
    conv_input: Tensor,
    conv_weight: Tensor,
    history: Tensor,
    out: Tensor,
    items: Tensor,
    rows: Tensor,
    heads: Heads,
    tokens: int,
    advance: bool = True,
) -> None:
    """Fill `out` with unit q, unit k and v for items of up to `tokens` tokens. If `advance`, `history` moves on."""
    conv_input, conv_kernel = row_major(conv_input), conv_weight.shape[1]
    _causal_conv1d[len(items), 2 * heads.key_heads + heads.value_heads](
        conv_input, conv_weight.contiguous(), history, out, items, rows, conv_input.stride(0), history.stride(0),
        *heads, conv_kernel, L2_NORM_EPS, tokens, pow2(max(heads.key_dim, heads.value_dim)), pow2(conv_kernel - 1),
        advance, num_warps=min(max(tokens // 2, 1), 8), **pdl(conv_input.device),
    )  # fmt: skip


@triton.jit
def _token_scan(
    qkv, b, a, dt_bias, A_log, state, out, items, rows, accepted, b_stride, a_stride, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, KDA: tl.constexpr, ONE_TOKEN: tl.constexpr, ADVANCE: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """A program walks a request's tokens, with the state in registers."""
    if accepted is not None:
        pdl_wait(PDL, SHORT_KERNEL=True)
    row, first, _, length, has_initial_state = load_item(items, rows, tl.program_id(0), accepted)
    head = tl.program_id(1)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    state_ptrs, in_bounds = state + row * ROW + (head * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    key_channel = head // (VALUE_HEADS // KEY_HEADS) * K + i
    decay_channel = head * K + tl.minimum(i, K - 1)[:, None] if KDA else head
    rate, shift = tl.exp(tl.load(A_log + head).to(tl.float32)), tl.load(dt_bias + decay_channel).to(tl.float32)
    if accepted is None:
        pdl_wait(PDL)

    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0)
    for offs in range(1 if ONE_TOKEN else length):
        token = first + offs
        qkv_row = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V)
        q = tl.load(qkv_row + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        k = tl.load(qkv_row + KEY_HEADS * K + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        v = tl.load(qkv_row + 2 * KEY_HEADS * K + head * V + j, j < V, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        s *= tl.exp(-rate * softplus(tl.load(a + token * a_stride + decay_channel).to(tl.float32) + shift))
        s += k * (beta * (v - tl.sum(k * s, 0)))[None, :]
        if out is not None:
            tl.store(out + (token * VALUE_HEADS + head) * V + j, tl.sum(q * s, 0) * K**-0.5, j < V)
    if ADVANCE:
        tl.store(state_ptrs, s, in_bounds)


def token_scan(
    qkv: Tensor, gates: Gates, state: Tensor, out: Tensor | None, walk: Walk, heads: Heads, kda: bool
) -> None:
    """Go token by token from `state` [rows, value heads, key size, value size]."""
    columns, warps = (32, 4) if walk.one_token and not kda else (16, 1)
    columns = min(pow2(heads.value_dim), columns)
    b, a = row_major(gates.b), row_major(gates.a)
    _token_scan[len(walk.items), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, b, a, gates.dt_bias, gates.A_log, state, out, walk.items, walk.rows, walk.accepted,
        b.stride(0), a.stride(0), state.stride(0), *heads, pow2(heads.key_dim), columns, kda, walk.one_token,
        walk.advance, num_warps=warps, **pdl(qkv.device),
    )  # fmt: skip


@triton.jit
def _solve(
    qkv, b, a, dt_bias, A_log, probes, targets, scores, totals, items, rows, b_stride, a_stride,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TOKENS: tl.constexpr, LEVELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block writes `targets - probes @ state`, and its queries read those writes with the weights `scores`."""
    _, token, offset, length, _ = load_item(items, rows, tl.program_id(0))
    if length == 0:
        return
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    token, valid = token + offset + t, offset + t < length
    i, j = tl.arange(0, BLOCK_K)[None, :], tl.arange(0, BLOCK_V)[None, :]
    is_key, is_value = valid[:, None] & (i < K), valid[:, None] & (j < V)
    qkv += token[:, None] * (2 * KEY_HEADS * K + VALUE_HEADS * V)
    key_channel = head // (VALUE_HEADS // KEY_HEADS) * K + i
    out_row = token * VALUE_HEADS + head

    beta, log_decay = _gates(
        b + token * b_stride + head, a + token * a_stride + head, dt_bias + head, A_log + head, valid
    )
    total, later, earlier = tl.cumsum(log_decay, 0), t[:, None], t[None, :]
    tl.store(totals + out_row, total, valid)
    between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], float("-inf")))
    q, k = tl.load(qkv + key_channel, is_key, 0.0), tl.load(qkv + KEY_HEADS * K + key_channel, is_key, 0.0)
    reads = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
    tl.store(scores + out_row[:, None] * TOKENS + earlier, reads, valid[:, None])
    overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between * beta[:, None]

    # Invert I + strictly_lower(overlaps) by doubling the diagonal blocks. The shorter power series would cancel badly.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
    inverse *= beta[None, :]

    v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + j, is_value, 0.0)
    tl.store(targets + out_row[:, None] * V + j, tl.dot(inverse.to(v.dtype), v, input_precision=PRECISION), is_value)
    inverse *= tl.exp(total)[None, :]
    tl.store(probes + out_row[:, None] * K + i, tl.dot(inverse.to(k.dtype), k, input_precision=PRECISION), is_key)


@triton.jit
def _scan(
    qkv, probes, targets, scores, totals, state, out, items, rows, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    row, first, _, length, has_initial_state = load_item(items, rows, tl.program_id(0))
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    state_ptrs, in_bounds = state + row * ROW + (head * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0)
    for offset in range(0, length, TOKENS):
        token, valid = (first + offset + t)[:, None], (offset + t < length)[:, None]
        out_row = token * VALUE_HEADS + head
        is_key, is_value = valid & (i < K), valid & (j < V)
        q_at = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V) + head // (VALUE_HEADS // KEY_HEADS) * K + i
        q, k = tl.load(q_at, is_key, 0.0), tl.load(q_at + KEY_HEADS * K, is_key, 0.0)
        last = tl.load(totals + (first + tl.minimum(offset + TOKENS, length) - 1) * VALUE_HEADS + head)
        total, before = tl.load(totals + out_row, valid, 0.0), s.to(q.dtype)

        predicted = tl.dot(tl.load(probes + out_row * K + i, is_key, 0.0), before, input_precision=PRECISION)
        writes = tl.load(targets + out_row * V + j, is_value, 0.0).to(tl.float32) - predicted
        o = tl.dot(q, before, input_precision=PRECISION) * tl.exp(total)
        o = tl.dot(tl.load(scores + out_row * TOKENS + t, valid, 0.0), writes.to(q.dtype), o, input_precision=PRECISION)
        tl.store(out + out_row * V + j, o * K**-0.5, is_value)
        decayed = (writes * tl.exp(last - total)).to(q.dtype)
        s = tl.dot(tl.trans(k), decayed, s * tl.exp(last), input_precision=PRECISION)
    tl.store(state_ptrs, s, in_bounds)


def _tiling(heads: Heads, qkv: Tensor) -> tuple[int, int, int, int]:
    """The key and value channels of a tile, warps and stages.

    With narrow tiles, Triton 3.6 miscompiles these kernels for Hopper's wgmma. Two warps avoid that instruction.
    Heads of 128 are right there with two stages, and wrong with one.
    """
    keys, values = pow2(heads.key_dim, 16), pow2(heads.value_dim, 16)
    if qkv.dtype == torch.float32:
        return keys, values, 8, 1
    if heads.key_dim == heads.value_dim == 128:
        return keys, values, 4, 2 if gpu_info(qkv.device).ampere else 1
    return keys, values, 2, 1


def chunked_scan(
    qkv: Tensor, gates: Gates, state: Tensor, out: Tensor, blocks: Tensor, requests: Tensor, rows: Tensor, heads: Heads
) -> None:
    """Advance `state` through `requests`, which `blocks` lists again in items of BLOCK tokens."""
    b, a = row_major(gates.b), row_major(gates.a)
    solved = [qkv.new_empty(*out.shape[:2], size) for size in (heads.key_dim, heads.value_dim, BLOCK)]
    solved.append(qkv.new_empty(out.shape[:2], dtype=torch.float32))
    keys, values, warps, stages = _tiling(heads, qkv)
    precision = "ieee" if qkv.dtype == torch.float32 else None
    columns = min(values, 32)
    _solve[len(blocks), heads.value_heads](
        qkv, b, a, gates.dt_bias, gates.A_log, *solved, blocks, rows, b.stride(0), a.stride(0),
        *heads, BLOCK, BLOCK.bit_length() - 1, keys, values, precision, num_warps=warps, num_stages=1,
    )  # fmt: skip
    _scan[len(requests), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, *solved, state, out, requests, rows, state.stride(0), *heads, BLOCK, keys, columns, precision,
        num_warps=warps, num_stages=stages,
    )  # fmt: skip
