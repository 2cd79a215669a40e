"""Double Sparsity: tokens are ranked by the heavy channels of their keys, and the best are attended exactly.

G KV heads, H query heads on each, R heavy channels, D head size.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.attention import gather, store

ANCHORS = 16
"""Heads that share tokens count each score from their best one among so many first and last tokens.

Those tokens tend to hold most of a head's attention, so this puts the heads on one scale without a second pass.
"""


class Queries(NamedTuple):
    """The queries of a sparse decode step. `listed` has an int32 row of (token, length, page start) for each.

    Token p of a request lies in the page `pages[page start + p // page size]`. A row with a length of 0 is skipped.
    Kernels cut a query's selection into `splits` (split-KV). `spans` has a row for each of the step's tokens: its
    query's number times `splits`, and `splits`, or 0 if it is skipped.
    """

    q: Tensor
    listed: Tensor
    pages: Tensor
    spans: Tensor
    splits: int
    scale: float
    soft_cap: float | None
    slopes: Tensor | None

    def slots(self, start: int, positions: Tensor, page: int) -> Tensor:
        return self.pages[start + positions // page].long() * page + positions % page

    def scores(self, dots: Tensor, distances: Tensor) -> Tensor:
        """Scale, soft cap and ALiBi, applied to dot products [heads, keys]."""
        scores = dots * self.scale
        if self.soft_cap:
            scores = self.soft_cap * torch.tanh(scores / self.soft_cap)
        return scores if self.slopes is None else scores - self.slopes[:, None] * distances


def store_labels(keys: Tensor, labels: Tensor, channels: Tensor, slots: Tensor) -> None:
    """Copy the `channels` [G, R] of the keys at `slots` to `labels` [pages, page size, G, R]."""
    stored = gather(keys, slots.long(), keys.dtype)
    store(labels, slots.long(), stored.gather(2, channels.expand(len(slots), -1, -1)))


def select_top_k(queries: Queries, labels: Tensor, channels: Tensor, count: int, shared: bool) -> Tensor:
    """The positions of the `count` best tokens, rising: [queries, G * H, count], or [queries, G, count] if `shared`.

    Ties go to the earliest. A query that sees fewer tokens takes them all, and the rest of its rows means nothing.
    """
    q = queries.q
    pages, page, kv_heads, _ = labels.shape
    shape = (len(queries.listed), kv_heads if shared else q.shape[1], min(count, pages * page))
    selected = queries.listed.new_zeros(shape)
    for selection, (token, length, start) in zip(selected, queries.listed.tolist(), strict=True):
        if not length:
            continue
        positions = torch.arange(length, device=q.device)
        grouped = q[token].float().unflatten(0, (kv_heads, -1))
        seen = gather(labels, queries.slots(start, positions, page), torch.float32).permute(1, 2, 0)
        dots = grouped.gather(2, channels[:, None].expand(-1, grouped.shape[1], -1)) @ seen
        scores = queries.scores(dots.flatten(0, 1), length - 1 - positions)
        if shared:
            anchor = scores[:, :ANCHORS].amax(1).maximum(scores[:, -ANCHORS:].amax(1))
            scores = (scores - anchor[:, None]).unflatten(0, (kv_heads, -1)).amax(1)
        selection[:, :length] = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    return selected


def attend_selected(
    queries: Queries, keys: Tensor, values: Tensor, selected: Tensor, sinks: Tensor | None, out: Tensor
) -> None:
    """Write the attention of each query over its selection to its row of `out` [tokens, G * H, value size]."""
    (_, heads, size), (_, page, kv_heads, _) = queries.q.shape, keys.shape
    lists = selected.shape[1]
    kv_head = torch.arange(lists, device=out.device)[:, None] // (lists // kv_heads)
    for selection, (token, length, start) in zip(selected, queries.listed.tolist(), strict=True):
        if not length:
            continue
        positions = selection[:, :length].long()
        slots = queries.slots(start, positions, page)
        k, v = (part[slots // page, slots % page, kv_head].float() for part in (keys, values))
        dots = queries.q[token].float().view(lists, -1, size) @ k.mT
        scores = queries.scores(dots.flatten(0, 1), length - 1 - positions.repeat_interleave(heads // lists, 0))
        if sinks is not None:
            scores = torch.cat([scores, sinks.float()[:, None]], 1)
        out[token] = (scores.softmax(1)[:, : k.shape[1]].unflatten(0, (lists, -1)) @ v).flatten(0, 1)
