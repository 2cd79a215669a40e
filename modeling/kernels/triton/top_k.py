"""Top-k selection: the indices of the highest ranks in a few long rows.

`indexer.select` reads its row a dozen times, on one processor. So a sample first gives a floor that a little more than
enough ranks reach, and the whole card marks those, a bit for each. One processor then chooses among the marked. If they
are too few, it chooses among all: the result is always exact.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.indexer import LOWEST, write_selected
from modeling.kernels.triton.launch import await_inputs, card, chained

SAMPLE = 2048
MARKED_WORDS = 128


@triton.jit
def _row(lengths, STRIDE: tl.constexpr, UNITS: tl.constexpr, CHAINED: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row // UNITS * STRIDE)
    await_inputs(CHAINED)
    return row, length


@triton.jit
def _estimate_floor(
    ranks, floors, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, TOP_K: tl.constexpr, SAMPLE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    floor = tl.full((), LOWEST, tl.int32)
    if length > 2 * TOP_K:
        sample = tl.load(ranks + row * width + tl.arange(0, SAMPLE).to(tl.int64) * length // SAMPLE)
        expected = TOP_K / length.to(tl.float32) * SAMPLE
        wanted = expected + 4 * tl.sqrt(expected) + 4
        floor = tl.where(tl.sum((sample >= 0).to(tl.int32)) >= wanted, 0, floor)
        for bit in range(30, 11, -1):
            higher = floor + (1 << bit)
            floor = tl.where(tl.sum((sample >= higher).to(tl.int32)) >= wanted, higher, floor)
    tl.store(floors + row, floor)


@triton.jit
def _mark_reaching(
    ranks, floors, marks, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, WORDS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """Bit b of a row's word w stands for the place 32 w + b."""
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    floor, bit = tl.load(floors + row), tl.arange(0, 32)[None, :]
    for first in range(tl.program_id(1) * WORDS, tl.cdiv(length, 32), tl.num_programs(1) * WORDS):
        word = first + tl.arange(0, WORDS)
        place = word[:, None] * 32 + bit
        reaches = (tl.load(ranks + row * width + place, place < width) >= floor) & (place < length)
        tl.store(marks + row * tl.cdiv(width, 32) + word, tl.sum(tl.where(reaches, 1 << bit, 0), 1), word * 32 < length)


@triton.jit
def _count_bits(words):
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (words + (words >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _list_marked(marks, places, length, lane):
    """Write the marked places in order, and return their count."""
    total = tl.full((), 0, tl.int32)
    for first in range(0, tl.cdiv(length, 32), lane.shape[0]):
        word = first + lane
        bits = tl.load(marks + word, word * 32 < length, 0)
        counts = _count_bits(bits)
        targets = total + tl.cumsum(counts, 0) - counts
        for nth in range(tl.max(counts)):
            lowest = bits & -bits
            exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            tl.store(places + targets + nth, word * 32 + exponent - 127, bits != 0)
            bits ^= lowest
        total += tl.sum(counts)
    return total


@triton.jit
def _select_marked(
    ranks, floors, marks, kept, places, selected, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """The rows of `kept` and `places` are whole blocks."""
    row, length = _row(lengths, STRIDE, UNITS, CHAINED)
    # Wide loads would give every tensor of their shape a layout that each scattered store has to convert.
    lane, wide = tl.max_contiguous(tl.arange(0, BLOCK), 1), tl.arange(0, BLOCK)[None, :]
    room = tl.cdiv(width, BLOCK) * BLOCK
    kept, places, low = kept + row * room, places + row * room, tl.load(floors + row)
    total = _list_marked(marks + row * tl.cdiv(width, 32), places, length, lane)
    tl.debug_barrier()
    if total <= TOP_K:
        total, low = length, tl.full((), LOWEST, tl.int32)
        for start in range(0, length, BLOCK):
            tl.store(places + start + lane, start + lane)
        tl.debug_barrier()

    highest = tl.full((BLOCK,), LOWEST, tl.int32)
    for start in range(0, total, BLOCK):
        rank = tl.load(ranks + row * width + tl.load(places + start + lane), start + lane < total, LOWEST)
        tl.store(kept + start + lane, rank)
        highest = tl.maximum(highest, rank)
    tl.debug_barrier()

    # Bisect for the k-th rank. `reached` entries are at or above `low`, and `beyond` are above `high`.
    high, reached, beyond = tl.max(highest), total, tl.full((), 0, tl.int32)
    while (reached > TOP_K) & (low < high):
        middle, found = (low >> 1) + (high >> 1) + ((low | high) & 1), tl.zeros((1, BLOCK), tl.int32)
        for start in range(0, total, BLOCK):
            found += (tl.load(kept + start + wide) >= middle).to(tl.int32)
        count = tl.sum(found)
        if count >= TOP_K:
            low, reached = middle, count
        else:
            high, beyond = middle - 1, count
    write_selected(kept, selected + row * TOP_K, places, total, room, low, reached, beyond, lane, 1, TOP_K)


def top_k_indices(ranks: Tensor, lengths: Tensor, selected: Tensor) -> None:
    """Fill `selected` [requests, units, k] from the first `lengths` [requests] of `ranks` [requests * units, width].

    All are int32. Places rise, and ties go to the earliest. `lengths` must not be written by a kernel of this step.
    """
    (rows, width), (_, units, count), link = ranks.shape, selected.shape, chained(ranks.device)
    own, words = card(ranks.device), triton.cdiv(width, 32)
    pieces = min(triton.cdiv(16 * own.processors, rows), triton.cdiv(words, MARKED_WORDS))
    lanes, warps = (4096, 16) if own.hopper and count > 1024 else (1024, 4)
    shape = (lengths, width, lengths.stride(0), units)
    floors, marks = ranks.new_empty(rows), ranks.new_empty(rows, words)
    kept, places = ranks.new_empty(2, rows, triton.cdiv(width, lanes) * lanes)
    _estimate_floor[(rows,)](ranks, floors, *shape, count, SAMPLE, **link)
    _mark_reaching[rows, pieces](ranks, floors, marks, *shape, MARKED_WORDS, **link)
    _select_marked[(rows,)](ranks, floors, marks, kept, places, selected, *shape, count, lanes, num_warps=warps, **link)
