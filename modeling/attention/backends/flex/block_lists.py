"""From a step's requests to FlexAttention's block lists: which blocks of the KV pool each tile of queries reads.

N tiles of Q queries of one request each, S splits of a tile's keys, and at most W blocks of keys a tile.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import ceil_div, cumsum_from_zero, segment_indices
from modeling.attention import AttentionSpec, ForwardBatch, Plan, copied, matched
from modeling.attention.backends.flex.mods import Mod, Mods, evaluate

BLOCK = 64
"""The keys in a block. A page is a whole number of blocks."""


class Tiles(Plan):
    queries: Tensor = copied()
    """[4, N, Q]: each query's index in the step, its position, its last key, and the start of its page list.

    Padding repeats a tile's last query.
    """
    places: Tensor = copied()
    """[tokens, S]: where each token lies among the N * S * Q queries of the `BlockLists`."""
    pages: Tensor = copied()
    page_size: int = matched()
    splits: int = matched()
    width: int = matched()
    """W, a multiple of S."""


class BlockLists(NamedTuple):
    """One row for each split of each tile. Every query sees every key of a full block, which so needs no mask."""

    tokens: Tensor
    positions: Tensor
    last_keys: Tensor
    """These three are [N * S, Q]."""
    partial_counts: Tensor
    partial_blocks: Tensor
    full_counts: Tensor
    full_blocks: Tensor


def plan_tiles(spec: AttentionSpec, batch: ForwardBatch, tile: int, splits: int) -> Tiles:
    """`tile` is Q. There are at least two tokens, tiles and blocks a split: torch compiles sizes of 1 apart."""
    table, q_lens = batch.table_for(spec.lifetime), batch.q_lens_host
    request, index = segment_indices(ceil_div(q_lens, tile))
    offsets = index[:, None] * tile + np.arange(tile)
    places = np.flatnonzero(offsets < q_lens[request, None])
    offsets = np.minimum(offsets, q_lens[request, None] - 1)
    tokens = cumsum_from_zero(q_lens)[request, None] + offsets
    positions = (batch.kv_lens_host - q_lens)[request, None] + offsets
    last = batch.last_visible()[tokens] if spec.bidirectional and batch.images.blocks_host is not None else positions
    queries = np.stack(np.broadcast_arrays(tokens, positions, last, table.starts_host[request, None]))
    longest = (table.max_pages or len(table.pages)) * table.page_size if batch.static else int(last.max()) + 1
    places = ((places // tile * splits)[:, None] + np.arange(splits)) * tile + (places % tile)[:, None]
    return Tiles(
        queries=torch.from_numpy(queries.repeat(2 if len(request) == 1 else 1, 1).astype(np.int32)),
        places=torch.from_numpy(places.repeat(2 if len(places) == 1 else 1, 0)),
        pages=table.pages,
        page_size=table.page_size,
        splits=splits,
        width=max(ceil_div(longest, BLOCK * splits), 2) * splits,
    )


def mask_by_block(mask: Mod, heads: int, positions: Tensor, last_keys: Tensor, firsts: Tensor) -> tuple[Tensor, Tensor]:
    """[N, W]: whether `mask` holds anywhere, and everywhere, in the blocks that start at the positions `firsts` [W]."""
    keys = (firsts[:, None] + torch.arange(BLOCK, dtype=firsts.dtype, device=firsts.device)).flatten()
    visible = evaluate(mask, heads, positions, keys.minimum(last_keys[:, -1:])).unflatten(-1, (-1, BLOCK))
    return visible.any(-1).any(2).any(1), visible.all(-1).all(2).all(1)


def _deal(chosen: Tensor, blocks: Tensor, splits: int) -> tuple[Tensor, Tensor]:
    """Deal the `chosen` of `blocks` [N, W] to the splits in turn. Returns counts and lists, as a BlockMask has them."""
    tiles, width = blocks.shape
    ranks = chosen.cumsum(1)
    listed = blocks.new_zeros(tiles, width + 1).scatter_(1, ranks * chosen, blocks)[:, 1:]
    counts = (ranks[:, -1:] + torch.arange(splits - 1, -1, -1, device=blocks.device)) // splits
    lists = listed.unflatten(1, (-1, splits)).transpose(1, 2).clone(memory_format=torch.contiguous_format)
    return counts.int().view(-1, 1, 1), lists.view(tiles * splits, 1, 1, -1)


def list_blocks(
    tiles: Tiles, window: int | None, mods: Mods, by_block: Callable[..., tuple[Tensor, Tensor]]
) -> BlockLists:
    """On the device, so that a CUDA graph follows the block table. `by_block` is `mask_by_block`, compiled."""
    tokens, positions, last_keys, starts = tiles.queries
    firsts = torch.arange(0, tiles.width * BLOCK, BLOCK, dtype=torch.int32, device=tokens.device)
    needed, full = firsts <= last_keys[:, -1:], firsts + (BLOCK - 1) <= last_keys[:, :1]
    if window:
        needed &= firsts + (BLOCK - 1) > positions[:, :1] - window
        full &= firsts > positions[:, -1:] - window
    if mods.mask:
        anywhere, everywhere = by_block(mods.mask, mods.mask_heads, positions.clone(), last_keys.clone(), firsts)
        needed, full = needed & anywhere, full & everywhere
    pages = tiles.pages[(starts[:, :1] + firsts // tiles.page_size) * needed]
    blocks = pages * (tiles.page_size // BLOCK) + firsts % tiles.page_size // BLOCK
    tokens, positions, last_keys = (x.repeat_interleave(tiles.splits, 0) for x in (tokens, positions, last_keys))
    return BlockLists(
        tokens, positions, last_keys, *_deal(needed & ~full, blocks, tiles.splits), *_deal(full, blocks, tiles.splits)
    )
