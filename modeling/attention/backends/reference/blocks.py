"""Cuts a ragged batch into a few padded blocks of like shape, so that attention is a few batched products."""

from typing import NamedTuple

import numpy as np
import torch

from modeling.arrays import Array, ceil_div, cumsum_from_zero, segment_indices, upload
from modeling.attention import ForwardBatch, PageTable

QUERY_TILE = 256
BLOCK_KEYS = 1 << 12
"""Tiles join a block until it gathers this many keys, which keeps the gathered copy near the processor's cache."""


class Block(NamedTuple):
    """N tiles, each of Q queries of one request and the K keys that they may see.

    Padding repeats a tile's last query or key, so nothing unwritten is ever read.
    """

    tokens: torch.Tensor
    """[N, Q]: indices into the step's tokens."""
    slots: torch.Tensor
    """[N, K]"""
    q_positions: torch.Tensor
    """[N, Q, 1]"""
    k_positions: torch.Tensor
    """[N, 1, K]: padding lies past every query."""
    last_keys: torch.Tensor | None = None
    """[N, Q, 1]: the last position that each query sees, where some see past their own."""

    def visible(self, window: int | None) -> torch.Tensor:
        """[N, Q, K]"""
        causal = self.k_positions <= (self.q_positions if self.last_keys is None else self.last_keys)
        return causal if window is None else causal & (self.k_positions > self.q_positions - window)


def cut_into_tokens(
    batch: ForwardBatch, table: PageTable, window: int | None, last: Array | None = None
) -> list[Block]:
    """A block for each token, with exactly its keys. Its shapes, and so its bits, do not depend on the batch."""
    blocks: list[Block] = []
    tokens = torch.arange(len(batch.positions), device=batch.device)[None]
    for request, (new, length) in enumerate(zip(batch.q_lens_host.tolist(), batch.kv_lens_host.tolist(), strict=True)):
        positions = np.arange(max(length - new - window + 1, 0) if window else 0, length)[None]
        slots = upload(table.slots_host(np.array(request), positions), batch.device)
        indices = upload(positions, batch.device)[None]
        for end in range(positions.size - new + 1, positions.size + 1):
            token = len(blocks)
            stop = end if last is None else int(last[token] - positions[0, 0]) + 1
            keys = slice(max(end - window, 0) if window else 0, stop)
            q_position, last_key = indices[..., end - 1 : end], indices[..., stop - 1 : stop]
            blocks.append(Block(tokens[:, token : token + 1], slots[:, keys], q_position, indices[..., keys], last_key))
    return blocks


def cut_into_blocks(
    batch: ForwardBatch, table: PageTable, window: int | None, last: Array | None = None
) -> list[Block]:
    """`last` is the batch's `last_visible`, for a step with bidirectional blocks."""
    q_lens, kv_lens = batch.q_lens_host, batch.kv_lens_host
    request, tile = segment_indices(ceil_div(q_lens, QUERY_TILE))
    token = cumsum_from_zero(q_lens)[request] + tile * QUERY_TILE
    count = np.minimum(q_lens[request] - tile * QUERY_TILE, QUERY_TILE)
    position = (kv_lens - q_lens)[request] + tile * QUERY_TILE
    first_key = table.first_keys(request, position, window)
    keys = (position + count if last is None else last[token + count - 1] + 1) - first_key

    def block(tiles: Array) -> Block:
        query = np.minimum(np.arange(count[tiles].max()), count[tiles, None] - 1)
        k_positions = first_key[tiles, None] + np.arange(keys[tiles].max())
        stored = np.minimum(k_positions, (first_key + keys)[tiles, None] - 1)
        fields = (
            token[tiles, None] + query,
            table.slots_host(request[tiles, None], stored),
            (position[tiles, None] + query)[:, :, None],
            k_positions[:, None, :],
            *(() if last is None else (last[token[tiles, None] + query][:, :, None],)),
        )
        return Block(*(upload(field, batch.device) for field in fields))

    height = np.ceil(2 * np.log2(count))
    order = np.lexsort((-keys, height))
    blocks = []
    for alike in np.split(order, np.flatnonzero(np.diff(height[order])) + 1):
        while len(alike):
            size = max(BLOCK_KEYS // int(keys[alike[0]]), 1)
            blocks.append(block(alike[:size]))
            alike = alike[size:]
    return blocks
