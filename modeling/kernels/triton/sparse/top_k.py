"""Top-k selection: the indices of the highest ranks in a few long rows.

`indexer.select` reads its row a dozen times, on one SM. Here a sample first gives a floor that a little more than
enough ranks reach. The whole GPU marks those, a bit for each, and then lists them. One SM chooses among the
listed. If the marked are too few, all are listed: the result is always exact.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import await_inputs, gpu_info, pdl
from modeling.kernels.triton.sparse.indexer import LOWEST, write_selected

SAMPLE = 2048
MARKED_WORDS = 128
MAX_PIECES = tl.constexpr(256)
"""The most pieces that a row is cut into. Each is a run of words, for one program."""


@triton.jit
def _row(lengths, STRIDE: tl.constexpr, UNITS: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row // UNITS * STRIDE)
    await_inputs(PDL)
    return row, length


@triton.jit
def _estimate_floor(
    ranks, floors, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, TOP_K: tl.constexpr, SAMPLE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, UNITS, PDL)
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
def _count_bits(words):
    words -= words >> 1 & 0x55555555
    words = (words & 0x33333333) + (words >> 2 & 0x33333333)
    return (words + (words >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24


@triton.jit
def _piece(length, WORDS: tl.constexpr):
    """The first and the end of this program's words."""
    words = tl.cdiv(length, 32)
    span = tl.cdiv(words, tl.num_programs(1) * WORDS) * WORDS
    return tl.program_id(1) * span, tl.minimum((tl.program_id(1) + 1) * span, words)


@triton.jit
def _mark_reaching(
    ranks, floors, marks, counts, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Bit b of a row's word w stands for the place 32 w + b."""
    row, length = _row(lengths, STRIDE, UNITS, PDL)
    floor, bit, marked = tl.load(floors + row), tl.arange(0, 32)[None, :], 0
    start, end = _piece(length, WORDS)
    for first in range(start, end, WORDS):
        word = first + tl.arange(0, WORDS)
        place = word[:, None] * 32 + bit
        reaches = (tl.load(ranks + row * width + place, place < width) >= floor) & (place < length)
        bits = tl.sum(tl.where(reaches, 1 << bit, 0), 1)
        tl.store(marks + row * tl.cdiv(width, 32) + word, bits, word < end)
        marked += tl.sum(reaches.to(tl.int32))
    tl.store(counts + row * tl.num_programs(1) + tl.program_id(1), marked)


@triton.jit
def _counts(counts, row, pieces):
    piece = tl.arange(0, MAX_PIECES)
    return tl.load(counts + row * pieces + piece, piece < pieces, 0), piece


@triton.jit
def _list_marked(
    ranks, marks, counts, kept, places, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, TOP_K: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write the marked places in order, and their ranks to `kept`."""
    row, length = _row(lengths, STRIDE, UNITS, PDL)
    ranks, kept, places = ranks + row * width, kept + row * width, places + row * width
    start, end = _piece(length, WORDS)
    marked, piece = _counts(counts, row, tl.num_programs(1))
    lane = tl.max_contiguous(tl.arange(0, 4 * WORDS), 1)
    if tl.sum(marked) <= TOP_K:
        for first in range(start * 32, end * 32, 4 * WORDS):
            inside = first + lane < length
            tl.store(places + first + lane, first + lane, inside)
            tl.store(kept + first + lane, tl.load(ranks + first + lane, inside), inside)
        return

    before = tl.sum(tl.where(piece < tl.program_id(1), marked, 0))
    total = before
    for first in range(start, end, WORDS):
        word = first + tl.arange(0, WORDS)
        bits = tl.load(marks + row * tl.cdiv(width, 32) + word, word < end, 0)
        set_bits = _count_bits(bits)
        targets = total + tl.cumsum(set_bits, 0) - set_bits
        for nth in range(tl.max(set_bits)):
            lowest = bits & -bits
            exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            tl.store(places + targets + nth, word * 32 + exponent - 127, bits != 0)
            bits ^= lowest
        total += tl.sum(set_bits)
    tl.debug_barrier()
    for first in range(before, total, 4 * WORDS):
        inside = first + lane < total
        tl.store(kept + first + lane, tl.load(ranks + tl.load(places + first + lane, inside, 0), inside), inside)


@triton.jit
def _load_kept(kept, start, total, width, SIZE: tl.constexpr):
    place = start + tl.arange(0, SIZE)[None, :]
    return tl.where(place < total, tl.load(kept + place, place < width), LOWEST)


@triton.jit(do_not_specialize=["pieces"])
def _select_listed(
    kept, places, floors, counts, selected, pieces, lengths, width,
    STRIDE: tl.constexpr, UNITS: tl.constexpr, TOP_K: tl.constexpr, HELD: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """The first HELD ranks stay in registers. As a rule there are no others."""
    row, length = _row(lengths, STRIDE, UNITS, PDL)
    kept, places, low = kept + row * width, places + row * width, tl.load(floors + row)
    total = tl.sum(_counts(counts, row, pieces)[0])
    low, total = tl.where(total <= TOP_K, LOWEST, low), tl.where(total <= TOP_K, length, total)
    held = _load_kept(kept, 0, total, width, HELD)
    high = tl.max(held)
    for start in range(HELD, total, HELD):
        high = tl.maximum(high, tl.max(_load_kept(kept, start, total, width, HELD)))

    # Bisect for the k-th rank. `reached` entries are at or above `low`, and `beyond` are above `high`.
    reached, beyond = total, tl.full((), 0, tl.int32)
    while (reached > TOP_K) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        count = tl.sum((held >= middle).to(tl.int32))
        for start in range(HELD, total, HELD):
            count += tl.sum((_load_kept(kept, start, total, width, HELD) >= middle).to(tl.int32))
        if count >= TOP_K:
            low, reached = middle, count
        else:
            high, beyond = middle - 1, count
    # Wide loads would give every tensor of their shape a layout that each scattered store has to convert.
    lane = tl.max_contiguous(tl.arange(0, BLOCK), 1)
    write_selected(kept, selected + row * TOP_K, places, total, width, low, reached, beyond, lane, 1, TOP_K)


def top_k_indices(ranks: Tensor, lengths: Tensor, selected: Tensor) -> None:
    """Fill `selected` [requests, units, k] from the first `lengths` [requests] of `ranks` [requests * units, width].

    All are int32. Places rise, and ties go to the earliest. `lengths` must not be written by a kernel of this step.
    """
    (rows, width), (_, units, count) = ranks.shape, selected.shape
    gpu, launch = gpu_info(ranks.device), pdl(ranks.device)
    words = triton.cdiv(width, 32)
    pieces = min(triton.cdiv(16 * gpu.sms, rows), triton.cdiv(words, MARKED_WORDS), MAX_PIECES.value)
    held, lanes, warps = (16384, 2048, 8) if gpu.hopper and count > 1024 else (2048, 1024, 4)
    shape = (lengths, width, lengths.stride(0), units)
    floors, marks, counts = ranks.new_empty(rows), ranks.new_empty(rows, words), ranks.new_empty(rows, pieces)
    kept, places = ranks.new_empty(2, rows, width)
    _estimate_floor[(rows,)](ranks, floors, *shape, count, SAMPLE, num_warps=16 if gpu.hopper else 4, **launch)
    _mark_reaching[rows, pieces](ranks, floors, marks, counts, *shape, MARKED_WORDS, **launch)
    _list_marked[rows, pieces](ranks, marks, counts, kept, places, *shape, count, MARKED_WORDS, **launch)
    _select_listed[(rows,)](
        kept, places, floors, counts, selected, pieces, *shape, count, held, lanes, num_warps=warps, **launch
    )
