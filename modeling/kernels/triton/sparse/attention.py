"""Attention over a window and selected cache entries, in Triton, for DeepSeek's sparse and compressed layers.

The rows of a tile are the heads of one query, so each vector is loaded once for all.

When there are too few queries to fill the GPU, their vectors are dealt out among splits, which `_join` puts together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.sparse_attention import Entries, Window
from modeling.kernels.triton.launch import LOG2E, gpu_info, pdl, pdl_wait, pow2

MAX_SPLITS = 16


@triton.jit
def _fold(
    acc,
    running_max,
    exp_sum,
    q,
    q_rope,
    vectors,
    slot,
    valid,
    SIZE: tl.constexpr,
    ROPE: tl.constexpr,
    SCALE: tl.constexpr,
):
    """Add the vectors at `slot` to an online softmax in base 2."""
    rows, channel = vectors + slot.to(tl.int64)[:, None] * (SIZE + ROPE), tl.arange(0, q.shape[1])[None, :]
    k = tl.load(rows + channel, valid[:, None] & (channel < SIZE), 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if ROPE > 0:
        rope_channel = tl.arange(0, q_rope.shape[1])[None, :]
        k_rope = tl.load(rows + SIZE + rope_channel, valid[:, None] & (rope_channel < ROPE), 0.0)
        scores = tl.dot(q_rope, tl.trans(k_rope), scores, input_precision="ieee")
    scores = tl.where(valid[None, :], scores * (SCALE * LOG2E), float("-inf"))
    new_max = tl.maximum(running_max, tl.max(scores, 1))
    weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
    acc = tl.dot(weights.to(k.dtype), k, acc * rescale[:, None], input_precision="ieee")
    return acc, new_max, exp_sum * rescale + tl.sum(weights, 1)


@triton.jit
def _attend(
    q, q_rope, sinks, out, lse, positions, window, window_starts, cache, pages, starts, selected,
    q_stride, q_head_stride, rope_stride, rope_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, ROPE: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, split, splits = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head, channel = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    heads, length = head.to(tl.int64)[:, None], tl.load(positions + token) + 1
    in_bounds = (heads < HEADS) & (channel < SIZE)
    pdl_wait(PDL)

    query = tl.load(q + token * q_stride + heads * q_head_stride + channel, in_bounds, 0.0)
    rope_query = query
    if ROPE > 0:
        rope_channel = tl.arange(0, BLOCK_R)[None, :]
        at = q_rope + token * rope_stride + heads * rope_head_stride + rope_channel
        rope_query = tl.load(at, (heads < HEADS) & (rope_channel < ROPE), 0.0)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    running_max, exp_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # The first split starts from the sink, which has weight and no value.
        sink = tl.maximum(tl.load(sinks + head, head < HEADS, 0.0).to(tl.float32) * LOG2E, running_max)
        running_max, exp_sum = tl.where(split == 0, sink, running_max), tl.where(split == 0, 1.0, exp_sum)

    if window is not None:  # Dealt from the last split down, since the entries are dealt from the first one up.
        first, count = tl.load(window_starts + token), tl.minimum(length, WINDOW)
        for start in range((splits - 1 - split) * KEYS, count, splits * KEYS):
            i = start + tl.arange(0, KEYS)
            acc, running_max, exp_sum = _fold(
                acc, running_max, exp_sum, query, rope_query, window, first + i, i < count, SIZE, ROPE, SCALE
            )
    if cache is not None:
        token_pages = pages + tl.load(starts + token)
        seen = length // RATIO if selected is None else tl.minimum(length // RATIO, TOP_K)
        for start in range(split * KEYS, seen, splits * KEYS):
            i = start + tl.arange(0, KEYS)
            if selected is None:
                slot = tl.load(token_pages + i // PAGE, i < seen, 0) * PAGE + i % PAGE
            else:
                slot = tl.load(selected + token * TOP_K + i, i < seen, 0)
            acc, running_max, exp_sum = _fold(
                acc, running_max, exp_sum, query, rope_query, cache, slot, i < seen, SIZE, ROPE, SCALE
            )

    offs, exp_sum = (token * HEADS + head) * splits + split, tl.maximum(exp_sum, 1e-30)
    tl.store(out + offs[:, None] * SIZE + channel, acc * (1 / exp_sum)[:, None], in_bounds)
    if lse is not None:
        tl.store(lse + offs, running_max + tl.log2(exp_sum), head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _join(partials, lse, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    offs, valid = row * splits + split, split < splits
    pdl_wait(PDL)
    split_lse = tl.load(lse + offs, valid, float("-inf"))
    partial = tl.load(partials + offs[:, None] * SIZE + channel, valid[:, None] & (channel < SIZE), 0.0)
    weights = tl.exp2(split_lse - tl.max(split_lse))
    tl.store(out + row * SIZE + channel, tl.sum(partial * weights[:, None], 0) / tl.sum(weights), channel < SIZE)


def _tile(q: Tensor) -> tuple[int, int, int, int]:
    """The heads and vectors of a tile, warps and stages.

    Tiles of 16 heads avoid Hopper's wgmma, which Triton 3.6 can miscompile for narrow operands.
    """
    gpu = gpu_info(q.device)
    if not gpu.hopper or q.dtype.itemsize > 2:
        return 16, 16, 4, 1
    few = q.shape[1] <= 16 or q.shape[2] < 512 or q.shape[0] * q.shape[1] <= 16 * gpu.sms
    if few or gpu.major != 9:  # Blackwell's products would need more shared memory than it has.
        return 16, 32, 4, 3
    return 64, 64, 8, 2


def attend_sparse(
    q: Tensor, q_rope: Tensor | None, window: Window | None, entries: Entries | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """The last axis of `q` and `q_rope` must be contiguous."""
    (tokens, heads, size), rope = q.shape, 0 if q_rope is None else q_rope.shape[2]
    vectors, window_starts, positions, window_size = window or (None, None, None, 0)
    cache, pages, starts, selected, page, ratio, entry_count = None, None, None, None, 1, 1, 0
    if entries:
        cache, (pages, starts, positions, ratio, entry_count), selected = entries
        page, entry_count = cache.shape[1], entry_count if selected is None else selected.shape[1]
    rows, keys, warps, stages = _tile(q)
    programs = tokens * triton.cdiv(heads, rows)
    splits = max(min(gpu_info(q.device).sms // programs, triton.cdiv(window_size + entry_count, keys), MAX_SPLITS), 1)

    out = q.new_empty(q.shape)
    partials, lse = out, None
    if splits > 1:
        partials = q.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        lse = partials.new_empty(tokens, heads, splits)
    _attend[programs, splits](
        q, q_rope, sinks, partials, lse, positions, vectors, window_starts, cache, pages, starts, selected,
        *q.stride()[:2], *(q if q_rope is None else q_rope).stride()[:2], heads, size, rope, scale,
        window_size, page, ratio, 0 if selected is None else entry_count, rows, keys, pow2(size, 16), pow2(rope, 16),
        num_warps=warps, num_stages=stages, **pdl(q.device),
    )  # fmt: skip
    if splits > 1:
        _join[(tokens * heads,)](partials, lse, out, splits, size, MAX_SPLITS, pow2(size), **pdl(q.device))
    return out
