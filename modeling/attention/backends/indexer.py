"""The base of the DSA and compressed attention backends: the entries that a query sees, and top-k selection."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, padded
from modeling.attention import Backend, ForwardBatch, Plan, RotarySpec, copied, matched
from modeling.attention.backend import SpecT
from modeling.attention.specs.indexed import IndexerSpec, IndexQueries
from modeling.kernels.reference import indexer as indexer_kernels
from modeling.kernels.reference import norm_rope, sparse_attention
from modeling.kernels.reference.indexer import RUN, Visible
from modeling.kernels.reference.norm_rope import RopeParams
from modeling.kernels.reference.sparse_attention import Entries

NO_LIMIT = 1 << 30


def int32(values: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.int32))


class VisiblePlan(Plan):
    """The fields of `Visible`, and the runs in which queries are scored."""

    pages: Tensor = copied()
    starts: Tensor = copied()
    positions: Tensor = copied()
    ratio: int = matched()
    max_entries: int = matched()
    runs: Tensor | None = copied()

    def entries(self) -> Visible:
        return Visible(self.pages, self.starts, self.positions, self.ratio, self.max_entries)


def page_starts(batch: ForwardBatch) -> Tensor:
    """[tokens]: where each token's request starts in the block table."""
    return batch.table.starts if batch.decode else int32(np.repeat(batch.table.starts_host, batch.q_lens_host))


def plan_visible(batch: ForwardBatch, ratio: int, indexer: IndexerSpec | None, ahead: int = 0) -> VisiblePlan:
    """The device's positions may be `ahead` of the host's by so many tokens."""
    runs = None
    longest = int(batch.kv_lens_host.max()) + ahead
    if batch.static:
        longest = indexer.context if indexer else NO_LIMIT
    if indexer:
        cuts = np.union1d(cumsum_from_zero(batch.q_lens_host), np.arange(0, len(batch.positions), RUN))
        most = len(batch.q_lens_host) + len(batch.positions) // RUN
        size = most if batch.static and not batch.decode else len(cuts) - 1
        runs = int32(np.stack([padded(cuts[:-1], size), padded(np.diff(cuts), size)], 1))
    return VisiblePlan(batch.table.pages, page_starts(batch), batch.positions, ratio, longest // ratio, runs)


class IndexerBackend(Backend[SpecT]):
    """Runs on the torch definitions of its operations. A subclass replaces them with Triton kernels."""

    norm_rope = staticmethod(norm_rope.norm_rope)
    select_top_k = staticmethod(indexer_kernels.select_top_k)
    select_groups = staticmethod(indexer_kernels.select_groups)
    attend = staticmethod(sparse_attention.attend_sparse)

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def rope_params(self, rotary: RotarySpec, device: torch.device, inverse: bool = False) -> RopeParams:
        frequencies = tuple(-f for f in rotary.frequencies) if inverse else rotary.frequencies
        return RopeParams(self.constant(frequencies, device), rotary.mscale, rotary.adjacent, rotary.offset)

    def entries(
        self,
        cache: Tensor,
        visible: VisiblePlan,
        indexer: IndexerSpec | None,
        queries: IndexQueries | None,
        keys: Tensor | None,
    ) -> Entries:
        """The entries of `cache` that each query attends to. Nothing is scored while all of them would be selected."""
        seen = visible.entries()
        if indexer is None or visible.max_entries <= indexer.top_k:
            return Entries(cache, seen, None)
        assert queries and keys is not None and visible.runs is not None
        q = self.norm_rope(queries.q, visible.positions, self.rope_params(indexer.rotary, cache.device))
        return Entries(cache, seen, self.select_top_k(q, queries.weights, keys, seen, visible.runs, indexer.top_k))
