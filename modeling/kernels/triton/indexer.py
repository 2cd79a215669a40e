"""The twin of `reference.indexer`.

A program gathers one tile of keys through the page table and keeps it on the chip for a whole run of queries, so a long
prefill reads its pages no more often than it would read a flat copy of them.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.indexer import RUN, Visible
from modeling.kernels.triton.launch import await_inputs, block, card, chained, packed

MAX_SCORES = 1 << 26
"""Queries are taken in slices, so that about this many scores exist at a time."""
LOWEST = tl.constexpr(-(1 << 31))


@triton.jit
def as_rank(score):
    """An int32 in the order of the floats. -0.0 ties with 0.0."""
    bits = score.to(tl.int32, bitcast=True)
    return tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)


@triton.jit(do_not_specialize=["first", "end"])
def _score(
    q, weights, keys, ranks, pages, starts, positions, runs, first, end, q_stride, weight_stride, width,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, KEYS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token, count = tl.load(runs + 2 * tl.program_id(0)), tl.load(runs + 2 * tl.program_id(0) + 1)
    seen = (tl.load(positions + token) + count) // RATIO
    pages += tl.load(starts + token)
    await_inputs(CHAINED)
    if (token < first) | (token >= end) | (seen <= TOP_K):
        return
    head, channel = tl.arange(0, BLOCK_H), tl.arange(0, BLOCK)[None, :]
    is_query = (head < HEADS)[:, None] & (channel < SIZE)
    for start in range(tl.program_id(1) * KEYS, seen, tl.num_programs(1) * KEYS):
        entry = start + tl.arange(0, KEYS)
        slot = tl.load(pages + entry // PAGE, entry < seen, 0).to(tl.int64) * PAGE + entry % PAGE
        k = tl.load(keys + slot[:, None] * SIZE + channel, (entry < seen)[:, None] & (channel < SIZE), 0.0)
        for place in range(count):
            own = token.to(tl.int64) + place
            query = tl.load(q + own * q_stride + head[:, None] * SIZE + channel, is_query, 0.0)
            weight = tl.load(weights + own * weight_stride + head, head < HEADS, 0.0).to(tl.float32)
            score = tl.sum(tl.maximum(tl.dot(k, tl.trans(query), input_precision="ieee"), 0.0) * weight[None, :], 1)
            tl.store(ranks + (own - first) * width + entry, as_rank(score), entry < seen)


@triton.jit
def select(ranks, selected, pages, seen, width, PAGE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr):
    """Write the slots of the best of the first `seen` ranks, earliest first."""
    lane = tl.arange(0, BLOCK)

    # Find the k-th rank, two bits a pass. `reached` entries are at or above `bar`, and `beyond` are above
    # every value that the bar may still take.
    bar, step = tl.full((), LOWEST, tl.int32), tl.full((), 1 << 30, tl.int32)
    reached, beyond = seen, tl.full((), 0, tl.int32)
    while (reached > TOP_K) & (step > 0):
        low, middle, high = bar + step, bar + step + step, bar + step + step + step
        lows, middles, highs = lane * 0, lane * 0, lane * 0
        for start in range(0, seen, BLOCK):
            rank = tl.load(ranks + start + lane, start + lane < width, LOWEST)
            rank = tl.where(start + lane < seen, rank, LOWEST)
            lows += (rank >= low).to(tl.int32)
            middles += (rank >= middle).to(tl.int32)
            highs += (rank >= high).to(tl.int32)
        a, b, c = tl.sum(lows), tl.sum(middles), tl.sum(highs)
        bar = tl.where(c >= TOP_K, high, tl.where(b >= TOP_K, middle, tl.where(a >= TOP_K, low, bar)))
        reached = tl.where(c >= TOP_K, c, tl.where(b >= TOP_K, b, tl.where(a >= TOP_K, a, reached)))
        beyond = tl.where(c >= TOP_K, beyond, tl.where(b >= TOP_K, c, tl.where(a >= TOP_K, b, a)))
        step = step >> 2
    write_selected(ranks, selected, pages, seen, width, bar, reached, beyond, lane, PAGE, TOP_K)


@triton.jit
def write_selected(
    ranks, selected, pages, seen, width, bar, reached, beyond, lane, PAGE: tl.constexpr, TOP_K: tl.constexpr
):
    """Write the slots of the ranks above `bar`, and of the earliest at it. With no more than TOP_K, `bar` is LOWEST."""
    room = tl.where(reached > TOP_K, TOP_K - beyond, TOP_K)  # for those that tie with the bar
    above_so_far, ties_so_far = tl.full((), 0, tl.int32), tl.full((), 0, tl.int32)
    for start in range(0, seen, lane.shape[0]):
        entry = start + lane
        rank = tl.load(ranks + entry, (entry < width) & (seen > TOP_K), LOWEST)
        is_above, is_tie = (entry < seen) & (rank > bar), (entry < seen) & (rank == bar)
        both = is_above.to(tl.int32) + (is_tie.to(tl.int32) << 16)
        running, total = tl.cumsum(both, 0), tl.sum(both)
        above, ties = above_so_far + (running & 0xFFFF), ties_so_far + (running >> 16)
        chosen = is_above | (is_tie & (ties <= room))
        slot = tl.load(pages + entry // PAGE, chosen, 0) * PAGE + entry % PAGE
        tl.store(selected + above + tl.minimum(ties, room) - 1, slot, chosen)
        above_so_far += total & 0xFFFF
        ties_so_far += total >> 16


@triton.jit(do_not_specialize=["first"])
def _select(
    ranks, selected, pages, starts, positions, first, width,
    PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    token = first + tl.program_id(0)
    seen = (tl.load(positions + token) + 1) // RATIO
    pages += tl.load(starts + token)
    ranks += tl.program_id(0).to(tl.int64) * width
    selected += token.to(tl.int64) * TOP_K
    await_inputs(CHAINED)
    select(ranks, selected, pages, seen, width, PAGE, TOP_K, BLOCK)


def select_top_k(q: Tensor, weights: Tensor, keys: Tensor, visible: Visible, runs: Tensor, count: int) -> Tensor:
    q, weights, (tokens, heads, size), page = packed(q), packed(weights), q.shape, keys.shape[1]
    width = triton.cdiv(min(visible.most, len(keys) * page), 16) * 16
    rows = min(max(MAX_SCORES // width // RUN, 1) * RUN, tokens)
    ranks, selected = q.new_empty(rows, width, dtype=torch.int32), q.new_empty(tokens, count, dtype=torch.int32)
    processors, hopper = card(q.device).processors, card(q.device).hopper
    # Tiles of under 64 keys keep off the warpgroup products, which Triton 3.6 can get wrong for narrow operands.
    tile = 128 if hopper and q.dtype.itemsize == 2 and (heads, size) == (64, 128) else 32
    splits = min(triton.cdiv(width, tile), triton.cdiv(8 * processors * tokens, len(runs) * rows))
    lanes, warps = (8192, 16) if hopper and rows <= processors else (1024, 4)
    for first in range(0, tokens, rows):
        end = min(first + rows, tokens)
        _score[len(runs), splits](
            q, weights, keys, ranks, *visible[:3], runs, first, end, q.stride(0), weights.stride(0), width,
            heads, size, page, visible.ratio, count, block(heads, 16), block(size, 16), tile,
            num_stages=2, **chained(q.device),
        )  # fmt: skip
        _select[(end - first,)](
            ranks, selected, *visible[:3], first, width, page, visible.ratio, count, lanes,
            num_warps=warps, **chained(q.device),
        )  # fmt: skip
    return selected
