"""The largest logit and the log-sum-exp of each row."""

import math

import torch
from torch import Tensor

from modeling.kernels.cpu.compiler import Address, Int, kernel, threads_for
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    full,
    intrinsic,
    lane_indices,
    loop,
    minimum,
    shared_loop,
    where,
)
from modeling.kernels.cpu.operands import is_plain
from modeling.kernels.cpu.vectors import exp, largest, reduce_each, total
from modeling.kernels.reference import logits as reference


@kernel
def _summarise(dtype: torch.dtype, /, logits: Address, rows: Int, size: Int, best: Address, totals: Address) -> None:
    def read(row: Value, offset: Value) -> Value:
        vector = Pointer(logits, dtype).load(row * size + offset, size - offset)
        return where(lane_indices() < size - offset, vector, -math.inf)

    for row in shared_loop(rows):
        peaks, places, sums = Variable(full(-math.inf)), Variable(lane_indices()), Variable(full(0))
        for offset in loop(0, size, LANES):
            higher = (vector := read(row, offset)) > peaks
            peaks.set(where(higher, vector, peaks))
            places.set(where(higher, lane_indices() + offset, places))
        peak = largest(peaks)
        shift = where(intrinsic("fabs", peak) < math.inf, peak, 0.0)
        lost = Variable(full(0))
        for offset in loop(0, size, LANES):  # Kahan's sum: beside the peak, a plain one drops the unlikely tokens.
            term, before = exp(read(row, offset) - shift) + lost, sums.get()
            sums += term
            lost.set(term - (sums - before))
        Pointer(totals)[row] = result = intrinsic("log", total(sums)) + peak
        first = reduce_each([where(peaks == peak, places, size)], minimum).lane(0)
        Pointer(best, torch.int32)[row] = where(intrinsic("fabs", result) < math.inf, first, -1)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    if not (is_plain(logits) and logits.dim() == 2):
        return reference.summarise(logits)
    logits, (rows, size) = logits.contiguous(), logits.shape
    best, totals = (logits.new_empty(rows, dtype=dtype) for dtype in (torch.int32, torch.float32))
    threads = threads_for((rows - 1) * size)
    _summarise(logits.dtype)(threads, logits.data_ptr(), rows, size, best.data_ptr(), totals.data_ptr())
    return best, totals
