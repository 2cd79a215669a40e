"""Rollback of recurrent state to the drafts that were accepted.

The KV cache is simply shortened. Recurrent state sums up every token. A backend that `commits_later` leaves it alone
while drafts are verified, and moves it on once the device knows how many were accepted.

For any other backend, the step saves the state first, and keeps the inputs of the layers. Where drafts are rejected,
the host has the saved state put back, and those layers alone run again on the accepted tokens.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from modeling.arrays import Array, cumsum_from_zero, padded, segment_indices
from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.layer import stateful_layers
from modeling.cache.block_table import BlockTable
from modeling.devices import Device
from modeling.engine.runner.batch_builder import BatchBuilder, BatchInputs
from modeling.engine.runner.cuda_graphs import CudaGraphs, GraphKey
from modeling.engine.step import StepPlan

SAVED_ROWS = 32
"""The state of so many rows can be saved, padding included. It is one of the sizes of a graph."""


class Verified(NamedTuple):
    """A step that verified drafts."""

    plan: StepPlan
    """The plan, padding included."""
    unsettled: dict[StatefulLayer[Any], Any]
    key: GraphKey | None
    """The key of the CUDA graph that was replayed, if one was. Then the inputs have the same addresses each time."""


class _Inputs(NamedTuple):
    batch: BatchInputs[Any]
    restored: Any
    """For each saved row: the row that it goes back to, or 0."""


class Rollback:
    """Leaves recurrent state after the accepted tokens of a verification."""

    def __init__(self, model: nn.Module, recurrent: Sequence[Tensor], builder: BatchBuilder, device: Device) -> None:
        self.graphs = CudaGraphs[None](device)
        self.last: Verified | None = None
        self._builder = builder
        recurrent_ids = {id(part) for part in recurrent}
        self._committing: list[StatefulLayer[Any]] = []
        self._repeating: list[StatefulLayer[Any]] = []
        self._recurrent: list[Tensor] = []
        """The state of the layers that run again."""
        for layer in stateful_layers(model):
            if parts := [part for part in layer.state.parts.values() if id(part) in recurrent_ids]:
                assert layer.binding
                if layer.binding.backend.commits_later(layer.binding.spec):
                    self._committing.append(layer)
                else:
                    self._repeating.append(layer)
                    self._recurrent += parts
        self._saved: list[Tensor] = []

    @property
    def commits_on_device(self) -> bool:
        """Then state also moves past accepted drafts that the host drops, such as those after an EOS."""
        return bool(self._committing)

    def fits(self, requests: int) -> bool:
        return not self._recurrent or requests < SAVED_ROWS

    def release(self) -> None:
        self.last, self._saved = None, []

    def save(self, batch: ForwardBatch) -> None:
        """Before the forward pass of a step that verifies drafts."""
        if not self._saved:
            self._saved = [part.new_empty(min(SAVED_ROWS, 2 * len(part)), *part.shape[1:]) for part in self._recurrent]
        for part, saved in zip(self._recurrent, self._saved, strict=True):
            torch.index_select(part, 0, batch.rows, out=saved[: len(batch.rows)])
        batch.unsettled.update(dict.fromkeys([*self._committing, *self._repeating]))

    def commit(self, unsettled: dict[StatefulLayer[Any], Any], accepted: Tensor) -> None:
        """After sampling. `accepted` counts each request's tokens, those of padding requests too."""
        for layer in self._committing:
            unsettled[layer](accepted)

    def restore(self, kept: Array, table: BlockTable, prompt_lens: Array) -> None:
        """Request i of the last step keeps its first `kept[i]` tokens. `prompt_lens` is by row."""
        if not self._recurrent:
            return
        assert self.last
        plan, _, key = self.last
        kept = padded(kept * (kept < plan.query_lens[: len(kept)]), len(plan.rows))
        if kept.any():
            again = _accepted_only(plan, kept, 2 * len(plan.rows) if key else 0)
            static = key is not None
            inputs = _Inputs(self._builder.inputs(again, table, static), plan.rows * (kept > 0))

            def make_batch(staged: _Inputs) -> ForwardBatch:
                return self._builder.batch(again, table, prompt_lens[again.rows], staged.batch, static)

            self.graphs.run(key, inputs, make_batch, self._run_again)
        self.last = None

    def _run_again(self, inputs: _Inputs, batch: ForwardBatch) -> None:
        assert self.last
        self._builder.update(inputs.batch, None)
        for part, saved in zip(self._recurrent, self._saved, strict=True):
            part.index_copy_(0, inputs.restored, saved[: len(inputs.restored)])
        for layer in self._repeating:
            layer.run(self.last.unsettled[layer], batch)


def _accepted_only(plan: StepPlan, kept: Array, requests: int) -> StepPlan:
    """The same tokens in the same places, of which all but the `kept` belong to padding requests.

    The padding is cut up further until there are `requests` in all.
    """
    request, offset = segment_indices(plan.query_lens)
    not_padding = offset < kept[request]
    opens = (offset == 0) | (offset == kept[request])
    opens[np.flatnonzero(~opens & ~not_padding)[: max(requests - opens.sum(), 0)]] = True
    starts = np.flatnonzero(opens)
    rows, first = (column[request[starts]] * not_padding[starts] for column in (plan.rows, plan.num_computed))
    return StepPlan(rows, rows, first, np.diff(starts, append=cumsum_from_zero(plan.query_lens)[-1]), 0, rows[:0])
