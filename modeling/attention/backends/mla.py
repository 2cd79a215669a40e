"""The two forms of MLA, and which requests of a step take which. Backends supply the kernels.

Absorbed: the expansion is folded into the query and the output, so all heads read the stored latents as they are.
Expanded: a request's keys and values are made anew, for this step only. That pays when it has many queries.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ranges, running_total, spread, upload
from modeling.attention import AttentionSpec, Backend, ForwardBatch, LayerState, PageTable, Plan, copied, rebound
from modeling.attention.specs.latent import LatentInputs, LatentSpec, expand
from modeling.kernels.reference.attention import gather

MIN_EXPANDED_QUERIES = 32
"""Fewer queries than this do not repay the launches of the expanded form."""
EXPANDED_VALUES = 1 << 28
"""Heads are expanded in groups, so that their keys and values hold about this many numbers at most."""


class Expanded(NamedTuple):
    tokens: Tensor
    """The step's tokens that take this form."""
    others: Tensor
    slots: Tensor
    """Of all the keys of their requests, in order."""
    spec: AttentionSpec
    """The heads of one group."""
    plan: Any


class LatentPlan(Plan):
    write: Plan = copied()
    absorbed: Plan | None = copied()
    expanded: Expanded | None = rebound()
    """Never in a CUDA graph."""


def _part(batch: ForwardBatch, requests: Array, table: PageTable, starts: Array) -> ForwardBatch:
    """A batch of `requests` alone, whose page lists begin at `starts` in the pages of `table`."""

    def on_device(values: Array) -> Tensor:
        return upload(values.astype(np.int32), batch.device)

    q_lens, kv_lens = batch.q_lens_host[requests], batch.kv_lens_host[requests]
    positions = ranges(kv_lens - q_lens, q_lens)
    table = replace(table, starts=on_device(starts), starts_host=starts)
    table = replace(table, slots=on_device(table.slots_host(spread(q_lens)[0], positions)))
    return ForwardBatch(
        positions=on_device(positions),
        q_starts=on_device(running_total(q_lens)),
        kv_lens=on_device(kv_lens),
        rows=batch.rows.index_select(0, on_device(requests)),
        rows_host=batch.rows_host[requests],
        q_lens_host=q_lens,
        kv_lens_host=kv_lens,
        table=table,
        window_table=table,
        decode=False,
    )


class LatentBackend(Backend[LatentSpec]):
    @abstractmethod
    def plan_write(self, spec: LatentSpec, batch: ForwardBatch) -> Plan: ...

    @abstractmethod
    def plan_absorbed(self, spec: LatentSpec, batch: ForwardBatch) -> Plan: ...

    @abstractmethod
    def plan_dense(self, spec: AttentionSpec, batch: ForwardBatch) -> Any: ...

    @abstractmethod
    def write(self, spec: LatentSpec, inputs: LatentInputs, latents: Tensor, plan: Any) -> Tensor:
        """Store the new tokens, and return the rotated RoPE channels of the queries."""

    @abstractmethod
    def absorbed(
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, expansion: Tensor, latents: Tensor, plan: Any
    ) -> Tensor:
        """The output for queries of [nope | rope]."""

    @abstractmethod
    def dense(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, plan: Any) -> Tensor:
        """Ordinary attention over keys and values in pages of one."""

    def plan(self, spec: LatentSpec, batch: ForwardBatch, into: LatentPlan | None = None) -> LatentPlan:
        q_lens, write = batch.q_lens_host, self.plan_write(spec, batch)
        long = (q_lens >= MIN_EXPANDED_QUERIES) & spec.cheaper_expanded(q_lens, batch.kv_lens_host)
        if batch.static or spec.invariant or not long.any():
            plan = LatentPlan(write=write, absorbed=self.plan_absorbed(spec, batch), expanded=None)
            return plan.place(batch.device, into)
        absorbed, short = None, np.flatnonzero(~long)
        if len(short):
            absorbed = self.plan_absorbed(spec, _part(batch, short, batch.table, batch.table.starts_host[short]))
        plan = LatentPlan(write=write, absorbed=absorbed, expanded=self._plan_expanded(spec, batch, long))
        return plan.place(batch.device, into)

    def _plan_expanded(self, spec: LatentSpec, batch: ForwardBatch, chosen: Array) -> Expanded:
        requests, device = np.flatnonzero(chosen), batch.device
        owner, position = spread(batch.kv_lens_host[requests])
        room = max(EXPANDED_VALUES // (len(owner) * (spec.head_dim + spec.value_dim)), 1)
        heads = max(count for count in range(1, min(room, spec.heads) + 1) if spec.heads % count == 0)
        dense = AttentionSpec(heads, heads, spec.head_dim, spec.value_dim, spec.scale)

        pages = np.arange(len(owner), dtype=np.int32)
        in_order = replace(batch.table, page_size=1, pages=upload(pages, device), pages_host=pages)
        part = _part(batch, requests, in_order, running_total(batch.kv_lens_host[requests])[:-1])
        is_chosen = np.repeat(chosen, batch.q_lens_host)
        indices = (
            np.flatnonzero(is_chosen),
            np.flatnonzero(~is_chosen),
            batch.table.slots_host(requests[owner], position),
        )
        tokens, others, slots = (upload(index, device) for index in indices)
        return Expanded(tokens, others, slots, dense, self.plan_dense(dense, part))

    def run(self, spec: LatentSpec, inputs: LatentInputs, state: LayerState, plan: LatentPlan) -> Tensor:
        latents, expansion, expanded = state["latents"], inputs.expansion, plan.expanded
        q_nope, q_rope = inputs.q[..., : spec.nope_dim], self.write(spec, inputs, latents, plan.write)
        if expanded is None:
            return self.absorbed(spec, q_nope, q_rope, expansion, latents, plan.absorbed)
        if plan.absorbed is None:
            return self._expanded(spec, q_nope, q_rope, expansion, latents, expanded)
        out, long, short = q_nope.new_empty(*q_nope.shape[:2], spec.value_dim), expanded.tokens, expanded.others
        out[long] = self._expanded(spec, q_nope[long], q_rope[long], expansion, latents, expanded)
        out[short] = self.absorbed(spec, q_nope[short], q_rope[short], expansion, latents, plan.absorbed)
        return out

    def _expanded(
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, expansion: Tensor, latents: Tensor, plan: Expanded
    ) -> Tensor:
        stored, heads, outputs = gather(latents, plan.slots, q_nope.dtype), plan.spec.heads, []
        for q, weight in zip(torch.cat([q_nope, q_rope], -1).split(heads, 1), expansion.split(heads), strict=True):
            keys, values = expand(stored[:, : spec.rank], stored[:, spec.rank :], weight, spec.nope_dim)
            outputs.append(self.dense(plan.spec, q, keys[:, None], values[:, None], plan.plan))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
