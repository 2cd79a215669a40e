"""The twin of `reference.logits`: one pass over the logits, spread over the card even for one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import await_inputs, block, chained, packed

PIECE = 4096


@triton.jit
def _summarise_pieces(
    logits, peaks, sums, places, stride,
    VOCABULARY: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    piece = tl.program_id(0)
    token = piece % PIECES * PIECE + tl.arange(0, PIECE)
    await_inputs(CHAINED, BRIEF=True)
    x = tl.load(logits + (piece // PIECES).to(tl.int64) * stride + token, token < VOCABULARY, float("-inf")).to(
        tl.float32
    )
    peak = tl.maximum(tl.max(x), -3e38)
    tl.store(peaks + piece, peak)
    tl.store(sums + piece, tl.sum(tl.exp(x - peak)))
    tl.store(places + piece, tl.min(tl.where(x == peak, token, VOCABULARY)))


@triton.jit
def _join_pieces(peaks, sums, places, best, totals, PIECES: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr):
    row = tl.program_id(0)
    piece, inside = row * PIECES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < PIECES
    await_inputs(CHAINED)
    own, mass, place = (
        tl.load(peaks + piece, inside, float("-inf")),
        tl.load(sums + piece, inside, 0.0),
        tl.load(places + piece, inside),
    )
    peak = tl.max(own)
    total = peak + tl.log(tl.sum(mass * tl.exp(own - peak)))
    first = tl.min(tl.where(own == peak, place, 1 << 30))
    tl.store(best + row, tl.where(tl.abs(total) < float("inf"), first, -1))
    tl.store(totals + row, total)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = packed(logits)
    (rows, vocabulary), device = logits.shape, logits.device
    pieces = triton.cdiv(vocabulary, PIECE)
    peaks, sums, places = (
        torch.empty(rows * pieces, dtype=d, device=device) for d in (torch.float32, torch.float32, torch.int32)
    )
    best, totals = places.new_empty(rows), peaks.new_empty(rows)
    _summarise_pieces[(rows * pieces,)](
        logits, peaks, sums, places, logits.stride(0), vocabulary, pieces, PIECE, **chained(device)
    )
    _join_pieces[(rows,)](peaks, sums, places, best, totals, pieces, block(pieces), num_warps=1, **chained(device))
    return best, totals
