"""The DSA indexer in Triton: it scores each query's entries, and selects the top-k.

A program gathers one tile of keys through the page table and keeps it on the chip for a whole run of queries, so a long
prefill reads its pages no more often than it would read a flat copy of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.indexer import RUN, GroupTable, Visible
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2, row_major

MAX_SCORES = 1 << 26
"""Queries are taken in slices, so that about this many scores exist at a time."""
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def as_rank(score):
    """A float's "rank": an int32 that sorts as the float does. -0.0 ties with 0.0."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["first", "end"])
def _score(
    q, weights, keys, ranks, pages, starts, positions, runs, table_positions, first, end,
    q_stride, weight_stride, width,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, RUN: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, count = tl.load(runs + 2 * tl.program_id(0)), tl.load(runs + 2 * tl.program_id(0) + 1)
    seen = (tl.load(positions + token) + count) // RATIO
    pages += tl.load(starts + token)
    pdl_wait(PDL, SHORT_KERNEL=True)
    if table_positions is not None and tl.program_id(1) == 0:  # Not in `_select`: attention reads them before its wait.
        member = tl.arange(0, RUN)
        length = tl.load(positions + token + member, member < count, 0) + 1
        last = tl.minimum(length // RATIO, TOP_K) * RATIO + length % RATIO - 1
        tl.store(table_positions + token + member, last, member < count)
    if (token < first) | (token >= end) | (seen <= TOP_K):
        return
    head, channel = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK)[None, :]
    is_query = (head < HEADS)[:, None] & (channel < SIZE)
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        entry = start + tl.arange(0, KEYS)
        slot = tl.load(pages + entry // PAGE, entry < seen, 0).to(tl.int64) * PAGE + entry % PAGE
        k = tl.load(keys + slot[:, None] * SIZE + channel, (entry < seen)[:, None] & (channel < SIZE), 0.0)
        for offs in range(count):
            query_row = token.to(tl.int64) + offs
            query = tl.load(q + query_row * q_stride + head[:, None] * SIZE + channel, is_query, 0.0)
            by_head = tl.maximum(tl.dot(k, tl.trans(query), input_precision="ieee"), 0.0)
            if weights is not None:
                by_head *= tl.load(weights + query_row * weight_stride + head, head < HEADS, 0.0).to(tl.float32)[
                    None, :
                ]
            score = tl.sum(by_head, 1)
            tl.store(ranks + (query_row - first) * width + entry, as_rank(score), entry < seen)


@triton.jit
def select(ranks, selected, pages, seen, width, PAGE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Write the slots of the best of the first `seen` ranks, earliest first."""
    lane = tl.arange(0, BLOCK)

    # Find the k-th rank, two bits a pass. `num_at_least` entries are at or above `threshold`, and `num_above` are above
    # every value that it may still take.
    threshold, step = tl.full((), LOWEST, tl.int32), tl.full((), 1 << 30, tl.int32)
    num_at_least, num_above = seen, tl.full((), 0, tl.int32)
    while (num_at_least > TOP_K) & (step > 0):
        low, middle, high = threshold + step, threshold + step + step, threshold + step + step + step
        lows, middles, highs = lane * 0, lane * 0, lane * 0
        for start in range(0, seen, BLOCK):
            rank = tl.load(ranks + start + lane, start + lane < width, LOWEST)
            rank = tl.where(start + lane < seen, rank, LOWEST)
            lows += (rank >= low).to(tl.int32)
            middles += (rank >= middle).to(tl.int32)
            highs += (rank >= high).to(tl.int32)
        a, b, c = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        threshold = tl.where(c >= TOP_K, high, tl.where(b >= TOP_K, middle, tl.where(a >= TOP_K, low, threshold)))
        num_at_least = tl.where(c >= TOP_K, c, tl.where(b >= TOP_K, b, tl.where(a >= TOP_K, a, num_at_least)))
        num_above = tl.where(c >= TOP_K, num_above, tl.where(b >= TOP_K, c, tl.where(a >= TOP_K, b, a)))
        step = step >> 2
    write_selected(ranks, selected, pages, seen, width, threshold, num_at_least, num_above, lane, PAGE, TOP_K)


@triton.jit
def write_selected(
    ranks,
    selected,
    pages,
    seen,
    width,
    threshold,
    num_at_least,
    num_above,
    lane,
    PAGE: tl.constexpr,
    TOP_K: tl.constexpr,
):
    """Write the slots of the ranks above `threshold` and of the earliest at it. It is LOWEST if all are selected."""
    ties_to_take = tl.where(num_at_least > TOP_K, TOP_K - num_above, TOP_K)  # for the ranks that tie with the threshold
    above_so_far, ties_so_far = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, seen, lane.shape[0]):
        entry = start + lane
        rank = tl.load(ranks + entry, (entry < width) & (seen > TOP_K), LOWEST)
        is_above, is_tie = (entry < seen) & (rank > threshold), (entry < seen) & (rank == threshold)
        both = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        running, total = tl.cumsum(both, 0), tl.sum(both)
        above, ties = above_so_far + (running & 0xFFFF), ties_so_far + (running >> 16)
        chosen = is_above | (is_tie & (ties <= ties_to_take))
        slot = tl.load(pages + entry // PAGE, chosen, 0) * PAGE + entry % PAGE
        tl.store(selected + above + tl.minimum(ties, ties_to_take) - 1, slot, chosen)
        above_so_far += total & 0xFFFF
        ties_so_far += total >> 16


@triton.jit(do_not_specialize=["first"])
def _select(
    ranks, selected, pages, starts, positions, first, width,
    PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, OPEN_GROUP: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token = first + tl.program_id(0)
    position = tl.load(positions + token)
    seen = (position + 1) // RATIO
    pages += tl.load(starts + token)
    ranks += tl.program_id(0).to(tl.int64) * width
    selected += token.to(tl.int64) * (TOP_K + OPEN_GROUP)
    pdl_wait(PDL)
    if OPEN_GROUP:
        own = position // RATIO
        tl.store(selected + tl.minimum(seen, TOP_K), tl.load(pages + own // PAGE) * PAGE + own % PAGE)
    if seen > TOP_K:
        select(ranks, selected, pages, seen, width, PAGE, TOP_K, BLOCK)
    else:
        for start in range(0, seen, 1024):
            entry = start + tl.arange(0, 1024)
            tl.store(selected + entry, tl.load(pages + entry // PAGE, entry < seen) * PAGE + entry % PAGE, entry < seen)


def select_top_k(q: Tensor, weights: Tensor | None, keys: Tensor, visible: Visible, runs: Tensor, count: int) -> Tensor:
    selected = q.new_empty(len(q), count, dtype=torch.int32)
    _fill(q, weights, keys, visible, runs, selected, None)
    return selected


def select_groups(
    q: Tensor, weights: Tensor | None, keys: Tensor, visible: Visible, runs: Tensor, out: GroupTable
) -> None:
    _fill(q, weights, keys, visible, runs, *out)


def _fill(
    q: Tensor,
    weights: Tensor | None,
    keys: Tensor,
    visible: Visible,
    runs: Tensor,
    selected: Tensor,
    positions: Tensor | None,
) -> None:
    """With `positions`, they and `selected` are a `GroupTable`."""
    q, weights = row_major(q), None if weights is None else row_major(weights)
    open_group, weight_stride = int(positions is not None), 0 if weights is None else weights.stride(0)
    count = selected.shape[1] - open_group
    (tokens, heads, size), page = q.shape, keys.shape[1]
    width = triton.cdiv(min(visible.max_entries, len(keys) * page), 16) * 16
    rows = min(max(MAX_SCORES // width // RUN, 1) * RUN, tokens)
    ranks = q.new_empty(rows, width, dtype=torch.int32)
    sms, hopper = gpu_info(q.device).sms, gpu_info(q.device).hopper
    # Tiles of under 64 keys avoid wgmma, which Triton 3.6 can miscompile for narrow operands.
    tile = 128 if hopper and q.dtype.itemsize == 2 and (heads, size) == (64, 128) else 32
    splits = min(triton.cdiv(width, tile), triton.cdiv(8 * sms * tokens, len(runs) * rows))
    lanes, warps = (8192, 16) if hopper and rows <= sms else (1024, 4)
    for first in range(0, tokens, rows):
        end = min(first + rows, tokens)
        _score[len(runs), splits](
            q, weights, keys, ranks, *visible[:3], runs, positions, first, end, q.stride(0), weight_stride, width,
            heads, size, page, visible.ratio, count, pow2(heads, 16), pow2(size, 16), tile, RUN,
            num_stages=2, **pdl(q.device),
        )  # fmt: skip
        _select[(end - first,)](
            ranks, selected, *visible[:3], first, width, page, visible.ratio, count, open_group, lanes,
            num_warps=warps, **pdl(q.device),
        )  # fmt: skip
