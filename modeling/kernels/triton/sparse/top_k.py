"""Top-k selection: the indices of the highest ranks (scores as ordered int32) in a few long rows.

`indexer.select` reads its row a dozen times, on one SM. Here a sample first gives a threshold that a little more than
enough ranks reach. The whole GPU marks those, a bit for each, and then lists them. One SM chooses among the
listed. If the marked are too few, all are listed: the result is always exact.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait
from modeling.kernels.triton.sparse.indexer import LOWEST, write_selected

SAMPLE = 2048
MARKED_WORDS = 128
MAX_PIECES = tl.constexpr(256)
"""The most pieces that a row is cut into. Each is a run of words, for one program."""


@triton.jit
def _row(lengths, STRIDE: tl.constexpr, ROWS_PER_REQUEST: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    length = tl.load(lengths + row // ROWS_PER_REQUEST * STRIDE)
    pdl_wait(PDL)
    return row, length


@triton.jit
def _estimate_threshold(
    ranks, thresholds, lengths, width,
    STRIDE: tl.constexpr, ROWS_PER_REQUEST: tl.constexpr, TOP_K: tl.constexpr, SAMPLE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, length = _row(lengths, STRIDE, ROWS_PER_REQUEST, PDL)
    threshold = tl.full((), LOWEST, tl.int32)
    if length > 2 * TOP_K:
        sample = tl.load(ranks + row * width + tl.arange(0, SAMPLE).to(tl.int64) * length // SAMPLE)
        expected = TOP_K / length.to(tl.float32) * SAMPLE
        min_count = expected + 4 * tl.sqrt(expected) + 4
        threshold = tl.where(tl.sum((sample >= 0).to(tl.int32)) >= min_count, 0, threshold)
        for bit in range(30, 11, -1):
            higher = threshold + (1 << bit)
            threshold = tl.where(tl.sum((sample >= higher).to(tl.int32)) >= min_count, higher, threshold)
    tl.store(thresholds + row, threshold)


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
def _mark_above_threshold(
    ranks, thresholds, bitmap, counts, lengths, width,
    STRIDE: tl.constexpr, ROWS_PER_REQUEST: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Bit b of a row's word w stands for the index 32 w + b."""
    row, length = _row(lengths, STRIDE, ROWS_PER_REQUEST, PDL)
    threshold, bit, marked = tl.load(thresholds + row), tl.arange(0, 32)[None, :], 0
    start, end = _piece(length, WORDS)
    for first in range(start, end, WORDS):
        word = first + tl.arange(0, WORDS)
        offs = word[:, None] * 32 + bit
        reaches = (tl.load(ranks + row * width + offs, offs < width) >= threshold) & (offs < length)
        bits = tl.sum(tl.where(reaches, 1 << bit, 0), 1)
        tl.store(bitmap + row * tl.cdiv(width, 32) + word, bits, word < end)
        marked += tl.sum(reaches.to(tl.int32))
    tl.store(counts + row * tl.num_programs(1) + tl.program_id(1), marked)


@triton.jit
def _counts(counts, row, pieces):
    piece = tl.arange(0, MAX_PIECES)
    return tl.load(counts + row * pieces + piece, piece < pieces, 0), piece


@triton.jit
def _list_marked(
    ranks, bitmap, counts, kept, indices, lengths, width,
    STRIDE: tl.constexpr, ROWS_PER_REQUEST: tl.constexpr, TOP_K: tl.constexpr, WORDS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Write the marked indices in order, and their ranks to `kept`."""
    row, length = _row(lengths, STRIDE, ROWS_PER_REQUEST, PDL)
    ranks, kept, indices = ranks + row * width, kept + row * width, indices + row * width
    start, end = _piece(length, WORDS)
    marked, piece = _counts(counts, row, tl.num_programs(1))
    lane = tl.max_contiguous(tl.arange(0, 4 * WORDS), 1)
    if tl.sum(marked) <= TOP_K:
        for first in range(start * 32, end * 32, 4 * WORDS):
            in_bounds = first + lane < length
            tl.store(indices + first + lane, first + lane, in_bounds)
            tl.store(kept + first + lane, tl.load(ranks + first + lane, in_bounds), in_bounds)
        return

    before = tl.sum(tl.where(piece < tl.program_id(1), marked, 0))
    total = before
    for first in range(start, end, WORDS):
        word = first + tl.arange(0, WORDS)
        bits = tl.load(bitmap + row * tl.cdiv(width, 32) + word, word < end, 0)
        set_bits = _count_bits(bits)
        targets = total + tl.cumsum(set_bits, 0) - set_bits
        for nth in range(tl.max(set_bits)):
            lowest = bits & -bits
            exponent = lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23 & 255
            tl.store(indices + targets + nth, word * 32 + exponent - 127, bits != 0)
            bits ^= lowest
        total += tl.sum(set_bits)
    tl.debug_barrier()
    for first in range(before, total, 4 * WORDS):
        in_bounds = first + lane < total
        tl.store(
            kept + first + lane, tl.load(ranks + tl.load(indices + first + lane, in_bounds, 0), in_bounds), in_bounds
        )


@triton.jit
def _load_kept(kept, start, total, width, SIZE: tl.constexpr):
    offs = start + tl.arange(0, SIZE)[None, :]
    return tl.where(offs < total, tl.load(kept + offs, offs < width), LOWEST)


@triton.jit(do_not_specialize=["pieces"])
def _select_listed(
    kept, indices, thresholds, counts, selected, pieces, lengths, width,
    STRIDE: tl.constexpr, ROWS_PER_REQUEST: tl.constexpr, TOP_K: tl.constexpr, IN_REGISTERS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The first IN_REGISTERS ranks stay in registers. As a rule there are no others."""
    row, length = _row(lengths, STRIDE, ROWS_PER_REQUEST, PDL)
    kept, indices, low = kept + row * width, indices + row * width, tl.load(thresholds + row)
    total = tl.sum(_counts(counts, row, pieces)[0])
    low, total = tl.where(total <= TOP_K, LOWEST, low), tl.where(total <= TOP_K, length, total)
    first_ranks = _load_kept(kept, 0, total, width, IN_REGISTERS)
    high = tl.max(first_ranks)
    for start in range(IN_REGISTERS, total, IN_REGISTERS):
        high = tl.maximum(high, tl.max(_load_kept(kept, start, total, width, IN_REGISTERS)))

    # Bisect for the k-th rank. `num_at_least` entries are at or above `low`, and `num_above` are above `high`.
    num_at_least, num_above = total, tl.full((), 0, tl.int32)
    while (num_at_least > TOP_K) & (low < high):
        middle = (low >> 1) + (high >> 1) + ((low | high) & 1)
        count = tl.sum((first_ranks >= middle).to(tl.int32))
        for start in range(IN_REGISTERS, total, IN_REGISTERS):
            count += tl.sum((_load_kept(kept, start, total, width, IN_REGISTERS) >= middle).to(tl.int32))
        if count >= TOP_K:
            low, num_at_least = middle, count
        else:
            high, num_above = middle - 1, count
    # Wide loads would give every tensor of their shape a layout that each scattered store has to convert.
    lane = tl.max_contiguous(tl.arange(0, BLOCK), 1)
    write_selected(kept, selected + row * TOP_K, indices, total, width, low, num_at_least, num_above, lane, 1, TOP_K)


def top_k_indices(ranks: Tensor, lengths: Tensor, selected: Tensor) -> None:
    """Fill `selected` [requests, units, k] from the first `lengths` [requests] of `ranks` [requests * units, width].

    All are int32. Indices rise, and ties go to the earliest. `lengths` must not be written by a kernel of this step.
    """
    (rows, width), (_, rows_per_request, count) = ranks.shape, selected.shape
    gpu, launch = gpu_info(ranks.device), pdl(ranks.device)
    words = triton.cdiv(width, 32)
    pieces = min(triton.cdiv(16 * gpu.sms, rows), triton.cdiv(words, MARKED_WORDS), MAX_PIECES.value)
    first_ranks, lanes, warps = (16384, 2048, 8) if gpu.hopper and count > 1024 else (2048, 1024, 4)
    shape = (lengths, width, lengths.stride(0), rows_per_request)
    thresholds, bitmap, counts = ranks.new_empty(rows), ranks.new_empty(rows, words), ranks.new_empty(rows, pieces)
    kept, indices = ranks.new_empty(2, rows, width)
    _estimate_threshold[(rows,)](ranks, thresholds, *shape, count, SAMPLE, num_warps=16 if gpu.hopper else 4, **launch)
    _mark_above_threshold[rows, pieces](ranks, thresholds, bitmap, counts, *shape, MARKED_WORDS, **launch)
    _list_marked[rows, pieces](ranks, bitmap, counts, kept, indices, *shape, count, MARKED_WORDS, **launch)
    _select_listed[(rows,)](
        kept,
        indices,
        thresholds,
        counts,
        selected,
        pieces,
        *shape,
        count,
        first_ranks,
        lanes,
        num_warps=warps,
        **launch,
    )
