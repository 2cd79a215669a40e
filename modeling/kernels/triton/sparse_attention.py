"""The twin of `reference.sparse_attention`.

The rows of a tile are the heads of one query, so each vector is loaded once for all.

When there are too few queries to fill the card, their vectors are dealt out among splits, which `_join` puts together.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.sparse_attention import Entries, Window
from modeling.kernels.triton.launch import LOG2E, await_inputs, block, card, chained

MAX_SPLITS = 16


@triton.jit
def _fold(acc, peak, mass, q, q_rest, vectors, slot, live, SIZE: tl.constexpr, REST: tl.constexpr, SCALE: tl.constexpr):
    """Add the vectors at `slot` to a running softmax in base 2."""
    rows, channel = vectors + slot.to(tl.int64)[:, None] * (SIZE + REST), tl.arange(0, q.shape[1])[None, :]
    k = tl.load(rows + channel, live[:, None] & (channel < SIZE), 0.0)
    scores = tl.dot(q, tl.trans(k), input_precision="ieee")
    if REST > 0:
        further = tl.arange(0, q_rest.shape[1])[None, :]
        k_rest = tl.load(rows + SIZE + further, live[:, None] & (further < REST), 0.0)
        scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision="ieee")
    scores = tl.where(live[None, :], scores * (SCALE * LOG2E), float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, shrink = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    acc = tl.dot(weights.to(k.dtype), k, acc * shrink[:, None], input_precision="ieee")
    return acc, new_peak, mass * shrink + tl.sum(weights, 1)


@triton.jit
def _attend(
    q, q_rest, sinks, out, totals, positions, window, window_starts, part, pages, starts, selected,
    q_stride, q_head_stride, rest_stride, rest_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, REST: tl.constexpr, SCALE: tl.constexpr,
    WINDOW: tl.constexpr, PAGE: tl.constexpr, RATIO: tl.constexpr, TOP_K: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_R: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    GROUPS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, split, splits = (tl.program_id(0) // GROUPS).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    head, channel = tl.program_id(0) % GROUPS * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    heads, length = head.to(tl.int64)[:, None], tl.load(positions + token) + 1
    inside = (heads < HEADS) & (channel < SIZE)
    await_inputs(CHAINED)

    query = tl.load(q + token * q_stride + heads * q_head_stride + channel, inside, 0.0)
    rest = query
    if REST > 0:
        further = tl.arange(0, BLOCK_R)[None, :]
        at = q_rest + token * rest_stride + heads * rest_head_stride + further
        rest = tl.load(at, (heads < HEADS) & (further < REST), 0.0)
    acc = tl.zeros((ROWS, BLOCK), tl.float32)
    peak, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:  # The first split starts from the sink, which has weight and no value.
        sink = tl.maximum(tl.load(sinks + head, head < HEADS, 0.0).to(tl.float32) * LOG2E, peak)
        peak, mass = tl.where(split == 0, sink, peak), tl.where(split == 0, 1.0, mass)

    if window is not None:  # Dealt from the last split down, since the entries are dealt from the first one up.
        first, count = tl.load(window_starts + token), tl.minimum(length, WINDOW)
        for start in range((splits - 1 - split) * KEYS, count, splits * KEYS):
            i = start + tl.arange(0, KEYS)
            acc, peak, mass = _fold(acc, peak, mass, query, rest, window, first + i, i < count, SIZE, REST, SCALE)
    if part is not None:
        own_pages = pages + tl.load(starts + token)
        seen = length // RATIO if selected is None else tl.minimum(length // RATIO, TOP_K)
        for start in range(split * KEYS, seen, splits * KEYS):
            i = start + tl.arange(0, KEYS)
            if selected is None:
                slot = tl.load(own_pages + i // PAGE, i < seen, 0) * PAGE + i % PAGE
            else:
                slot = tl.load(selected + token * TOP_K + i, i < seen, 0)
            acc, peak, mass = _fold(acc, peak, mass, query, rest, part, slot, i < seen, SIZE, REST, SCALE)

    place, mass = (token * HEADS + head) * splits + split, tl.maximum(mass, 1e-30)
    tl.store(out + place[:, None] * SIZE + channel, acc * (1 / mass)[:, None], inside)
    if totals is not None:
        tl.store(totals + place, peak + tl.log2(mass), head < HEADS)


@triton.jit(do_not_specialize=["splits"])
def _join(
    partials, totals, out, splits, SIZE: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    row, split, channel = tl.program_id(0).to(tl.int64), tl.arange(0, SPLITS), tl.arange(0, BLOCK)
    place, live = row * splits + split, split < splits
    await_inputs(CHAINED)
    total = tl.load(totals + place, live, float("-inf"))
    partial = tl.load(partials + place[:, None] * SIZE + channel, live[:, None] & (channel < SIZE), 0.0)
    weights = tl.exp2(total - tl.max(total))
    tl.store(out + row * SIZE + channel, tl.sum(partial * weights[:, None], 0) / tl.sum(weights), channel < SIZE)


def _tile(q: Tensor) -> tuple[int, int, int, int]:
    """The heads and vectors of a tile, warps and stages.

    Tiles of 16 heads keep off Hopper's warpgroup products, which Triton 3.6 can get wrong for narrow operands.
    """
    own = card(q.device)
    if not own.hopper or q.dtype.itemsize > 2:
        return 16, 16, 4, 1
    few = q.shape[1] <= 16 or q.shape[2] < 512 or q.shape[0] * q.shape[1] <= 16 * own.processors
    if few or own.major != 9:  # Blackwell's products would need more shared memory than it has.
        return 16, 32, 4, 3
    return 64, 64, 8, 2


def attend_sparse(
    q: Tensor, q_rest: Tensor | None, window: Window | None, entries: Entries | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """The last axis of `q` and `q_rest` must be contiguous."""
    (tokens, heads, size), rest = q.shape, 0 if q_rest is None else q_rest.shape[2]
    vectors, window_starts, positions, window_size = window or (None, None, None, 0)
    part, pages, starts, selected, page, ratio, most = None, None, None, None, 1, 1, 0
    if entries:
        part, (pages, starts, positions, ratio, most), selected = entries
        page, most = part.shape[1], most if selected is None else selected.shape[1]
    rows, keys, warps, stages = _tile(q)
    programs = tokens * triton.cdiv(heads, rows)
    splits = max(min(card(q.device).processors // programs, triton.cdiv(window_size + most, keys), MAX_SPLITS), 1)

    out = q.new_empty(q.shape)
    partials, totals = out, None
    if splits > 1:
        partials = q.new_empty(tokens, heads, splits, size, dtype=torch.float32)
        totals = partials.new_empty(tokens, heads, splits)
    _attend[programs, splits](
        q, q_rest, sinks, partials, totals, positions, vectors, window_starts, part, pages, starts, selected,
        *q.stride()[:2], *(q if q_rest is None else q_rest).stride()[:2], heads, size, rest, scale,
        window_size, page, ratio, 0 if selected is None else most, rows, keys, block(size, 16), block(rest, 16),
        num_warps=warps, num_stages=stages, **chained(q.device),
    )  # fmt: skip
    if splits > 1:
        _join[(tokens * heads,)](partials, totals, out, splits, size, MAX_SPLITS, block(size), **chained(q.device))
    return out
