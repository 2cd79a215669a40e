"""Temperature, top-k, top-p and min-p without sorting the vocabulary: each cut is found by bisection."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from modeling.kernels.cpu.compiler import Address, Int, kernel, threads_for, workspace
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    full,
    lane_indices,
    loop,
    maximum,
    shared_loop,
    thread_index,
    when,
    where,
)
from modeling.kernels.cpu.logits import summarise
from modeling.kernels.cpu.operands import is_plain
from modeling.kernels.cpu.vectors import exp, largest, log, total
from modeling.kernels.reference import sampling as reference
from modeling.kernels.reference.sampling import MIN_TEMPERATURE, SETTINGS

_STRIDE = 4 * LANES
"""Sums run in four vectors at once."""


def _cut(tempered: Pointer, size: Value, weight: Callable[[Value], Value], limit: Value) -> Value:
    """The lowest score of at most 0 such that the tokens above it weigh less than `limit`, or NaN if all do."""
    bits = Variable(0)
    for place in loop(0, 31):
        trial = bits | (1 << 30) >> place
        cut, sums = -trial.to("i32").view("float"), [Variable(full(0)) for _ in range(0, _STRIDE, LANES)]
        for first in loop(0, size, _STRIDE):
            for index, held in enumerate(sums):
                offset = first + index * LANES
                held.set(where(tempered.load(offset) <= cut, held, held + weight(offset)))
        bits.set(where(total(sums[0] + sums[1] + (sums[2] + sums[3])) < limit, trial, bits))
    return -bits.to("i32").view("float")


def _gumbel_noise(keys: Pointer, tokens: Value) -> Value:
    x = tokens * 0x2C1B3C6D + keys[0]
    x = ((x ^ x >> 16) * 0x21F0AAAD) ^ keys[1]
    x = (x ^ x >> 15) * 0x735A2D97
    return -log(-log((((x ^ x >> 15) & 0x7FFFFF).to("float") + 0.5) * 2.0**-23))


@kernel
def _warp(
    dtype: torch.dtype,
    /,
    scores: Address,
    rows: Int,
    size: Int,
    settings: Address,
    truncation: Int,
    keys: Address,
    out: Address,
    workspace: Address,
) -> None:
    """With `keys`, the noise is added too. Each thread has two padded rows of workspace."""
    padded = (size + _STRIDE - 1) & -_STRIDE
    tempered = Pointer(workspace) + thread_index() * 2 * padded
    relative = tempered + padded
    for row in shared_loop(rows):
        temperature, top_k, top_p, min_p = (
            Pointer(settings)[row * len(SETTINGS) + index] for index in range(len(SETTINGS))
        )
        peaks, result = Variable(full(-math.inf)), Pointer(out) + row * size
        for offset in loop(0, padded, LANES):
            vector = Pointer(scores, dtype).load(row * size + offset, size - offset)
            tempered.store(offset, vector := where(lane_indices() < size - offset, vector, -math.inf))
            result.store(offset, vector, size - offset)
            peaks.set(maximum(peaks, vector))
        with when(temperature > 0.0):
            peak, divisor = largest(peaks), maximum(temperature, MIN_TEMPERATURE)
            for offset in loop(0, padded, LANES):
                tempered.store(offset, (tempered.load(offset) - peak) / divisor)
            cut = Variable(-math.inf)
            with when(truncation != 0):
                with when(top_k < size.to("float")):
                    cut.set(maximum(cut, _cut(tempered, padded, lambda _: full(1), top_k)))
                mass = Variable(full(0))
                for offset in loop(0, padded, LANES):
                    relative.store(
                        offset, weight := where(tempered.load(offset) < cut, 0.0, exp(tempered.load(offset)))
                    )
                    mass += weight
                with when(top_p < 1.0):
                    cut.set(maximum(cut, _cut(tempered, padded, relative.load, top_p * total(mass))))
            for offset in loop(0, size, LANES):
                vector = tempered.load(offset)
                unlikely = (relative.load(offset) < min_p) & (truncation != 0)
                kept = Variable(where((vector < cut) | unlikely, -math.inf, vector))
                with when(keys != 0):
                    kept += _gumbel_noise(Pointer(keys, torch.int32) + 2 * row, lane_indices() + offset)
                result.store(offset, kept, size - offset)


def _warped(scores: Tensor, settings: Tensor, keys: Tensor | None, truncation: bool) -> Tensor:
    scores, settings, (rows, size) = scores.contiguous(), settings.float().contiguous(), scores.shape
    keys = None if keys is None else keys.int().contiguous()
    out, threads = torch.empty_like(scores, dtype=torch.float32), threads_for((rows - 1) * size * 8)
    _warp(scores.dtype)(
        *(threads, scores.data_ptr(), rows, size, settings.data_ptr(), truncation),
        *(0 if keys is None else keys.data_ptr(), out.data_ptr(), workspace(2 * threads * (size + _STRIDE))),
    )
    return out


def warp(scores: Tensor, settings: Tensor, truncation: bool) -> Tensor:
    if not (is_plain(scores) and settings.shape == (len(scores), len(SETTINGS))):
        return reference.warp(scores, settings, truncation)
    return _warped(scores, settings, None, truncation)


def draw(scores: Tensor, settings: Tensor, keys: Tensor, truncation: bool) -> Tensor:
    if not (is_plain(scores) and (settings.shape, keys.shape) == ((len(scores), len(SETTINGS)), (len(scores), 2))):
        return reference.draw(scores, settings, keys, truncation)
    return summarise(_warped(scores, settings, keys, truncation))[0]
