"""Sampling in Triton, with temperature, top-k, top-p and min-p. It never sorts the vocabulary.

The whole GPU reads the scores once, and summarises each tile of TILE tokens: its peak, its mass, and its best token
after Gumbel noise. One program then finishes a row, and reads again only those tiles that can matter.

Top-k is a bisection over the tiles with the k highest peaks. Top-p needs no cut: a draw stands if the tokens above it
hold less than p, and is otherwise repeated among those, with the same noise. That takes 1 - ln p rounds on average,
and gives the token that a cut would have given. A row's work does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference import sampling
from modeling.kernels.triton.launch import INTERPRETED, await_inputs, pdl, pow2, row_major

TILE = tl.constexpr(128)
SUMMARISED_TILES = 16
"""How many tiles one program summarises."""
FEW_TILES, MANY_TILES = tl.constexpr(32), tl.constexpr(32 if INTERPRETED else 128)
"""How many tiles a row's program reads at a time: where it mostly needs few, and where it may need all."""
ROW_WARPS = 16
_COLDEST = tl.constexpr(sampling.COLDEST)
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_NO_TOKEN = tl.constexpr(1 << 30)


@triton.jit
def _gumbel_noise(keys, token):
    x = token.to(tl.uint32) * 0x2C1B3C6D + tl.load(keys).to(tl.uint32, bitcast=True)
    x = ((x ^ (x >> 16)) * 0x21F0AAAD) ^ tl.load(keys + 1).to(tl.uint32, bitcast=True)
    x = (x ^ (x >> 15)) * 0x735A2D97
    uniform = (((x ^ (x >> 15)) & 0x7FFFFF).to(tl.float32) + 0.5) * (1 / (1 << 23))
    return -tl.log(-tl.log(uniform))


@triton.jit
def _inverse(temperature):
    return tl.where(temperature > 0, 1 / tl.maximum(temperature, _COLDEST), 1.0)


@triton.jit
def _summarise_tiles(
    scores, settings, keys, summaries, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row of `summaries` is [5, TILES]: peak, mass, best noisy score, its token, and room for a list of tiles.

    Mass and noisy score count from the tile's own peak.
    """
    pieces: tl.constexpr = (VOCABULARY + COUNT * TILE - 1) // (COUNT * TILE)
    row, tile = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * COUNT + tl.arange(0, COUNT)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    await_inputs(PDL, BRIEF=True)
    temperature = tl.load(settings + 4 * row)
    x = tl.load(scores + row * stride + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    peak = tl.max(x, 1)
    x = (x - tl.maximum(peak, _LOWEST)[:, None]) * _inverse(temperature)
    mass = tl.sum(tl.exp(x), 1)
    if keys is not None:  # noqa: SIM102
        if temperature > 0:
            x += _gumbel_noise(keys + 2 * row, token)
    best = tl.max(x, 1)
    summaries += row * 5 * TILES + tile
    tl.store(summaries, peak)
    tl.store(summaries + TILES, mass)
    tl.store(summaries + 2 * TILES, best)
    first = tl.min(tl.where(x == best[:, None], token, _NO_TOKEN), 1)
    tl.store(summaries + 3 * TILES, first.to(tl.float32, bitcast=True))


@triton.jit
def _list_tiles(listed, chosen):
    """Write the numbers of the `chosen` tiles in order, and return their count."""
    ones = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(listed + tl.cumsum(ones, 0) - ones, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _load_tiles(scores, listed, start, count, VOCABULARY: tl.constexpr, COUNT: tl.constexpr):
    place = start + tl.arange(0, COUNT)
    tile = tl.load(listed + place, place < count, VOCABULARY // TILE + 1)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return tl.load(scores + token, token < VOCABULARY, float("-inf")).to(tl.float32), token


@triton.jit
def _middle(low, high):
    middle = low * 0.5 + high * 0.5
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _weights(x, peak, inverse):
    """Each token's mass, or 1 if `inverse` is None."""
    return 1.0 if inverse is None else tl.exp((x - peak) * inverse)


@triton.jit
def _cut_peaks(peaks, low, peak, inverse, enough):
    """`_cut` for the tiles' peaks alone. The other tokens can only raise it."""
    high = peak
    while low < high:
        above = peaks > _middle(low, high)
        if tl.sum(tl.where(above, _weights(peaks, peak, inverse), 0.0)) >= enough:
            low = tl.min(tl.where(above, peaks, float("inf")))
        else:
            high = tl.max(tl.where(above, float("-inf"), peaks))
    return low


@triton.jit
def _cut(scores, listed, peaks, low, peak, inverse, enough, VOCABULARY: tl.constexpr):
    """A floor from `low` up that keeps tokens with less than `enough` weight above. And the count of listed tiles."""
    low, high = _cut_peaks(peaks, low, peak, inverse, enough), peak
    count = _list_tiles(listed, peaks >= low)
    while low < high:
        middle, weights = _middle(low, high), tl.zeros((FEW_TILES, TILE), tl.float32)
        over, under = weights + float("inf"), weights - float("inf")
        for start in range(0, count, FEW_TILES):
            x, _ = _load_tiles(scores, listed, start, count, VOCABULARY, FEW_TILES)
            above = x > middle
            weights += tl.where(above, _weights(x, peak, inverse), 0.0)
            over, under = tl.where(above, tl.minimum(over, x), over), tl.where(above, under, tl.maximum(under, x))
        if tl.sum(weights) >= enough:
            low = tl.min(over)
        else:
            high = tl.max(under)
    return low, count


@triton.jit
def _mass(scores, listed, count, floor, peak, inverse, VOCABULARY: tl.constexpr, INCLUSIVE: tl.constexpr):
    """The probability mass of the listed tiles' tokens above `floor`, relative to the peak."""
    total = tl.zeros((MANY_TILES, TILE // 8), tl.float32)
    for start in range(0, count, MANY_TILES):
        x, _ = _load_tiles(scores, listed, start, count, VOCABULARY, MANY_TILES)
        shares = tl.where((x >= floor) if INCLUSIVE else (x > floor), tl.exp((x - peak) * inverse), 0.0)
        total += tl.sum(tl.reshape(shares, (MANY_TILES, TILE // 8, 8)), 2)
    return tl.sum(total)


@triton.jit
def _open_row(summaries, settings, TILES: tl.constexpr, BLOCK: tl.constexpr):
    """The tiles' peaks, the row's peak, its inverse temperature, and its mass, which is NaN unless it is finite."""
    tile, inverse = tl.arange(0, BLOCK), _inverse(tl.load(settings))
    peaks = tl.load(summaries + tile, tile < TILES, float("-inf"))
    masses, peak = tl.load(summaries + TILES + tile, tile < TILES, 0.0), tl.max(peaks)
    return peaks, peak, inverse, tl.sum(masses * tl.exp((peaks - peak) * inverse))


@triton.jit
def _top_k_and_min_p(scores, settings, listed, peaks, peak, inverse, total, VOCABULARY: tl.constexpr):
    """The lowest score that both keep, and the mass that top-k leaves."""
    floor, k = tl.full((), _LOWEST, tl.float32), tl.load(settings + 1)
    if k < VOCABULARY:
        floor, count = _cut(scores, listed, peaks, floor, peak, None, k, VOCABULARY)
        total = _mass(scores, listed, count, floor, peak, inverse, VOCABULARY, True)
    return tl.maximum(floor, peak + tl.log(tl.load(settings + 3)) / inverse), total


@triton.jit
def _best_noisy(scores, keys, listed, count, floor, strict, peak, inverse, VOCABULARY: tl.constexpr):
    best, winner = tl.full((), float("-inf"), tl.float32), tl.full((), 0, tl.int32)
    for start in range(0, count, FEW_TILES):
        x, token = _load_tiles(scores, listed, start, count, VOCABULARY, FEW_TILES)
        noisy = tl.where(_kept(x, floor, strict), (x - peak) * inverse + _gumbel_noise(keys, token), float("-inf"))
        block_best = tl.max(noisy)
        winner = tl.where(block_best > best, tl.min(tl.where(noisy == block_best, token, _NO_TOKEN)), winner)
        best = tl.maximum(best, block_best)
    return winner


@triton.jit
def _kept(x, floor, strict):
    return tl.where(strict, x > floor, x >= floor)


@triton.jit
def _draw_rows(
    scores, settings, keys, summaries, drawn, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores, settings, summaries = scores + row * stride, settings + 4 * row, summaries + row * 5 * TILES
    listed = (summaries + 4 * TILES).to(tl.pointer_type(tl.int32))
    await_inputs(PDL)
    bests = tl.load(summaries + 2 * TILES + tile, tile < TILES, float("-inf"))
    tokens = tl.load(summaries + 3 * TILES + tile, tile < TILES, 0.0).to(tl.int32, bitcast=True)
    top_p = tl.load(settings + 2)
    truncated = (tl.load(settings + 1) < VOCABULARY) | (top_p < 1) | (tl.load(settings + 3) > 0)
    peaks, peak, inverse, total = _open_row(summaries, settings, TILES, BLOCK)
    bests += (peaks - peak) * inverse
    winner = tl.min(tl.where(bests == tl.max(bests), tokens, _NO_TOKEN))
    if truncated & (tl.load(settings) > 0) & (total > 0):
        floor, mass = _top_k_and_min_p(scores, settings, listed, peaks, peak, inverse, total, VOCABULARY)
        best_scores = tl.load(scores + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
        score, rejected, searching = tl.load(scores + winner).to(tl.float32), total < 0, total > 0
        while searching:
            if rejected | (score < floor):  # A tile can win only if its best beats all the bests that are kept.
                threshold = tl.max(tl.where(_kept(best_scores, floor, rejected), bests, float("-inf")))
                count = _list_tiles(listed, _kept(peaks, floor, rejected) & (bests >= threshold))
                winner = _best_noisy(scores, keys + 2 * row, listed, count, floor, rejected, peak, inverse, VOCABULARY)
                score = tl.load(scores + winner).to(tl.float32)
            searching = (top_p < 1) & (score < peak)
            if searching:
                count = _list_tiles(listed, peaks > score)
                searching = _mass(scores, listed, count, score, peak, inverse, VOCABULARY, False) >= top_p * mass
            floor, rejected = score, searching
    tl.store(drawn + row, tl.where(total > 0, winner, -1))


@triton.jit
def _cut_rows(
    scores, settings, summaries, floors, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    scores, settings, summaries = scores + row * stride, settings + 4 * row, summaries + row * 5 * TILES
    listed = (summaries + 4 * TILES).to(tl.pointer_type(tl.int32))
    await_inputs(PDL)
    peaks, peak, inverse, total = _open_row(summaries, settings, TILES, BLOCK)
    floor, top_p = tl.full((), _LOWEST, tl.float32), tl.load(settings + 2)
    if (tl.load(settings) > 0) & (total > 0):
        floor, mass = _top_k_and_min_p(scores, settings, listed, peaks, peak, inverse, total, VOCABULARY)
        if top_p < 1:
            enough = tl.maximum(top_p * mass, 0.5)  # The peak's own mass is 1.
            floor, _ = _cut(scores, listed, peaks, floor, peak, inverse, enough, VOCABULARY)
    tl.store(floors + row, floor)


def _summarise(scores: Tensor, settings: Tensor, keys: Tensor | None) -> tuple[Tensor, tuple[int, ...]]:
    """The summaries, and the sizes that the kernels which finish rows take."""
    rows, vocabulary = scores.shape
    pieces = triton.cdiv(vocabulary, SUMMARISED_TILES * TILE.value)
    tiles = pieces * SUMMARISED_TILES
    summaries, sizes = settings.new_empty(rows, 5, tiles), (scores.stride(0), vocabulary, tiles)
    _summarise_tiles[(rows * pieces,)](
        scores, settings, keys, summaries, *sizes, SUMMARISED_TILES, **pdl(scores.device)
    )
    return summaries, (*sizes, pow2(tiles))


def draw(scores: Tensor, settings: Tensor, keys: Tensor, truncation: bool) -> Tensor:
    scores, settings, keys = row_major(scores), settings.contiguous(), keys.contiguous()
    summaries, sizes = _summarise(scores, settings, keys)
    drawn = keys.new_empty(len(scores))
    _draw_rows[(len(scores),)](
        scores, settings, keys, summaries, drawn, *sizes, num_warps=ROW_WARPS, **pdl(scores.device)
    )
    return drawn


def warp(scores: Tensor, settings: Tensor, truncation: bool) -> Tensor:
    warped = sampling.warp(scores, settings, False)
    if not truncation:
        return warped
    scores, settings = row_major(scores), settings.contiguous()
    summaries, sizes = _summarise(scores, settings, None)
    floors = settings.new_empty(len(scores), 1)
    _cut_rows[(len(scores),)](scores, settings, summaries, floors, *sizes, num_warps=ROW_WARPS, **pdl(scores.device))
    return warped.masked_fill_(scores < floors, -torch.inf)


@triton.jit
def _apply_bitmask(scores, bitmask, out, stride, words, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = token < VOCABULARY
    allowed = (tl.load(bitmask + row * words + token // 32, inside, 0) >> (token % 32) & 1) != 0
    x = tl.load(scores + row * stride + token, inside).to(tl.float32)
    tl.store(out + row * VOCABULARY + token, tl.where(allowed, x, float("-inf")), inside)


def apply_bitmask(scores: Tensor, bitmask: Tensor) -> Tensor:
    scores, bitmask, out = row_major(scores), row_major(bitmask), scores.new_empty(scores.shape)
    rows, vocabulary = scores.shape
    _apply_bitmask[rows, triton.cdiv(vocabulary, 2048)](
        scores, bitmask, out, scores.stride(0), bitmask.stride(0), vocabulary, 2048
    )
    return out


@triton.jit
def _penalise(
    scores, history, rows, penalties, drafts, out, stride, history_stride,
    VOCABULARY: tl.constexpr, POSITIONS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    request, inside = row // POSITIONS, token < VOCABULARY
    x = tl.load(scores + row * stride + token, inside).to(tl.float32)
    seen = tl.load(history + tl.load(rows + request).to(tl.int64) * history_stride + token, inside)
    for position in tl.static_range(POSITIONS - 1):
        draft = tl.maximum(tl.load(drafts + request * (POSITIONS - 1) + position), 0)
        seen += tl.where((token == draft) & (position < row % POSITIONS), 2, 0)
    penalties += 3 * row
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    tl.store(out + row * VOCABULARY + token, x - frequency * (seen >> 1) - tl.where(seen > 1, presence, 0.0), inside)


def penalise(scores: Tensor, history: Tensor, rows: Tensor, penalties: Tensor, drafts: Tensor | None) -> Tensor:
    scores, out = row_major(scores), scores.new_empty(scores.shape, dtype=torch.float32)
    drafts, vocabulary = None if drafts is None else drafts.contiguous(), scores.shape[1]
    _penalise[len(scores), triton.cdiv(vocabulary, 2048)](
        scores, history, rows.contiguous(), penalties.contiguous(), drafts, out, scores.stride(0), history.stride(0),
        vocabulary, len(scores) // len(rows), 2048,
    )  # fmt: skip
    return out
