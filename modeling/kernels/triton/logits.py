"""The argmax and log-sum-exp of rows of logits, in one pass that is spread over the GPU even for one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import await_inputs, pdl, pow2, row_major

PIECE = 4096


@triton.jit
def _summarise_pieces(
    logits, peaks, sums, places, stride,
    VOCABULARY: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    piece = tl.program_id(0)
    token = piece % PIECES * PIECE + tl.arange(0, PIECE)
    await_inputs(PDL, BRIEF=True)
    logits += (piece // PIECES).to(tl.int64) * stride
    x = tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    peak = tl.maximum(tl.max(x), -3e38)
    tl.store(peaks + piece, peak)
    tl.store(sums + piece, tl.sum(tl.exp(x - peak)))
    tl.store(places + piece, tl.min(tl.where(x == peak, token, VOCABULARY)))


@triton.jit
def _join_pieces(peaks, sums, places, best, totals, PIECES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0)
    piece, inside = row * PIECES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < PIECES
    await_inputs(PDL)
    piece_peak = tl.load(peaks + piece, inside, float("-inf"))
    mass = tl.load(sums + piece, inside, 0.0)
    place = tl.load(places + piece, inside)
    peak = tl.max(piece_peak)
    total = peak + tl.log(tl.sum(mass * tl.exp(piece_peak - peak)))
    first = tl.min(tl.where(piece_peak == peak, place, 1 << 30))
    tl.store(best + row, tl.where(tl.abs(total) < float("inf"), first, -1))
    tl.store(totals + row, total)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = row_major(logits)
    rows, vocabulary = logits.shape
    device = logits.device
    pieces = triton.cdiv(vocabulary, PIECE)
    peaks, sums = (logits.new_empty(rows * pieces, dtype=torch.float32) for _ in range(2))
    places = logits.new_empty(rows * pieces, dtype=torch.int32)
    best, totals = places.new_empty(rows), peaks.new_empty(rows)
    _summarise_pieces[(rows * pieces,)](
        logits, peaks, sums, places, logits.stride(0), vocabulary, pieces, PIECE, **pdl(device)
    )
    _join_pieces[(rows,)](peaks, sums, places, best, totals, pieces, pow2(pieces), num_warps=1, **pdl(device))
    return best, totals
