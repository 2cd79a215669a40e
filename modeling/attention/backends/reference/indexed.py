"""DeepSeek Sparse Attention in plain torch. Queries absorb the expansion, and attend to the stored latents."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import ForwardBatch, LayerState, Plan, copied
from modeling.attention.backend import MAX_DRAFTS
from modeling.attention.backends.indexer import IndexerBackend, VisiblePlan, plan_visible
from modeling.attention.spec import RotarySpec
from modeling.attention.specs.indexed import IndexedInputs, IndexedSpec, PooledIndexSpec, ReusedIndexInputs
from modeling.attention.specs.latent import LatentInputs
from modeling.kernels.reference import pooled_keys
from modeling.kernels.reference.indexer import GroupTable, Visible
from modeling.kernels.reference.norm_rope import Scatter
from modeling.kernels.reference.sparse_attention import Entries


class IndexedPlan(Plan):
    slots: Tensor = copied()
    visible: VisiblePlan = copied()


class Indexed(IndexerBackend[IndexedSpec]):
    def plan(self, spec: IndexedSpec, batch: ForwardBatch, into: IndexedPlan | None = None) -> IndexedPlan:
        visible = plan_visible(batch, 1, spec.indexer, MAX_DRAFTS * self.follows_positions(spec))
        return IndexedPlan(batch.table.slots, visible).place(batch.device, into)

    def run(self, spec: IndexedSpec, inputs: IndexedInputs, state: LayerState, plan: IndexedPlan) -> Tensor:
        self._store(inputs.index_key, spec.indexer.rotary, state["index_keys"], plan)
        entries = self.entries(state["latents"], plan.visible, spec.indexer, inputs.index_queries, state["index_keys"])
        if inputs.selection:
            inputs.selection.entries = entries
        return self._attend(spec, inputs.latent, entries, plan)

    def _store(self, new: Tensor, rotary: RotarySpec, cache: Tensor, plan: IndexedPlan) -> None:
        rope, to = self.rope_params(rotary, new.device), Scatter(cache.flatten(0, 1), plan.slots)
        self.norm_rope(new[:, None], plan.visible.positions, rope, to=to)

    def _attend(self, spec: IndexedSpec, inputs: LatentInputs, entries: Entries, plan: IndexedPlan) -> Tensor:
        q, latent, rotary_key, kv_b_weight = inputs
        nope_dim, rotary, positions = spec.latent.nope_dim, spec.latent.rotary, plan.visible.positions
        self._store(torch.cat([latent, rotary_key], 1), replace(rotary, offset=spec.latent.rank), entries.cache, plan)
        absorbed = torch.bmm(q[..., :nope_dim].transpose(0, 1), kv_b_weight[:, :nope_dim]).transpose(0, 1)
        q_rope = (
            self.norm_rope(q[..., nope_dim:], positions, self.rope_params(rotary, q.device)) if rotary.width else None
        )
        attn_output = self.attend(absorbed, q_rope, None, entries, spec.latent.scale, None)
        return torch.bmm(attn_output.transpose(0, 1), kv_b_weight[:, nope_dim:].mT).transpose(0, 1)


class ReusedIndex(Indexed):
    def run(self, spec: IndexedSpec, inputs: ReusedIndexInputs, state: LayerState, plan: IndexedPlan) -> Tensor:  # type: ignore[override]
        entries = inputs.selection.entries
        return self._attend(spec, inputs.latent, entries._replace(cache=state["latents"].view_as(entries.cache)), plan)


class PooledPlan(IndexedPlan):
    member_slots: Tensor = copied()


class PooledIndex(Indexed):
    pool_index_keys = staticmethod(pooled_keys.pool_index_keys)

    def plan(self, spec: PooledIndexSpec, batch: ForwardBatch, into: PooledPlan | None = None) -> PooledPlan:  # type: ignore[override]
        visible = plan_visible(batch, spec.ratio, spec.indexer, MAX_DRAFTS * self.follows_positions(spec))
        return PooledPlan(batch.table.slots, visible, batch.window_table.slots).place(batch.device, into)

    def run(self, spec: PooledIndexSpec, inputs: IndexedInputs, state: LayerState, plan: PooledPlan) -> Tensor:  # type: ignore[override]
        assert inputs.pooling
        (gates, bias), members, keys = inputs.pooling, state["index_members"], state["index_keys"]
        at_members = IndexedPlan(plan.member_slots, plan.visible)
        self._store(torch.cat([inputs.index_key, gates], 1), spec.indexer.rotary, members, at_members)
        self.pool_index_keys(
            members.flatten(0, 1), plan.member_slots, bias, keys.flatten(0, 1), plan.slots, plan.visible.positions
        )
        entries = self._groups(spec, inputs, state, plan.visible)
        if inputs.selection:
            inputs.selection.entries = entries
        return self._attend(spec, inputs.latent, entries, plan)

    def _groups(self, spec: PooledIndexSpec, inputs: IndexedInputs, state: LayerState, visible: VisiblePlan) -> Entries:
        """Each query gets a block table of its own, whose pages are groups, unless all groups would be selected."""
        latents, groups, top_k = state["latents"], visible.entries(), spec.indexer.top_k
        if visible.max_entries <= top_k:
            return Entries(latents, groups._replace(ratio=1, max_entries=(visible.max_entries + 1) * spec.ratio), None)
        assert visible.runs is not None
        table = GroupTable.empty(visible.positions, top_k)
        self.select_groups(*inputs.index_queries, state["index_keys"], groups, visible.runs, table)
        starts = torch.arange(0, table.pages.numel(), top_k + 1, device=latents.device)
        tokens = Visible(table.pages.flatten(), starts, table.positions, 1, (top_k + 1) * spec.ratio)
        return Entries(latents.view(-1, spec.ratio, latents.shape[2]), tokens, None)
