"""KV cache offload: a bank on the device for the most recently attended tokens of a cache in pinned host memory."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from modeling.hip.inputs import Cache

Fetch: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], None]
"""fetch(source, target, slots, rows) copies tokens between paged tensors, leaving out those whose row is negative."""


class Bank(NamedTuple):
    """The GPU's LRU cache of offloaded tokens. `used` and `counts` start at zero; the others may hold anything.

    The caller owns the tensors. A slot is in the bank while `table` names a row whose entry in `owners` is that slot.
    No method waits for the device.
    """

    keys: Tensor
    """[rows, 1, KV heads, size]"""
    values: Tensor
    table: Tensor
    """[slots] int32"""
    owners: Tensor
    """[rows + 1] int32. The last entry, here and in `used`, takes the writes that are to have no effect."""
    used: Tensor
    """[rows + 1] int32: the step that last attended to each row."""
    counts: Tensor
    """[3] int64: the steps so far, the tokens that they attended to, and how many of those were in the bank."""

    def forget(self, slots: Tensor) -> None:
        """Drop `slots` from the bank. Call this for every slot that is written."""
        self.table.index_fill_(0, slots.long(), -1)

    def find(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """A row for each slot, and whether that row holds it."""
        rows = self.table[slots]
        return rows, (rows >= 0) & (self.owners[rows.clamp(min=0)] == slots)

    def admit(self, cache: Cache, slots: Tensor, counted: Tensor, fetch: Fetch) -> None:
        """Bring `slots`, which may repeat, into the least recently used rows. What does not fit stays on the host."""
        scratch_row = len(self.keys)
        rows, hit = self.find(slots)
        self.counts.add_(torch.stack([counted.new_ones((), dtype=torch.int64), counted.sum(), (hit & counted).sum()]))
        now = self.counts[0].int().expand(len(slots))
        self.used.scatter_(0, rows.where(hit, scratch_row).long(), now)

        # Of the entries that miss the same slot, the one whose stamp stays in the table fetches it.
        stamps = torch.arange(-len(slots), 0, dtype=torch.int32, device=slots.device)
        self.table.scatter_(0, slots, rows.where(hit, stamps))
        missing = self.table[slots] == stamps
        order = missing.cumsum(0) - 1
        oldest = self.used[:scratch_row].argsort(stable=True)[order.clamp(0, scratch_row - 1)]
        admitted = missing & (order < scratch_row) & (self.used[oldest] < now)
        targets, rows = oldest.where(admitted, scratch_row), oldest.where(admitted, -1).int()
        self.owners.scatter_(0, targets, slots.int())
        self.used.scatter_(0, targets, now)
        self.table.scatter_reduce_(0, slots, rows, "amax")
        fetch(cache.keys, self.keys, slots, rows)
        fetch(cache.values, self.values, slots, rows)


def stage_prompts(cache: Cache, blocks: Tensor, fetch: Fetch) -> tuple[Cache, Tensor]:
    """A temporary copy on the device of all that these blocks may read, and the blocks that address it.

    A prompt reads most of its tokens many times over. `blocks` is on the host, and the result on the device.
    """
    size, device = cache.keys.shape[1], cache.pages.device
    starts, request = blocks[:, 3].long().unique(return_inverse=True)
    needed = (blocks[:, 1] + blocks[:, 2] + size - 1).long() // size
    counts = torch.zeros_like(starts).scatter_reduce_(0, request, needed, "amax")
    offsets, total = counts.cumsum(0) - counts, int(counts.sum())
    entries = (starts - offsets).repeat_interleave(counts) + torch.arange(total)
    moved = blocks.select_scatter(offsets[request].int(), 1, 3)

    pages = cache.pages[entries.to(device, non_blocking=True)].long()
    slots = (pages[:, None] * size + torch.arange(size, device=device)).flatten()
    rows = torch.arange(len(slots), dtype=torch.int32, device=device)
    keys, values = (part.new_empty(total, *part.shape[1:], device=device) for part in cache[:2])
    fetch(cache.keys, keys, slots, rows)
    fetch(cache.values, values, slots, rows)
    return Cache(keys, values, rows[:total]), moved.to(device, non_blocking=True)
