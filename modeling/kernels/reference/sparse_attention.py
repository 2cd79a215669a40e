"""MQA in which each query attends to its own set of cached vectors, each of which is both key and value."""

from typing import NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.attention import attend
from modeling.kernels.reference.indexer import Visible

GATHERED = 1 << 22
"""Queries are taken in slices, so that about this many gathered values exist at a time."""


class Window(NamedTuple):
    """Query t sees the min(positions[t] + 1, size) rows of `vectors` from `starts[t]` on."""

    vectors: Tensor
    starts: Tensor
    positions: Tensor
    size: int


class Entries(NamedTuple):
    """A query sees all its visible entries of `cache` [pages, page size, size], or the slots that were `selected`."""

    cache: Tensor
    visible: Visible
    selected: Tensor | None


def attend_sparse(
    q: Tensor, q_rope: Tensor | None, window: Window | None, entries: Entries | None, scale: float, sinks: Tensor | None
) -> Tensor:
    """One softmax over the window and the entries. q and the result are [tokens, heads, size].

    A vector may end in RoPE channels, which are multiplied with `q_rope` and are no part of the value.
    """
    sources = []
    if window:
        offset = torch.arange(window.size, device=q.device)
        sources.append((window.vectors, window.starts[:, None] + offset, offset <= window.positions[:, None]))
    if entries:
        cache, visible, selected = entries
        offset = torch.arange(visible.max_entries if selected is None else selected.shape[1], device=q.device)
        slots = visible.slots(slice(None), offset, cache.shape[1]) if selected is None else selected
        sources.append((cache.flatten(0, 1), slots, offset < visible.counts()))

    queries = q if q_rope is None else torch.cat([q, q_rope], -1)
    out = q.new_empty(q.shape)
    seen = torch.cat([mask for _, _, mask in sources], 1)
    step = max(GATHERED // (seen.shape[1] * queries.shape[2]), 1)
    for rows in (slice(first, first + step) for first in range(0, len(q), step)):
        keys = torch.cat([vectors[slots[rows].where(mask[rows], 0)] for vectors, slots, mask in sources], 1)
        keys = keys.masked_fill_(~seen[rows, :, None], 0)[:, :, None]
        values = keys[..., : q.shape[2]]
        out[rows] = attend(queries[rows, None], keys, values, seen[rows, None], scale, sinks=sinks)[:, 0]
    return out
