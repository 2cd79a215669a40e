"""Qwen Sparse Attention in plain torch."""

from dataclasses import replace

from torch import Tensor

from modeling.attention import AttentionSpec, ForwardBatch, LayerState, Plan, rebound
from modeling.attention.backends.qsa import QSABackend
from modeling.attention.backends.reference.dense import Dense


class Unplanned(Plan):
    """`Dense` plans with the host's copy of a block table, so each layer plans once it has selected its groups."""

    groups: ForwardBatch = rebound()


class QSA(QSABackend):
    dense_class = Dense

    def _plan_over(self, spec: AttentionSpec, groups: ForwardBatch, into: Unplanned | None) -> Unplanned:
        return Unplanned(groups)

    def _attend_over(self, spec: AttentionSpec, q: Tensor, groups: LayerState, plan: Unplanned) -> Tensor:
        table = replace(plan.groups.table, pages_host=plan.groups.table.pages.cpu().numpy())
        return self._dense.attend(spec, q, groups, self._dense.plan(spec, replace(plan.groups, table=table)))
