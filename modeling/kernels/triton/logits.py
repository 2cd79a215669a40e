"""The argmax and log-sum-exp of rows of logits, in one pass that is spread over the GPU even for one row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major

PIECE = 4096


@triton.jit
def _summarise_pieces(
    logits, maxima, sums, indices, stride,
    VOCABULARY: tl.constexpr, PIECES: tl.constexpr, PIECE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    piece = tl.program_id(0)
    token = piece % PIECES * PIECE + tl.arange(0, PIECE)
    pdl_wait(PDL, SHORT_KERNEL=True)
    logits += (piece // PIECES).to(tl.int64) * stride
    x = tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    row_max = tl.maximum(tl.max(x), -3e38)
    tl.store(maxima + piece, row_max)
    tl.store(sums + piece, tl.sum(tl.exp(x - row_max)))
    tl.store(indices + piece, tl.min(tl.where(x == row_max, token, VOCABULARY)))


@triton.jit
def _join_pieces(maxima, sums, indices, best, totals, PIECES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    row = tl.program_id(0)
    piece, in_bounds = row * PIECES + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < PIECES
    pdl_wait(PDL)
    piece_max = tl.load(maxima + piece, in_bounds, float("-inf"))
    exp_sum = tl.load(sums + piece, in_bounds, 0.0)
    offs = tl.load(indices + piece, in_bounds)
    row_max = tl.max(piece_max)
    total = row_max + tl.log(tl.sum(exp_sum * tl.exp(piece_max - row_max)))
    first = tl.min(tl.where(piece_max == row_max, offs, 1 << 30))
    tl.store(best + row, tl.where(tl.abs(total) < float("inf"), first, -1))
    tl.store(totals + row, total)


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    logits = row_major(logits)
    rows, vocabulary = logits.shape
    device = logits.device
    pieces = triton.cdiv(vocabulary, PIECE)
    maxima, sums = (logits.new_empty(rows * pieces, dtype=torch.float32) for _ in range(2))
    indices = logits.new_empty(rows * pieces, dtype=torch.int32)
    best, totals = indices.new_empty(rows), maxima.new_empty(rows)
    _summarise_pieces[(rows * pieces,)](
        logits, maxima, sums, indices, logits.stride(0), vocabulary, pieces, PIECE, **pdl(device)
    )
    _join_pieces[(rows,)](maxima, sums, indices, best, totals, pieces, pow2(pieces), num_warps=1, **pdl(device))
    return best, totals
