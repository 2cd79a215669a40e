"""The base of drafters whose network has a KV cache of its own."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from modeling.arrays import Array, ceil_div
from modeling.cache.manager import CacheManager
from modeling.engine.runner.batch_builder import BatchBuilder
from modeling.engine.speculation.network import Network, NetworkDrafter
from modeling.engine.step import StepPlan
from modeling.speculation import DraftRequest, Drafts


def prefill_plan(rows: Array, first: Array, counts: Array) -> StepPlan:
    return StepPlan(rows, rows, first, counts, 0, rows[:0])


def decode_plan(rows: Array, first: Array, counts: Array) -> StepPlan:
    return StepPlan(rows, rows, first, counts, len(rows), rows[:0], verify_width=int(counts.max()))


class CachedDrafter(NetworkDrafter):
    """Its KV cache catches up with a request only when drafts are wanted. One that does not fit there gets none."""

    shift = 0
    """The network has so many positions fewer than the request has tokens."""
    spare_tokens = 0
    """The positions that a round takes beyond those of its drafts."""

    def __init__(self, network: Network) -> None:
        super().__init__(network)
        self.reset()
        self._builder: BatchBuilder = BatchBuilder(self._cache.table, network.device.torch)

    def reset(self) -> None:
        layout = self.network.layout
        self._cache = CacheManager(layout, self.network.context, lambda *_: None)
        self._rows: dict[int, int] = {}
        # By its own rows: the request's key, the true tokens that are computed, and the pages that it may come to need.
        self._keys, self._computed, self._reserved = np.zeros((3, layout.requests + 1), np.int64)
        self._up_to_date: set[int] = set()
        """The keys that the last call drafted for. They have computed whatever was accepted before its drafts."""

    def release(self, key: int, output: Array) -> None:
        self._up_to_date.discard(key)
        if row := self._rows.pop(key, 0):
            self._cache.close(row)
            self._reserved[row] = 0

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        return self._draft(requests, np.array([self._row(request) for request in requests]), None)

    def propose_ahead(self, requests: Sequence[DraftRequest], pending: Array) -> Drafts:
        """It computes all tokens of the verification, and goes on from the last accepted one."""
        rows = [
            self._rows[request.key] if request.key in self._up_to_date and self._fits_in_cache(request, count) else 0
            for request, count in zip(requests, pending.tolist(), strict=True)
        ]
        return self._draft(requests, np.array(rows), pending)

    @abstractmethod
    def _prefill(self, plan: StepPlan) -> bool:
        """Compute true tokens without drafting. Like the next two, it returns whether the pages sufficed."""

    @abstractmethod
    def _draft_after(self, rows: Array, ends: Array, counts: Array) -> bool:
        """Compute the few positions that `rows` lack up to `ends`, and leave so many drafts in `_drafts`."""

    @abstractmethod
    def _draft_ahead(self, rows: Array, ends: Array, counts: Array, pending: Array) -> bool:
        """The same, where `ends` are computed and a verification in flight has added the next `pending` positions."""

    def _fits_in_cache(self, request: DraftRequest, pending: int = 0) -> bool:
        return 0 < request.limit <= self.network.context - len(request.tokens) - pending - self.spare_tokens

    def _row(self, request: DraftRequest) -> int:
        """The request's row here, with its tokens brought up to date, or 0."""
        cache, tokens = self._cache, request.tokens[self.shift :]
        if not self._fits_in_cache(request):
            return 0
        if request.key not in self._rows:
            length = min(request.max_length - 1 + self.spare_tokens, self.network.context)
            pages = ceil_div(length, cache.page_size)
            nothing = cache.match(None, tokens[:0])
            fits = self._reserved.sum() + pages <= cache.layout.pages
            if not fits or (row := cache.open(None, tokens[:0], length, nothing, sharing=False)) is None:
                return 0
            self._rows[request.key], self._keys[row] = row, request.key
            self._computed[row], self._reserved[row] = 0, pages
        row = self._rows[request.key]
        if (first := self._computed[row]) >= len(tokens):  # It has just drafted for these very tokens.
            return 0
        cache.table.tokens_of(row, first, len(tokens))[:] = tokens[first:]
        return row

    def _draft(self, requests: Sequence[DraftRequest], every_row: Array, pending: Array | None) -> Drafts:
        counts = np.array([request.limit for request in requests]) * (every_row > 0)
        indices = np.flatnonzero(counts)
        rows, ends = every_row[indices], np.array([len(request.tokens) - self.shift for request in requests])[indices]
        self._up_to_date = set(self._keys[rows].tolist())
        if len(rows):
            if pending is None:
                done = self._catch_up(rows, ends, counts.max() + 1) and self._draft_after(rows, ends, counts[indices])
            else:
                self._computed_up_to(rows, ends)
                done = self._draft_ahead(rows, ends, counts[indices], pending[indices])
            if not done:  # Its window layers have run out of pages.
                self.reset()
                counts[:] = 0
        return self._drafts_of(every_row, counts)

    def _catch_up(self, rows: Array, ends: Array, max_backlog: int) -> bool:
        """Chunked prefill, until each row lacks from 1 to `max_backlog` positions."""
        while (too_far_behind := (backlog := ends - self._computed[rows]) > max_backlog).any():
            counts = np.diff(((backlog - 1) * too_far_behind).cumsum().clip(max=self.network.chunk_tokens), prepend=0)
            chunk_rows, counts = rows[counts > 0], counts[counts > 0]
            if self._cache.windows:
                room = self._cache.max_allocatable_len(chunk_rows[0]) - self._computed[chunk_rows[0]]
                chunk_rows, counts = chunk_rows[:1], np.minimum(counts[:1], room)
            if not (counts[0] and self._prefill(prefill_plan(chunk_rows, self._computed[chunk_rows], counts))):
                return False
            self._computed_up_to(chunk_rows, self._computed[chunk_rows] + counts)
        return True

    def _computed_up_to(self, rows: Array, ends: Array) -> None:
        self._computed[rows] = ends
        self._cache.free_unneeded_pages(rows, ends)
