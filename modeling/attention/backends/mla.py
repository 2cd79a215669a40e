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

from modeling.arrays import Array, cumsum_from_zero, ranges, segment_indices, upload
from modeling.attention import AttentionSpec, Backend, ForwardBatch, LayerState, PageTable, Plan, copied, rebound
from modeling.attention.specs.latent import LatentInputs, LatentSpec, expand
from modeling.kernels.reference.attention import gather

MIN_EXPANDED_QUERIES = 32
"""Fewer queries than this do not repay the launches of the expanded form."""
EXPANDED_VALUES = 1 << 28
"""Heads are expanded in groups, so that their keys and values hold about this many numbers at most."""


class Expanded(NamedTuple):
    """The plan of the requests that take the expanded form."""

    tokens: Tensor
    absorbed_tokens: Tensor
    slots: Tensor
    """The cache slots of all the keys of those requests, in order."""
    spec: AttentionSpec
    """The dense attention of one group of heads."""
    plan: Any


class LatentPlan(Plan):
    write: Plan = copied()
    absorbed: Plan | None = copied()
    expanded: Expanded | None = rebound()
    """Never in a CUDA graph."""


def _sub_batch(batch: ForwardBatch, requests: Array, table: PageTable, page_starts: Array) -> ForwardBatch:
    """A batch of `requests` alone, whose page lists begin at `page_starts` in the pages of `table`."""

    def on_device(values: Array) -> Tensor:
        return upload(values.astype(np.int32), batch.device)

    q_lens, kv_lens = batch.q_lens_host[requests], batch.kv_lens_host[requests]
    positions = ranges(kv_lens - q_lens, q_lens)
    table = replace(table, starts=on_device(page_starts), starts_host=page_starts)
    table = replace(table, slots=on_device(table.slots_host(segment_indices(q_lens)[0], positions)))
    return ForwardBatch(
        positions=on_device(positions),
        q_starts=on_device(cumsum_from_zero(q_lens)),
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
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, kv_b_weight: Tensor, latents: Tensor, plan: Any
    ) -> Tensor:
        """The output for queries of [nope | rope]."""

    @abstractmethod
    def dense(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, plan: Any) -> Tensor:
        """Ordinary attention over keys and values in pages of one."""

    def plan(self, spec: LatentSpec, batch: ForwardBatch, into: LatentPlan | None = None) -> LatentPlan:
        q_lens = batch.q_lens_host
        write = self.plan_write(spec, batch)
        long = (q_lens >= MIN_EXPANDED_QUERIES) & spec.cheaper_expanded(q_lens, batch.kv_lens_host)
        if batch.static or spec.invariant or not long.any():
            plan = LatentPlan(write=write, absorbed=self.plan_absorbed(spec, batch), expanded=None)
            return plan.place(batch.device, into)
        absorbed = None
        short = np.flatnonzero(~long)
        if len(short):
            absorbed = self.plan_absorbed(spec, _sub_batch(batch, short, batch.table, batch.table.starts_host[short]))
        plan = LatentPlan(write=write, absorbed=absorbed, expanded=self._plan_expanded(spec, batch, long))
        return plan.place(batch.device, into)

    def _plan_expanded(self, spec: LatentSpec, batch: ForwardBatch, chosen: Array) -> Expanded:
        requests, device = np.flatnonzero(chosen), batch.device
        owner, position = segment_indices(batch.kv_lens_host[requests])
        capacity = max(EXPANDED_VALUES // (len(owner) * (spec.head_dim + spec.value_dim)), 1)
        heads = max(count for count in range(1, min(capacity, spec.heads) + 1) if spec.heads % count == 0)
        dense = AttentionSpec(heads, heads, spec.head_dim, spec.value_dim, spec.scale)

        pages = np.arange(len(owner), dtype=np.int32)
        in_order = replace(batch.table, page_size=1, pages=upload(pages, device), pages_host=pages)
        sub_batch = _sub_batch(batch, requests, in_order, cumsum_from_zero(batch.kv_lens_host[requests])[:-1])
        is_chosen = np.repeat(chosen, batch.q_lens_host)
        tokens, absorbed_tokens = (upload(np.flatnonzero(mask), device) for mask in (is_chosen, ~is_chosen))
        slots = upload(batch.table.slots_host(requests[owner], position), device)
        return Expanded(tokens, absorbed_tokens, slots, dense, self.plan_dense(dense, sub_batch))

    def run(self, spec: LatentSpec, inputs: LatentInputs, state: LayerState, plan: LatentPlan) -> Tensor:
        latents, kv_b_weight, expanded = state["latents"], inputs.kv_b_weight, plan.expanded
        q_nope = inputs.q[..., : spec.nope_dim]
        q_rope = self.write(spec, inputs, latents, plan.write)
        if expanded is None:
            return self.absorbed(spec, q_nope, q_rope, kv_b_weight, latents, plan.absorbed)
        if plan.absorbed is None:
            return self._expanded(spec, q_nope, q_rope, kv_b_weight, latents, expanded)
        out = q_nope.new_empty(*q_nope.shape[:2], spec.value_dim)
        long, short = expanded.tokens, expanded.absorbed_tokens
        out[long] = self._expanded(spec, q_nope[long], q_rope[long], kv_b_weight, latents, expanded)
        out[short] = self.absorbed(spec, q_nope[short], q_rope[short], kv_b_weight, latents, plan.absorbed)
        return out

    def _expanded(
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, kv_b_weight: Tensor, latents: Tensor, plan: Expanded
    ) -> Tensor:
        stored = gather(latents, plan.slots, q_nope.dtype)
        heads, outputs = plan.spec.heads, []
        for q, weight in zip(torch.cat([q_nope, q_rope], -1).split(heads, 1), kv_b_weight.split(heads), strict=True):
            keys, values = expand(stored[:, : spec.rank], stored[:, spec.rank :], weight, spec.nope_dim)
            outputs.append(self.dense(plan.spec, q, keys[:, None], values[:, None], plan.plan))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, 1)
