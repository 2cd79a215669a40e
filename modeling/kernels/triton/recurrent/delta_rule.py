"""The gated delta rule in Triton. One kernel goes token by token, and two do chunked prefill.

In chunked prefill `_solve` does, for all blocks at once, whatever does not depend on the recurrent state. `_scan` then
walks each request's blocks in order. The rows of a state may lie any distance apart, as in a host engine's cache.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK, L2_NORM_EPS
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2, row_major
from modeling.kernels.triton.recurrent.conv import Walk, load_item, replace_history

FEW_STEP_TILE, STEP_TILE, CONV_TILE = (1, 4), (8, 4), (16, 4)
"""The heads of a program that convolves one token, and the tokens that any other takes at a time. Then the warps."""
FEW_TILE, MANY_TILE, FEW_REQUESTS = (32, 4), (64, 4), 8
"""The value channels and the warps of a program that scans one token."""
FORGOTTEN = tl.constexpr(-100.0)
"""A log_decay that leaves nothing in float32. Lower ones are raised to it, so that float16 holds them."""


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int


class Gates(NamedTuple):
    """beta and log_decay, as in `GatedDeltaInputs`. For KDA, `a` and `dt_bias` have a value for each key channel."""

    b: Tensor
    a: Tensor
    dt_bias: Tensor
    A_log: Tensor
    max_beta: float = 1.0
    min_log_decay: float | None = None
    kda: bool = False

    def arguments(self) -> tuple[Any, ...]:
        b, a = row_major(self.b), row_major(self.a)
        return b, a, self.dt_bias, self.A_log, b.stride(0), a.stride(0), self.max_beta, self.min_log_decay, self.kda


@triton.jit
def _log_decay(x, rate, MIN_LOG_DECAY: tl.constexpr):
    """Of x = a + dt_bias and rate = exp(A_log)."""
    if MIN_LOG_DECAY is None:
        return -rate * softplus(x)
    else:
        return MIN_LOG_DECAY * tl.sigmoid(rate * x)


@triton.jit
def _head_channels(head, KEY_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, WIDTH: tl.constexpr):
    """For heads of [q k v]: their channels, which of those exist, and whether they are values."""
    lane, is_value = tl.arange(0, WIDTH)[None, :], head >= 2 * KEY_HEADS
    if K == V:
        return head * K + lane, lane < K, is_value
    else:
        first = tl.minimum(head, 2 * KEY_HEADS) * K + tl.maximum(head - 2 * KEY_HEADS, 0) * V
        return first + lane, lane < tl.where(is_value, V, K), is_value


@triton.jit
def _activated(y, is_value, EPS: tl.constexpr):
    """silu of rows that are each a head. Queries and keys get unit length."""
    y *= tl.sigmoid(y)
    return y * tl.where(is_value, 1.0, tl.rsqrt(tl.sum(y * y, 1) + EPS)[:, None])


@triton.jit
def _conv_step(
    conv_input, conv_weight, history, out, items, rows, stride, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CONV_KERNEL: tl.constexpr,
    EPS: tl.constexpr, HEADS: tl.constexpr, WIDTH: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One token, for HEADS heads. The history is an earlier step's, so its part is summed before the wait."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    row, token, _, _, has_initial_state = load_item(items, rows, tl.program_id(0))
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    channel, in_bounds, is_value = _head_channels(head, KEY_HEADS, K, V, WIDTH)
    in_bounds &= head < 2 * KEY_HEADS + VALUE_HEADS
    history, taps = history + row * ROW + channel, conv_weight + channel * CONV_KERNEL
    y, seen = tl.zeros((HEADS, WIDTH), tl.float32), ()
    for tap in tl.static_range(CONV_KERNEL - 1):
        seen += (tl.load(history + tap * CHANNELS, in_bounds & has_initial_state, 0.0),)
        y += seen[tap].to(tl.float32) * tl.load(taps + tap, in_bounds, 0.0).to(tl.float32)
    last_tap = tl.load(taps + (CONV_KERNEL - 1), in_bounds, 0.0).to(tl.float32)
    tl.debug_barrier()
    pdl_wait(PDL, SHORT_KERNEL=True)

    x = tl.load(conv_input + token * stride + channel, in_bounds, 0.0)
    tl.store(out + token * CHANNELS + channel, _activated(y + x.to(tl.float32) * last_tap, is_value, EPS), in_bounds)
    seen += (x,)
    for tap in tl.static_range(CONV_KERNEL - 1):
        tl.store(history + tap * CHANNELS, seen[tap + 1], in_bounds)


@triton.jit
def _causal_conv1d(
    conv_input, conv_weight, history, out, items, rows, stride, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, CONV_KERNEL: tl.constexpr,
    EPS: tl.constexpr, TOKENS: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr, BLOCK_KEPT: tl.constexpr,
    ADVANCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * K + VALUE_HEADS * V
    KEPT: tl.constexpr = CONV_KERNEL - 1
    row, token, offset, length, has_initial_state = load_item(items, rows, tl.program_id(1))
    channel, in_bounds, is_value = _head_channels(tl.program_id(0), KEY_HEADS, K, V, WIDTH)
    taps = ()
    for tap in tl.static_range(CONV_KERNEL):
        taps += (tl.load(conv_weight + channel * CONV_KERNEL + tap, in_bounds, 0.0).to(tl.float32),)
    pdl_wait(PDL)
    if length == 0:
        return
    conv_input += token * stride + channel
    history += row * ROW + channel

    for first in range(offset, tl.minimum(offset + TOKENS, length), PART):
        offs = first + tl.arange(0, PART)[:, None]
        valid = in_bounds & (offs < length)
        y = tl.zeros((PART, WIDTH), tl.float32)
        for tap in tl.static_range(CONV_KERNEL):
            source = offs + (tap - KEPT)
            y += (
                tl.load(conv_input + source.to(tl.int64) * stride, valid & (source >= 0), 0.0).to(tl.float32)
                * taps[tap]
            )
        if (first < KEPT) & has_initial_state:
            for tap in tl.static_range(KEPT):
                y += (
                    tl.load(history + (offs + tap) * CHANNELS, valid & (offs + tap < KEPT), 0.0).to(tl.float32)
                    * taps[tap]
                )
        tl.store(out + (token + offs) * CHANNELS + channel, _activated(y, is_value, EPS), valid)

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
    count, width = 2 * heads.key_heads + heads.value_heads, pow2(max(heads.key_dim, heads.value_dim))
    tensors = conv_input, conv_weight.contiguous(), history, out, items, rows, conv_input.stride(0), history.stride(0)
    sizes, launch = (*heads, conv_kernel, L2_NORM_EPS), pdl(conv_input.device)
    if tokens == 1:
        block, warps = FEW_STEP_TILE if len(items) <= FEW_REQUESTS else STEP_TILE
        _conv_step[len(items), triton.cdiv(count, block)](*tensors, *sizes, block, width, num_warps=warps, **launch)
        return
    part, warps = CONV_TILE
    _causal_conv1d[count, len(items)](
        *tensors, *sizes, tokens, min(tokens, part), width, pow2(conv_kernel - 1), advance, num_warps=warps, **launch
    )


@triton.jit
def _token_scan(
    qkv, b, a, dt_bias, A_log, b_stride, a_stride, MAX_BETA: tl.constexpr, MIN_LOG_DECAY: tl.constexpr,
    KDA: tl.constexpr, state, out, items, rows, accepted, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, ONE_TOKEN: tl.constexpr, ADVANCE: tl.constexpr, PDL: tl.constexpr,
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
    # The state can be read before waiting: only an earlier step has written it.
    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0)
    if accepted is None:
        pdl_wait(PDL, SHORT_KERNEL=ONE_TOKEN)

    for offs in range(1 if ONE_TOKEN else length):
        token = first + offs
        qkv_row = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V)
        q = tl.load(qkv_row + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        k = tl.load(qkv_row + KEY_HEADS * K + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        v = tl.load(qkv_row + 2 * KEY_HEADS * K + head * V + j, j < V, 0.0).to(tl.float32)
        beta = MAX_BETA * tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        s *= tl.exp(
            _log_decay(tl.load(a + token * a_stride + decay_channel).to(tl.float32) + shift, rate, MIN_LOG_DECAY)
        )
        s += k * (beta * (v - tl.sum(k * s, 0)))[None, :]
        if out is not None:
            tl.store(out + (token * VALUE_HEADS + head) * V + j, tl.sum(q * s, 0) * K**-0.5, j < V)
    if ADVANCE:
        tl.store(state_ptrs, s, in_bounds)


def token_scan(qkv: Tensor, gates: Gates, state: Tensor, out: Tensor | None, walk: Walk, heads: Heads) -> None:
    """Go token by token from `state` [rows, value heads, key size, value size]."""
    one_token = FEW_TILE if len(walk.items) <= FEW_REQUESTS else MANY_TILE
    columns, warps = one_token if walk.one_token and not gates.kda else (16, 1)
    columns = min(pow2(heads.value_dim), columns)
    _token_scan[len(walk.items), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, *gates.arguments(), state, out, walk.items, walk.rows, walk.accepted, state.stride(0),
        *heads, pow2(heads.key_dim), columns, walk.one_token, walk.advance, num_warps=warps, **pdl(qkv.device),
    )  # fmt: skip


@triton.jit
def _decay_over(spans, log_decay, PRECISION: tl.constexpr):
    """Row t: each channel's decay over the tokens that `spans[t]` marks. A difference of running sums would cancel."""
    return tl.exp(tl.dot(spans.to(log_decay.dtype), log_decay, input_precision=PRECISION))


@triton.jit
def _channel_pairs(
    q_at, k_at, a, dt_bias, rate, probes, decayed, block_decay, valid, MIN_LOG_DECAY: tl.constexpr, K: tl.constexpr,
    TOKENS: tl.constexpr, LEVELS: tl.constexpr, SLICE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """KDA's q.k and k.k of each token with each earlier one in its block, under the decay between the two.

    That decay differs by channel, so it must go into the factors of a product. Measured from the block's start, one
    factor would overflow. Each pair is therefore split where the smallest aligned span that holds both has its middle:
    both factors are then at most 1, and all spans of one size share a product.

    It also stores k in `probes` and q in `decayed` under the decay since the block's start, then k under the decay
    until its end, and the whole block's decay.
    """
    later, earlier = tl.arange(0, TOKENS)[:, None], tl.arange(0, TOKENS)[None, :]
    reads, overlaps = tl.zeros((TOKENS, TOKENS), tl.float32), tl.zeros((TOKENS, TOKENS), tl.float32)
    for start in range(0, K, SLICE):
        i = start + tl.arange(0, SLICE)[None, :]
        is_key = valid & (i < K)
        x = tl.load(a + i, is_key, 0.0).to(tl.float32) + tl.load(dt_bias + i, i < K, 0.0).to(tl.float32)
        log_decay = tl.where(is_key, tl.maximum(_log_decay(x, rate, MIN_LOG_DECAY), FORGOTTEN), 0.0)
        tl.store(block_decay + i, tl.exp(tl.sum(log_decay, 0))[None, :], i < K)
        q, k = tl.load(q_at + i, is_key, 0.0), tl.load(k_at + i, is_key, 0.0)
        if q.dtype != tl.float32:
            log_decay = log_decay.to(tl.float16)

        since_start = _decay_over(earlier <= later, log_decay, PRECISION)
        tl.store(probes + i, k * since_start, is_key)
        tl.store(decayed + i, q * since_start, is_key)
        tl.store(decayed + K + i, k * _decay_over(earlier > later, log_decay, PRECISION), is_key)
        reads += tl.where(later == earlier, tl.dot(q, tl.trans(k), input_precision=PRECISION), 0.0)
        for level in range(LEVELS):
            apart, in_second_half = (later ^ earlier) >> level, (later >> level) & 1 == 1
            factor = _decay_over((apart == 0) & ((earlier <= later) == in_second_half), log_decay, PRECISION)
            queries, keys, pairs = (q * factor).to(q.dtype), (k * factor).to(k.dtype), (apart == 1) & in_second_half
            reads += tl.where(pairs, tl.dot(queries, tl.trans(keys), input_precision=PRECISION), 0.0)
            overlaps += tl.where(pairs, tl.dot(keys, tl.trans(keys), input_precision=PRECISION), 0.0)
    return reads, overlaps


@triton.jit
def _block_index(items, token, TOKENS: tl.constexpr):
    """A number of its own for the block that starts at `token`, below that of the step's whole blocks and requests."""
    return token // TOKENS + tl.load(items + tl.program_id(0) * 8)


@triton.jit
def _solve(
    qkv, b, a, dt_bias, A_log, b_stride, a_stride, MAX_BETA: tl.constexpr, MIN_LOG_DECAY: tl.constexpr,
    KDA: tl.constexpr, probes, targets, scores, decays, decayed, items, rows,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr, TOKENS: tl.constexpr,
    LEVELS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, SLICE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A block writes `targets - probes @ state`, and its queries read those writes with the weights `scores`.

    `decays` gets the running sum of log_decay in each block, or for KDA each block's decay.
    """
    _, first, offset, length, _ = load_item(items, rows, tl.program_id(0))
    if length == 0:
        return
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    token, valid, later, earlier = first + offset + t, offset + t < length, t[:, None], t[None, :]
    i = tl.arange(0, BLOCK_K)[None, :]
    is_key, out_row = valid[:, None] & (i < K), (token * VALUE_HEADS + head)[:, None]
    qkv += token[:, None] * (2 * KEY_HEADS * K + VALUE_HEADS * V)
    q_at = qkv + head // (VALUE_HEADS // KEY_HEADS) * K
    beta = tl.where(valid, MAX_BETA * tl.sigmoid(tl.load(b + token * b_stride + head, valid, 0.0).to(tl.float32)), 0.0)
    rate = tl.exp(tl.load(A_log + head).to(tl.float32))

    if KDA:
        reads, overlaps = _channel_pairs(
            q_at, q_at + KEY_HEADS * K, a + token[:, None] * a_stride + head * K, dt_bias + head * K, rate,
            probes + out_row * K, decayed + out_row * (2 * K),
            decays + (_block_index(items, first + offset, TOKENS) * VALUE_HEADS + head) * K, valid[:, None],
            MIN_LOG_DECAY, K, TOKENS, LEVELS, SLICE, PRECISION,
        )  # fmt: skip
        tl.store(scores + out_row * TOKENS + earlier, reads, valid[:, None])
    else:
        x = tl.load(a + token * a_stride + head, valid, 0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
        total = tl.cumsum(tl.where(valid, _log_decay(x, rate, MIN_LOG_DECAY), 0.0), 0)
        tl.store(decays + token * VALUE_HEADS + head, total, valid)
        between = tl.exp(tl.where(later >= earlier, total[:, None] - total[None, :], float("-inf")))
        q, k = tl.load(q_at + i, is_key, 0.0), tl.load(q_at + KEY_HEADS * K + i, is_key, 0.0)
        reads = tl.dot(q, tl.trans(k), input_precision=PRECISION) * between
        tl.store(scores + out_row * TOKENS + earlier, reads, valid[:, None])
        overlaps = tl.dot(k, tl.trans(k), input_precision=PRECISION) * between
    overlaps *= beta[:, None]

    # Invert I + strictly_lower(overlaps) by doubling the diagonal blocks. The shorter power series would cancel badly.
    inverse = tl.where(later == earlier, 1.0, tl.where((later ^ earlier) == 1, -overlaps, 0.0))
    for level in range(1, LEVELS):
        corner = tl.where((later ^ earlier) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corner, input_precision=PRECISION), inverse, input_precision=PRECISION)
    inverse *= beta[None, :]

    for start in tl.static_range(0, V, BLOCK_V):
        j = start + tl.arange(0, BLOCK_V)[None, :]
        is_value = valid[:, None] & (j < V)
        v = tl.load(qkv + 2 * KEY_HEADS * K + head * V + j, is_value, 0.0)
        tl.store(targets + out_row * V + j, tl.dot(inverse.to(v.dtype), v, input_precision=PRECISION), is_value)
    if KDA:
        tl.debug_barrier()
        k = tl.load(probes + out_row * K + i, is_key, 0.0)
    else:
        inverse *= tl.exp(total)[None, :]
    tl.store(probes + out_row * K + i, tl.dot(inverse.to(k.dtype), k, input_precision=PRECISION), is_key)


@triton.jit
def _scan(
    qkv, probes, targets, scores, decays, decayed, state, out, items, rows, ROW: tl.constexpr,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """KDA's queries and keys come `decayed`. Gated DeltaNet's decay is one number a token, and is applied here."""
    row, first, _, length, has_initial_state = load_item(items, rows, tl.program_id(0))
    head, t = tl.program_id(1), tl.arange(0, TOKENS)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    state_ptrs, in_bounds = state + row * ROW + (head * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    s = tl.load(state_ptrs, in_bounds & has_initial_state, 0.0)
    first_block = _block_index(items, first, TOKENS)
    for offset in range(0, length, TOKENS):
        token, valid = (first + offset + t)[:, None], (offset + t < length)[:, None]
        out_row = token * VALUE_HEADS + head
        is_key, is_value = valid & (i < K), valid & (j < V)
        if decayed is None:
            q_at = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V) + head // (VALUE_HEADS // KEY_HEADS) * K + i
            q, k = tl.load(q_at, is_key, 0.0), tl.load(q_at + KEY_HEADS * K, is_key, 0.0)
            last = tl.load(decays + (first + tl.minimum(offset + TOKENS, length) - 1) * VALUE_HEADS + head)
            total = tl.load(decays + out_row, valid, 0.0)
            since_start, until_end, block_decay = tl.exp(total), tl.exp(last - total), tl.exp(last)
        else:
            q_at, block = decayed + out_row * (2 * K) + i, first_block + offset // TOKENS
            q, k, since_start, until_end = tl.load(q_at, is_key, 0.0), tl.load(q_at + K, is_key, 0.0), 1.0, 1.0
            block_decay = tl.load(decays + (block * VALUE_HEADS + head) * K + i, i < K, 0.0)[:, None]
        before = s.to(q.dtype)

        predicted = tl.dot(tl.load(probes + out_row * K + i, is_key, 0.0), before, input_precision=PRECISION)
        writes = tl.load(targets + out_row * V + j, is_value, 0.0).to(tl.float32) - predicted
        o = tl.dot(q, before, input_precision=PRECISION) * since_start
        o = tl.dot(tl.load(scores + out_row * TOKENS + t, valid, 0.0), writes.to(q.dtype), o, input_precision=PRECISION)
        tl.store(out + out_row * V + j, o * K**-0.5, is_value)
        s = tl.dot(tl.trans(k), (writes * until_end).to(q.dtype), s * block_decay, input_precision=PRECISION)
    tl.store(state_ptrs, s, in_bounds)


class Tiling(NamedTuple):
    keys: int
    values: int
    pairs: int
    """The key channels that `_channel_pairs` takes at a time."""
    warps: int
    stages: int


def _tiling(heads: Heads, qkv: Tensor) -> Tiling:
    """With narrow tiles, Triton 3.6 miscompiles these kernels for Hopper's wgmma. Two warps avoid that instruction.

    Tiles of 128 are right there with two stages, and wrong with one.
    """
    keys, values = pow2(heads.key_dim, 16), min(pow2(heads.value_dim, 16), 128)
    if qkv.dtype == torch.float32:
        return Tiling(keys, values, min(keys, 32), 8, 1)
    if keys == values == 128:
        return Tiling(keys, values, 64, 4, 2 if gpu_info(qkv.device).ampere else 1)
    return Tiling(keys, values, min(keys, 32), 2, 1)


def chunked_scan(
    qkv: Tensor, gates: Gates, state: Tensor, out: Tensor, blocks: Tensor, requests: Tensor, rows: Tensor, heads: Heads
) -> None:
    """Advance `state` through `requests`, which `blocks` lists again in items of BLOCK tokens."""
    (tokens, count, _), tile = out.shape, _tiling(heads, qkv)
    solved = [qkv.new_empty(tokens, count, size) for size in (heads.key_dim, heads.value_dim, BLOCK)]
    by_block = (tokens // BLOCK + len(rows), count, heads.key_dim)
    decays = qkv.new_empty(by_block if gates.kda else (tokens, count), dtype=torch.float32)
    decayed = qkv.new_empty(tokens, count, 2 * heads.key_dim) if gates.kda else None
    precision, columns = "ieee" if qkv.dtype == torch.float32 else None, min(tile.values, 32)
    _solve[len(blocks), count](
        qkv, *gates.arguments(), *solved, decays, decayed, blocks, rows, *heads, BLOCK, BLOCK.bit_length() - 1,
        tile.keys, tile.values, tile.pairs, precision, num_warps=tile.warps, num_stages=1,
    )  # fmt: skip
    _scan[len(requests), count, triton.cdiv(heads.value_dim, columns)](
        qkv, *solved, decays, decayed, state, out, requests, rows, state.stride(0), *heads, BLOCK, tile.keys, columns,
        precision, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
