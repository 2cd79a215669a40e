"""Sorts pairs by expert, for the grouped GEMMs. A pair is one token with one of its experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import INTERPRETED, pdl, pdl_wait, pow2

SORT_BLOCK = 2048
FEW_PAIRS = 16 if INTERPRETED else 256
"""Up to this many pairs, each finds its sorted place by itself, which saves a kernel."""


@triton.jit(do_not_specialize=["pairs"])
def _sort(ids, order, counts, pairs, BLOCK: tl.constexpr, PDL: tl.constexpr):
    """One program an expert: it counts the pairs of earlier experts, and lists this expert's after them."""
    expert, step = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        earlier += (tl.load(ids + start + step, start + step < pairs, expert) < expert).to(tl.int32)
    first, count = tl.sum(earlier), 0
    for start in range(0, pairs, BLOCK):
        matches = (tl.load(ids + start + step, start + step < pairs, -1) == expert).to(tl.int32)
        tl.store(order + first + count + tl.cumsum(matches, 0) - 1, start + step, matches > 0)
        count += tl.sum(matches)
    tl.store(counts + expert, count)


def sort_pairs(ids: Tensor, experts: int) -> tuple[Tensor, Tensor]:
    """The pairs in the order of their experts, and how many each expert has."""
    order, counts = ids.new_empty(ids.numel(), dtype=torch.int32), ids.new_empty(experts, dtype=torch.int32)
    _sort[(experts,)](ids, order, counts, ids.numel(), SORT_BLOCK, num_warps=8, **pdl(ids.device))
    return order, counts


@triton.jit
def find_tile(count, tile, size):
    """The expert of a tile of `size` rows, and the first and the end of its rows, from each expert's `count`."""
    tiles = tl.cdiv(count, size)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    first = tl.sum(tl.where(passed, count - tiles * size, 0)) + tile * size
    return expert, first, tl.sum(tl.where(tl.arange(0, count.shape[0]) <= expert, count, 0))


@triton.jit(do_not_specialize=["tile_count", "tile_size"])
def _permute(
    x, ids, counts, rows, order, tiles, tile_count, tile_size,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One program a pair. The first ones also describe a tile each."""
    program, channel = tl.program_id(0), tl.arange(0, BLOCK)
    pdl_wait(PDL)
    pair = program if counts is None else tl.load(order + program)
    values = tl.load(x + (pair // TOP_K).to(tl.int64) * SIZE + channel, channel < SIZE)
    if counts is None:
        other = tl.arange(0, BLOCK_P)
        not_padding = other < tl.num_programs(0)
        chosen, pair_expert = tl.load(ids + other, not_padding, 0).to(tl.int32), tl.load(ids + pair)
        offs = tl.sum((not_padding & ((chosen < pair_expert) | (chosen == pair_expert) & (other < pair))).to(tl.int32))
        tl.store(order + offs, pair)
        count = tl.histogram(chosen, BLOCK_E) - tl.where(tl.arange(0, BLOCK_E) == 0, BLOCK_P - tl.num_programs(0), 0)
    else:
        offs, count = program, tl.load(counts + tl.arange(0, BLOCK_E), tl.arange(0, BLOCK_E) < EXPERTS, 0)
    tl.store(rows + offs.to(tl.int64) * SIZE + channel, values, channel < SIZE)
    if program < tile_count:
        expert, first, end = find_tile(count, program, tile_size)
        tl.store(tiles + 3 * program, expert)
        tl.store(tiles + 3 * program + 1, first)
        tl.store(tiles + 3 * program + 2, end)


def max_tiles(pairs: int, experts: int, size: int) -> int:
    used = min(experts, pairs)
    return used + (pairs - used) // size


def permute(x: Tensor, ids: Tensor, experts: int, tile_size: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each pair's token, sorted by expert; the pair of each such row; and the tiles that cover the rows.

    A tile is an expert, and the first and the end of that expert's rows from this tile on. Spare tiles have none.
    """
    pairs, size = ids.numel(), x.shape[1]
    order, counts = sort_pairs(ids, experts) if pairs > FEW_PAIRS else (ids.new_empty(pairs, dtype=torch.int32), None)
    rows, tiles = x.new_empty(pairs, size), order.new_empty(max_tiles(pairs, experts, tile_size), 3)
    _permute[(pairs,)](
        x, ids, counts, rows, order, tiles, len(tiles), tile_size, experts, pairs // len(x), size,
        pow2(experts, 32), FEW_PAIRS, pow2(size), **pdl(x.device),
    )  # fmt: skip
    return rows, order, tiles
