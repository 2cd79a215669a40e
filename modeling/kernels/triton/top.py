"""The places of the highest ranks in a few long rows.

`picking.select` reads its row a dozen times, on one processor. So a sample first gives a floor that a little more than
enough ranks reach, and the whole card gathers those. If too few do, all are gathered: the result is always exact.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import await_inputs, card, chained
from modeling.kernels.triton.picking import LOWEST, select

MAX_PIECES = 32


@triton.jit
def _row(lengths, STRIDE: tl.constexpr, UNITS: tl.constexpr, CHAINED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row // UNITS * STRIDE)
    await_inputs(CHAINED)
    return row, length


@triton.jit
def _piece(length, piece, BLOCK: tl.constexpr):
    size = tl.cdiv(length, tl.num_programs(1) * BLOCK) * BLOCK
    return piece * size, tl.minimum(piece * size + size, length)


@triton.jit
def _estimate_floor(
    ranks, floors, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, PICKS: tl.constexpr, SAMPLE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    floor = tl.full((), LOWEST, tl.int32)
    if length > 2 * PICKS:
        sample = tl.load(ranks + row * width + tl.arange(0, SAMPLE).to(tl.int64) * length // SAMPLE)
        expected = PICKS / length.to(tl.float32) * SAMPLE
        wanted = expected + 4 * tl.sqrt(expected) + 4
        floor = tl.where(tl.sum((sample >= 0).to(tl.int32)) >= wanted, 0, floor)
        for bit in range(30, 7, -1):
            higher = floor + (1 << bit)
            floor = tl.where(tl.sum((sample >= higher).to(tl.int32)) >= wanted, higher, floor)
    tl.store(floors + row, floor)


@triton.jit
def _count_reaching(
    ranks, floors, counts, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    first, end = _piece(length, tl.program_id(1), BLOCK)
    floor, found = tl.load(floors + row), tl.zeros((BLOCK,), tl.int32)
    for start in range(first, end, BLOCK):
        place = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        found += ((tl.load(ranks + row * width + place, place < width) >= floor) & (place < end)).to(tl.int32)
    tl.store(counts + row * tl.num_programs(1) + tl.program_id(1), tl.sum(found))


@triton.jit
def _gather_reaching(
    ranks, floors, counts, kept, places, totals, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, PICKS: tl.constexpr, PIECES: tl.constexpr, BLOCK: tl.constexpr,
    CHAINED: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    first, end = _piece(length, tl.program_id(1), BLOCK)
    piece = tl.arange(0, PIECES)
    found = tl.load(counts + row * tl.num_programs(1) + piece, piece < tl.num_programs(1), 0)
    enough = tl.sum(found) >= PICKS
    floor = tl.where(enough, tl.load(floors + row), tl.full((), LOWEST, tl.int32))
    written = tl.where(enough, tl.sum(tl.where(piece < tl.program_id(1), found, 0)), first)
    tl.store(totals + row, tl.where(enough, tl.sum(found), length), tl.program_id(1) == 0)
    for start in range(first, end, BLOCK):
        place = tl.multiple_of(start, BLOCK) + tl.arange(0, BLOCK)
        rank = tl.load(ranks + row * width + place, place < width)
        reaches = (rank >= floor) & (place < end)
        target = row * width + (written + tl.cumsum(reaches.to(tl.int32), 0) - 1)
        tl.store(kept + target, rank, reaches)
        tl.store(places + target, place, reaches)
        written += tl.sum(reaches.to(tl.int32))


@triton.jit
def _select_gathered(
    kept, places, totals, picks, width, PICKS: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    row = tl.program_id(0).to(tl.int64)
    await_inputs(CHAINED)
    select(kept + row * width, picks + row * PICKS, places + row * width, tl.load(totals + row), width, 1, PICKS, BLOCK)


def top_places(ranks: Tensor, lengths: Tensor, picks: Tensor) -> None:
    """Fill `picks` [requests, units, count] from the first `lengths` [requests] of `ranks` [requests * units, width].

    All are int32. Places rise, and ties go to the earliest. `lengths` must not be written by a kernel of this step.
    """
    (rows, width), (_, units, count), link = ranks.shape, picks.shape, chained(ranks.device)
    processors, hopper = card(ranks.device)[:2]
    pieces, shape = (
        min(triton.cdiv(16 * processors, rows), triton.cdiv(width, 1024), MAX_PIECES),
        (lengths, width, lengths.stride(0), units),
    )
    floors, totals, counts = ranks.new_empty(rows), ranks.new_empty(rows), ranks.new_empty(rows, pieces)
    kept, places = torch.empty_like(ranks), torch.empty_like(ranks)
    _estimate_floor[(rows,)](ranks, floors, *shape, count, 2048, **link)
    _count_reaching[rows, pieces](ranks, floors, counts, *shape, 1024, **link)
    _gather_reaching[rows, pieces](ranks, floors, counts, kept, places, totals, *shape, count, MAX_PIECES, 1024, **link)
    lanes, warps = (4096, 8) if hopper and count > 1024 else (1024, 4)
    _select_gathered[(rows,)](kept, places, totals, picks, width, count, lanes, num_warps=warps, **link)
