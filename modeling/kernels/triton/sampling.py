"""Sampling in Triton, with temperature, top-k, top-p and min-p. It never sorts the vocabulary.

The whole GPU reads the scores once, and summarises each tile of TILE tokens: its maximum, its sum of exponentials
(mass), and its best token after Gumbel noise. One program then finishes a row, and reads again only those tiles that
can matter.

Top-k is a bisection over the tiles with the k highest maxima. Top-p needs no cut: a draw stands if the tokens above it
hold less than p, and is otherwise repeated among those, with the same noise. That takes 1 - ln p rounds on average,
and gives the token that a cut would have given. A row's work does not depend on the other rows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference import sampling
from modeling.kernels.triton.launch import INTERPRETED, pdl, pdl_wait, pow2, row_major

TILE = tl.constexpr(128)
SUMMARISED_TILES = 16
"""How many tiles one program summarises."""
FEW_TILES, MANY_TILES = tl.constexpr(32), tl.constexpr(32 if INTERPRETED else 128)
"""How many tiles a row's program reads at a time: where it mostly needs few, and where it may need all."""
ROW_WARPS = 16
_MIN_TEMPERATURE = tl.constexpr(sampling.MIN_TEMPERATURE)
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
    return tl.where(temperature > 0, 1 / tl.maximum(temperature, _MIN_TEMPERATURE), 1.0)


@triton.jit
def _summarise_tiles(
    scores, settings, keys, summaries, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, COUNT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A row of `summaries` is [5, TILES]: maximum, mass, best noisy score, its token, and room for a list of tiles.

    Mass and noisy score count from the tile's own maximum.
    """
    pieces: tl.constexpr = (VOCABULARY + COUNT * TILE - 1) // (COUNT * TILE)
    row, tile = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * COUNT + tl.arange(0, COUNT)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    pdl_wait(PDL, SHORT_KERNEL=True)
    temperature = tl.load(settings + 4 * row)
    x = tl.load(scores + row * stride + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    row_max = tl.max(x, 1)
    x = (x - tl.maximum(row_max, _LOWEST)[:, None]) * _inverse(temperature)
    exp_sum = tl.sum(tl.exp(x), 1)
    if keys is not None:  # noqa: SIM102
        if temperature > 0:
            x += _gumbel_noise(keys + 2 * row, token)
    best = tl.max(x, 1)
    summaries += row * 5 * TILES + tile
    tl.store(summaries, row_max)
    tl.store(summaries + TILES, exp_sum)
    tl.store(summaries + 2 * TILES, best)
    first = tl.min(tl.where(x == best[:, None], token, _NO_TOKEN), 1)
    tl.store(summaries + 3 * TILES, first.to(tl.float32, bitcast=True))


@triton.jit
def _list_tiles(tile_list, chosen):
    """Write the numbers of the `chosen` tiles in order, and return their count."""
    ones = chosen.to(tl.int32)
    tl.debug_barrier()
    tl.store(tile_list + tl.cumsum(ones, 0) - ones, tl.arange(0, chosen.shape[0]), chosen)
    tl.debug_barrier()
    return tl.sum(ones)


@triton.jit
def _load_tiles(scores, tile_list, start, count, VOCABULARY: tl.constexpr, COUNT: tl.constexpr):
    offs = start + tl.arange(0, COUNT)
    tile = tl.load(tile_list + offs, offs < count, VOCABULARY // TILE + 1)
    token = tile[:, None] * TILE + tl.arange(0, TILE)[None, :]
    return tl.load(scores + token, token < VOCABULARY, float("-inf")).to(tl.float32), token


@triton.jit
def _middle(low, high):
    middle = low * 0.5 + high * 0.5
    return tl.where((low < middle) & (middle < high), middle, low)


@triton.jit
def _weights(x, row_max, inv_temperature):
    """Each token's mass, or 1 if `inv_temperature` is None."""
    return 1.0 if inv_temperature is None else tl.exp((x - row_max) * inv_temperature)


@triton.jit
def _threshold_from_tile_maxima(maxima, low, row_max, inv_temperature, min_weight):
    """`_threshold` for the tiles' maxima alone. The other tokens can only raise it."""
    high = row_max
    while low < high:
        above = maxima > _middle(low, high)
        if tl.sum(tl.where(above, _weights(maxima, row_max, inv_temperature), 0.0)) >= min_weight:
            low = tl.min(tl.where(above, maxima, float("inf")))
        else:
            high = tl.max(tl.where(above, float("-inf"), maxima))
    return low


@triton.jit
def _threshold(scores, tile_list, maxima, low, row_max, inv_temperature, min_weight, VOCABULARY: tl.constexpr):
    """A threshold from `low` up that keeps tokens with less than `min_weight` weight above.

    And the count of listed tiles.
    """
    low, high = _threshold_from_tile_maxima(maxima, low, row_max, inv_temperature, min_weight), row_max
    count = _list_tiles(tile_list, maxima >= low)
    while low < high:
        middle, weights = _middle(low, high), tl.zeros((FEW_TILES, TILE), tl.float32)
        over, under = weights + float("inf"), weights - float("inf")
        for start in range(0, count, FEW_TILES):
            x, _ = _load_tiles(scores, tile_list, start, count, VOCABULARY, FEW_TILES)
            above = x > middle
            weights += tl.where(above, _weights(x, row_max, inv_temperature), 0.0)
            over, under = tl.where(above, tl.minimum(over, x), over), tl.where(above, under, tl.maximum(under, x))
        if tl.sum(weights) >= min_weight:
            low = tl.min(over)
        else:
            high = tl.max(under)
    return low, count


@triton.jit
def _exp_sum(
    scores, tile_list, count, min_score, row_max, inv_temperature, VOCABULARY: tl.constexpr, INCLUSIVE: tl.constexpr
):
    """The probability mass of the listed tiles' tokens above `min_score`, relative to the maximum."""
    total = tl.zeros((MANY_TILES, TILE // 8), tl.float32)
    for start in range(0, count, MANY_TILES):
        x, _ = _load_tiles(scores, tile_list, start, count, VOCABULARY, MANY_TILES)
        shares = tl.where(
            (x >= min_score) if INCLUSIVE else (x > min_score), tl.exp((x - row_max) * inv_temperature), 0.0
        )
        total += tl.sum(tl.reshape(shares, (MANY_TILES, TILE // 8, 8)), 2)
    return tl.sum(total)


@triton.jit
def _load_row_summary(summaries, settings, TILES: tl.constexpr, BLOCK: tl.constexpr):
    """The tiles' maxima, the row's maximum, its inverse temperature, and its mass, which is NaN unless it is finite."""
    tile, inv_temperature = tl.arange(0, BLOCK), _inverse(tl.load(settings))
    maxima = tl.load(summaries + tile, tile < TILES, float("-inf"))
    exp_sums, row_max = tl.load(summaries + TILES + tile, tile < TILES, 0.0), tl.max(maxima)
    return maxima, row_max, inv_temperature, tl.sum(exp_sums * tl.exp((maxima - row_max) * inv_temperature))


@triton.jit
def _top_k_and_min_p(scores, settings, tile_list, maxima, row_max, inv_temperature, total, VOCABULARY: tl.constexpr):
    """The lowest score that both keep, and the mass that top-k leaves."""
    min_score, k = tl.full((), _LOWEST, tl.float32), tl.load(settings + 1)
    if k < VOCABULARY:
        min_score, count = _threshold(scores, tile_list, maxima, min_score, row_max, None, k, VOCABULARY)
        total = _exp_sum(scores, tile_list, count, min_score, row_max, inv_temperature, VOCABULARY, True)
    return tl.maximum(min_score, row_max + tl.log(tl.load(settings + 3)) / inv_temperature), total


@triton.jit
def _gumbel_argmax(
    scores, keys, tile_list, count, min_score, strict, row_max, inv_temperature, VOCABULARY: tl.constexpr
):
    best, best_token = tl.full((), float("-inf"), tl.float32), tl.full((), 0, tl.int32)
    for start in range(0, count, FEW_TILES):
        x, token = _load_tiles(scores, tile_list, start, count, VOCABULARY, FEW_TILES)
        noisy = tl.where(
            _kept(x, min_score, strict), (x - row_max) * inv_temperature + _gumbel_noise(keys, token), float("-inf")
        )
        block_best = tl.max(noisy)
        best_token = tl.where(block_best > best, tl.min(tl.where(noisy == block_best, token, _NO_TOKEN)), best_token)
        best = tl.maximum(best, block_best)
    return best_token


@triton.jit
def _kept(x, min_score, strict):
    return tl.where(strict, x > min_score, x >= min_score)


@triton.jit
def _draw_rows(
    scores, settings, keys, summaries, drawn, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, tile = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    scores, settings, summaries = scores + row * stride, settings + 4 * row, summaries + row * 5 * TILES
    tile_list = (summaries + 4 * TILES).to(tl.pointer_type(tl.int32))
    pdl_wait(PDL)
    bests = tl.load(summaries + 2 * TILES + tile, tile < TILES, float("-inf"))
    tokens = tl.load(summaries + 3 * TILES + tile, tile < TILES, 0.0).to(tl.int32, bitcast=True)
    top_p = tl.load(settings + 2)
    truncated = (tl.load(settings + 1) < VOCABULARY) | (top_p < 1) | (tl.load(settings + 3) > 0)
    maxima, row_max, inv_temperature, total = _load_row_summary(summaries, settings, TILES, BLOCK)
    bests += (maxima - row_max) * inv_temperature
    best_token = tl.min(tl.where(bests == tl.max(bests), tokens, _NO_TOKEN))
    if truncated & (tl.load(settings) > 0) & (total > 0):
        min_score, exp_sum = _top_k_and_min_p(
            scores, settings, tile_list, maxima, row_max, inv_temperature, total, VOCABULARY
        )
        best_scores = tl.load(scores + tokens, tokens < VOCABULARY, float("-inf")).to(tl.float32)
        score, rejected, searching = tl.load(scores + best_token).to(tl.float32), total < 0, total > 0
        while searching:
            if rejected | (score < min_score):  # A tile can win only if its best beats all the bests that are kept.
                threshold = tl.max(tl.where(_kept(best_scores, min_score, rejected), bests, float("-inf")))
                count = _list_tiles(tile_list, _kept(maxima, min_score, rejected) & (bests >= threshold))
                best_token = _gumbel_argmax(
                    scores, keys + 2 * row, tile_list, count, min_score, rejected, row_max, inv_temperature, VOCABULARY
                )
                score = tl.load(scores + best_token).to(tl.float32)
            searching = (top_p < 1) & (score < row_max)
            if searching:
                count = _list_tiles(tile_list, maxima > score)
                searching = (
                    _exp_sum(scores, tile_list, count, score, row_max, inv_temperature, VOCABULARY, False)
                    >= top_p * exp_sum
                )
            min_score, rejected = score, searching
    tl.store(drawn + row, tl.where(total > 0, best_token, -1))


@triton.jit
def _row_thresholds(
    scores, settings, summaries, thresholds, stride,
    VOCABULARY: tl.constexpr, TILES: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    scores, settings, summaries = scores + row * stride, settings + 4 * row, summaries + row * 5 * TILES
    tile_list = (summaries + 4 * TILES).to(tl.pointer_type(tl.int32))
    pdl_wait(PDL)
    maxima, row_max, inv_temperature, total = _load_row_summary(summaries, settings, TILES, BLOCK)
    min_score, top_p = tl.full((), _LOWEST, tl.float32), tl.load(settings + 2)
    if (tl.load(settings) > 0) & (total > 0):
        min_score, exp_sum = _top_k_and_min_p(
            scores, settings, tile_list, maxima, row_max, inv_temperature, total, VOCABULARY
        )
        if top_p < 1:
            min_weight = tl.maximum(top_p * exp_sum, 0.5)  # The maximum's own mass is 1.
            min_score, _ = _threshold(
                scores, tile_list, maxima, min_score, row_max, inv_temperature, min_weight, VOCABULARY
            )
    tl.store(thresholds + 2 * row, min_score)
    tl.store(thresholds + 2 * row + 1, row_max)


@triton.jit
def _warp(scores, settings, thresholds, out, stride, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """`thresholds` has the lowest score that each row keeps, and its highest."""
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    x, temperature = (
        tl.load(scores + row * stride + token, token < VOCABULARY).to(tl.float32),
        tl.load(settings + 4 * row),
    )
    tempered = tl.div_rn(x - tl.load(thresholds + 2 * row + 1), tl.maximum(temperature, _MIN_TEMPERATURE))
    tempered = tl.where(x < tl.load(thresholds + 2 * row), float("-inf"), tempered)
    tl.store(out + row * VOCABULARY + token, tl.where(temperature > 0, tempered, x), token < VOCABULARY)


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
    if not truncation:
        return sampling.warp(scores, settings, False)
    scores, settings, launch = row_major(scores), settings.contiguous(), pdl(scores.device)
    (rows, vocabulary), (summaries, sizes) = scores.shape, _summarise(scores, settings, None)
    thresholds, out = settings.new_empty(rows, 2), settings.new_empty(rows, vocabulary)
    _row_thresholds[(rows,)](scores, settings, summaries, thresholds, *sizes, num_warps=ROW_WARPS, **launch)
    _warp[rows, triton.cdiv(vocabulary, 2048)](scores, settings, thresholds, out, *sizes[:2], 2048, **launch)
    return out


@triton.jit
def _apply_bitmask(scores, bitmask, out, stride, words, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr):
    row, token = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = token < VOCABULARY
    allowed = (tl.load(bitmask + row * words + token // 32, in_bounds, 0) >> (token % 32) & 1) != 0
    x = tl.load(scores + row * stride + token, in_bounds).to(tl.float32)
    tl.store(out + row * VOCABULARY + token, tl.where(allowed, x, float("-inf")), in_bounds)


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
    request, in_bounds = row // POSITIONS, token < VOCABULARY
    x = tl.load(scores + row * stride + token, in_bounds).to(tl.float32)
    seen = tl.load(history + tl.load(rows + request).to(tl.int64) * history_stride + token, in_bounds)
    for position in tl.static_range(POSITIONS - 1):
        draft = tl.maximum(tl.load(drafts + request * (POSITIONS - 1) + position), 0)
        seen += tl.where((token == draft) & (position < row % POSITIONS), 2, 0)
    penalties += 3 * row
    repetition, presence, frequency = tl.load(penalties), tl.load(penalties + 1), tl.load(penalties + 2)
    x = tl.where(seen > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
    tl.store(out + row * VOCABULARY + token, x - frequency * (seen >> 1) - tl.where(seen > 1, presence, 0.0), in_bounds)


def penalise(scores: Tensor, history: Tensor, rows: Tensor, penalties: Tensor, drafts: Tensor | None) -> Tensor:
    scores, out = row_major(scores), scores.new_empty(scores.shape, dtype=torch.float32)
    drafts, vocabulary = None if drafts is None else drafts.contiguous(), scores.shape[1]
    _penalise[len(scores), triton.cdiv(vocabulary, 2048)](
        scores, history, rows.contiguous(), penalties.contiguous(), drafts, out, scores.stride(0), history.stride(0),
        vocabulary, len(scores) // len(rows), 2048,
    )  # fmt: skip
    return out
