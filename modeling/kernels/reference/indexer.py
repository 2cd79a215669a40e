"""The DSA indexer: each query's top-k entries, by a weighted sum of rectified dot products."""

from typing import NamedTuple

import torch
from torch import Tensor

RUN = 64
"""Queries are scored in runs: int32 rows of (token, count). A run crosses no request, and no multiple of this."""


class Visible(NamedTuple):
    """Query t sees its request's first (positions[t] + 1) // ratio entries, and at most `max_entries`.

    With P entries in a page, entry e lies in the page `pages[starts[t] + e // P]`.
    """

    pages: Tensor
    starts: Tensor
    positions: Tensor
    ratio: int
    max_entries: int

    def counts(self) -> Tensor:
        """[tokens, 1]: how many entries each query sees."""
        return (self.positions[:, None] + 1) // self.ratio

    def slots(self, tokens: int | slice, entries: Tensor, page: int) -> Tensor:
        """Where the `entries` of these queries lie. For one that is not visible the slot means nothing."""
        entries = entries.where(entries < self.counts()[tokens], 0)
        return self.pages[self.starts[tokens, None] + entries // page] * page + entries % page


class GroupTable(NamedTuple):
    """A block table for each query, whose pages are groups of tokens: its top-k complete groups, then its open one."""

    pages: Tensor
    """[tokens, k + 1]: the groups' slots."""
    positions: Tensor
    """[tokens]: where in its table the last token lies that each query sees."""

    @classmethod
    def empty(cls, positions: Tensor, top_k: int) -> "GroupTable":
        return cls(positions.new_empty(len(positions), top_k + 1), torch.empty_like(positions))


def select_top_k(q: Tensor, weights: Tensor | None, keys: Tensor, visible: Visible, runs: Tensor, count: int) -> Tensor:
    """The slots of each query's `count` best entries, earliest first: [tokens, count]. Ties go to the earliest.

    q: [tokens, heads, size]; weights: [tokens, heads], or None for ones; keys: [pages, page size, size]. A query that
    sees fewer entries takes them all, and the rest of its row means nothing.
    """
    entries = torch.arange(visible.max_entries, device=q.device)
    counts = visible.counts()
    selected = entries[:count].repeat(len(q), 1)
    seen = counts[:, 0].tolist()
    for token, length in runs.tolist():
        run, last = slice(token, token + length), token + length - 1
        if seen[last] > count:
            gathered = keys.flatten(0, 1)[visible.slots(last, entries[: seen[last]], keys.shape[1])]
            by_head = (q[run].float() @ gathered.float().T).relu_()
            scores = by_head.sum(1) if weights is None else (weights[run, None].float() @ by_head)[:, 0]
            scores.masked_fill_(entries[: seen[last]] >= counts[run], -torch.inf)
            selected[run] = scores.argsort(dim=1, descending=True, stable=True)[:, :count].sort().values
    return visible.slots(slice(None), selected, keys.shape[1]).int()


def select_groups(
    q: Tensor, weights: Tensor | None, keys: Tensor, visible: Visible, runs: Tensor, out: GroupTable
) -> None:
    """As `select_top_k`, where each entry stands for a group of `visible.ratio` tokens. It fills `out`."""
    count, page, ratio, positions = out.pages.shape[1] - 1, keys.shape[1], visible.ratio, visible.positions
    selected = select_top_k(q, weights, keys, visible, runs, count)
    out.pages[:, : selected.shape[1]] = selected
    taken, own = visible.counts().clamp(max=count), positions[:, None] // ratio
    out.pages.scatter_(1, taken.long(), visible.pages[visible.starts[:, None] + own // page] * page + own % page)
    out.positions.copy_(taken[:, 0] * ratio + (positions + 1) % ratio - 1)
