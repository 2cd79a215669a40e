"""Qwen Sparse Attention (QSA), on top of a backend's dense attention.

The indexer gives each query a block table of its own, whose pages are groups. Over that, attention is dense.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import cumsum_from_zero, padded
from modeling.attention import AttentionSpec, Capture, ForwardBatch, LayerState, Plan, copied
from modeling.attention.backend import MAX_DRAFTS
from modeling.attention.backends.indexer import IndexerBackend, VisiblePlan, plan_visible
from modeling.attention.backends.variants import OnDense
from modeling.attention.specs.qsa import QSAInputs, QSASpec
from modeling.kernels.reference import index_keys
from modeling.kernels.reference.index_keys import IndexCache, IndexPositions
from modeling.kernels.reference.indexer import GroupTable


class SelectionPlan(Plan):
    """Each layer fills `pages` and `positions`, which are a `GroupTable`, and attends over them by `dense`."""

    visible: VisiblePlan = copied()
    pages: Tensor = copied()
    positions: Tensor = copied()
    dense: Any = copied()


class QSAPlan(Plan):
    dense: Any = copied()
    positions: Tensor = copied()
    slots: Tensor = copied()
    rope_positions: Tensor | None = copied()
    selection: SelectionPlan | None = copied()
    """None while every query sees all earlier tokens."""


def over_groups(batch: ForwardBatch, spec: QSASpec, table: GroupTable, follows: bool) -> ForwardBatch:
    """The same tokens over their own block tables, each as a request.

    In a prefill, a request's tokens within the budget stay together: the last one's table serves them all.
    """
    positions, decode = batch.positions_host(), batch.decode or batch.verify
    if decode and follows:  # Its length may be short of the device's, which wraps around with each group.
        ends, kv_lens = np.arange(len(positions)), np.minimum(positions + 1, spec.budget)
    else:
        is_end = (positions >= spec.budget - 1) | decode
        is_end[batch.q_lens_host.cumsum() - 1] = True
        ends = np.flatnonzero(is_end)
        groups, tail = np.divmod(positions[ends] + 1, spec.ratio)
        kv_lens = np.minimum(groups, spec.indexer.top_k) * spec.ratio + tail
    columns = [np.diff(ends, prepend=-1), kv_lens, ends * table.pages.shape[1]]
    q_lens, kv_lens, starts = (padded(column, len(positions)) if batch.static else column for column in columns)
    pages = replace(batch.table, page_size=spec.ratio, pages=table.pages.view(-1), starts_host=starts)
    return ForwardBatch(
        positions=table.positions,
        q_starts=torch.from_numpy(cumsum_from_zero(q_lens)),
        kv_lens=torch.from_numpy(kv_lens),
        rows=batch.rows,
        q_lens_host=q_lens,
        kv_lens_host=kv_lens,
        rows_host=batch.rows_host,
        table=pages,
        window_table=pages,
        decode=decode,
        static=batch.static,
    )


def _in_groups(state: LayerState, ratio: int, pages: Tensor) -> LayerState:
    """The KV cache with a group in each page. If its pages are not evenly spaced then, `pages` are renumbered."""
    keys, values = state["keys"], state["values"]
    if (groups := keys.shape[1] // ratio) == 1:
        return state
    spacing = keys.stride(0) // (ratio * keys.stride(1))
    if spacing != groups:
        pages.copy_(pages // groups * spacing + pages % groups)
    count = (len(keys) - 1) * spacing + groups
    parts = (x.as_strided((count, ratio, *x.shape[2:]), (ratio * x.stride(1), *x.stride()[1:])) for x in (keys, values))
    return LayerState(state.layer, dict(zip(("keys", "values"), parts, strict=True)))


def _rotated(spec: QSASpec) -> AttentionSpec:
    """The attention of queries and keys that have had their RoPE."""
    return replace(spec.dense, rotary=None)


class QSABackend(OnDense, IndexerBackend[QSASpec]):
    store_index_keys = staticmethod(index_keys.store_index_keys)

    def unsupported(self, spec: QSASpec, device: torch.device, dtype: torch.dtype) -> list[str]:  # type: ignore[override]
        variant = ["its top-k selection is not batch-invariant"] * spec.dense.invariant
        return variant + super().unsupported(spec, device, dtype)

    def unsupported_images(self, spec: QSASpec) -> list[str]:
        return self._dense.unsupported_images(spec.dense)

    def capture(self, spec: QSASpec) -> Capture:  # type: ignore[override]
        return Capture.NEVER

    def plan(self, spec: QSASpec, batch: ForwardBatch, into: QSAPlan | None = None) -> QSAPlan:
        ahead = MAX_DRAFTS * (self.follows_positions(spec) and (batch.decode or batch.verify))
        longest = spec.indexer.context if batch.static else batch.kv_lens_host.max() + ahead
        selection = None
        if longest > spec.budget:
            selection = self._plan_selection(spec, batch, ahead, into.selection if into else None)
        return QSAPlan(
            dense=self._dense.plan(
                spec.dense, replace(batch, shared=None) if selection else batch, into and into.dense
            ),
            positions=batch.positions,
            slots=batch.table.slots,
            rope_positions=batch.images.rope_positions if spec.indexer.rotary.axes else None,
            selection=selection,
        ).place(batch.device, into)

    def _plan_selection(
        self, spec: QSASpec, batch: ForwardBatch, ahead: int, into: SelectionPlan | None
    ) -> SelectionPlan:
        table = (
            GroupTable(into.pages, into.positions) if into else GroupTable.empty(batch.positions, spec.indexer.top_k)
        )
        dense = self._plan_over(_rotated(spec), over_groups(batch, spec, table, ahead > 0), into and into.dense)
        return SelectionPlan(plan_visible(batch, spec.ratio, spec.indexer, ahead), *table, dense)

    def _plan_over(self, spec: AttentionSpec, groups: ForwardBatch, into: Any) -> Any:
        """The plan of dense attention over `groups`, whose block table is not filled yet."""
        return self._dense.plan(spec, groups, into)

    def _attend_over(self, spec: AttentionSpec, q: Tensor, groups: LayerState, plan: Any) -> Tensor:
        return self._dense.attend(spec, q, groups, plan)

    def run(self, spec: QSASpec, inputs: QSAInputs, state: LayerState, plan: QSAPlan) -> Tensor:
        rotary, device = spec.indexer.rotary, plan.slots.device
        axes = self.constant(rotary.axes, device) if rotary.axes else None
        cache = IndexCache(
            *(state[name].flatten(0, 1) for name in ("token_index_keys", "index_keys", "index_positions"))
        )
        at = IndexPositions(plan.positions, plan.slots, plan.rope_positions, axes)
        index_q = self.store_index_keys(inputs.indexer, cache, at, self.rope_params(rotary, device), spec.ratio)
        if (selection := plan.selection) is None:
            return self._dense.run(spec.dense, inputs.attention, state, plan.dense)
        q = self._dense.store(spec.dense, inputs.attention, state, plan.dense)
        table, visible = GroupTable(selection.pages, selection.positions), selection.visible
        assert visible.runs is not None
        self.select_groups(index_q, None, state["index_keys"], visible.entries(), visible.runs, table)
        return self._attend_over(_rotated(spec), q, _in_groups(state, spec.ratio, table.pages), selection.dense)
