"""What the backends of indexed and compressed layers share: which entries each query sees, and which it picks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, running_total
from modeling.attention import Backend, ForwardBatch, Plan, RotarySpec, copied, matched
from modeling.attention.backend import SpecT
from modeling.attention.backends.constants import Constants
from modeling.attention.indexed import IndexerSpec, IndexQueries
from modeling.kernels.reference import picking, sparse, turn
from modeling.kernels.reference.picking import RUN, Visible
from modeling.kernels.reference.sparse import Entries
from modeling.kernels.reference.turn import Turn

NO_LIMIT = 1 << 30


def int32(values: Array) -> Tensor:
    return torch.from_numpy(np.ascontiguousarray(values, np.int32))


class Sight(Plan):
    """The fields of `Visible`, and the runs in which queries are scored."""

    pages: Tensor = copied()
    starts: Tensor = copied()
    positions: Tensor = copied()
    ratio: int = matched()
    most: int = matched()
    runs: Tensor | None = copied()


def plan_sight(batch: ForwardBatch, ratio: int, indexer: IndexerSpec | None) -> Sight:
    runs, longest = None, int(batch.kv_lens_host.max())
    if batch.static:
        longest = indexer.context if indexer else NO_LIMIT
    if indexer:
        cuts = np.union1d(running_total(batch.q_lens_host), np.arange(0, len(batch.positions), RUN))
        runs = int32(np.stack([cuts[:-1], np.diff(cuts)], 1))
    starts = batch.table.starts if batch.decode else int32(np.repeat(batch.table.starts_host, batch.q_lens_host))
    return Sight(
        pages=batch.table.pages, starts=starts, positions=batch.positions, ratio=ratio, most=longest // ratio, runs=runs
    )


class PickingBackend(Backend[SpecT]):
    """Runs on the torch definitions of its operations. A subclass puts their twins in their place."""

    turn = staticmethod(turn.turn)
    pick = staticmethod(picking.pick)
    attend = staticmethod(sparse.attend_sparse)

    def __init__(self) -> None:
        self._constants = Constants()

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def turning(self, rotary: RotarySpec, device: torch.device, back: bool = False) -> Turn:
        frequencies = tuple(-f for f in rotary.frequencies) if back else rotary.frequencies
        return Turn(self._constants(frequencies, device), rotary.amplitude, rotary.adjacent, rotary.offset)

    def entries(
        self, part: Tensor, sight: Sight, indexer: IndexerSpec | None, queries: IndexQueries | None, keys: Tensor | None
    ) -> Entries:
        """The entries of `part` that each query attends to. Nothing is scored while all of them would be picked."""
        visible = Visible(sight.pages, sight.starts, sight.positions, sight.ratio, sight.most)
        if indexer is None or sight.most <= indexer.picks:
            return Entries(part, visible, None)
        assert queries and keys is not None and sight.runs is not None
        q = self.turn(queries.q, sight.positions, self.turning(indexer.rotary, part.device))
        return Entries(part, visible, self.pick(q, queries.weights, keys, visible, sight.runs, indexer.picks))
