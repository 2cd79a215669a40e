"""DeepSeek Sparse Attention in plain torch. Queries absorb the expansion, and attend to the stored latents."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import ForwardBatch, LayerState, Plan, copied
from modeling.attention.backend import MAX_DRAFTS
from modeling.attention.backends.indexer import IndexerBackend, VisiblePlan, plan_visible
from modeling.attention.spec import RotarySpec
from modeling.attention.specs.indexed import IndexedInputs, IndexedSpec, ReusedIndexInputs
from modeling.attention.specs.latent import LatentInputs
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
        q_rope = self.norm_rope(q[..., nope_dim:], positions, self.rope_params(rotary, q.device))
        attn_output = self.attend(absorbed, q_rope, None, entries, spec.latent.scale, None)
        return torch.bmm(attn_output.transpose(0, 1), kv_b_weight[:, nope_dim:].mT).transpose(0, 1)


class ReusedIndex(Indexed):
    def run(self, spec: IndexedSpec, inputs: ReusedIndexInputs, state: LayerState, plan: IndexedPlan) -> Tensor:  # type: ignore[override]
        return self._attend(spec, inputs.latent, inputs.selection.entries._replace(cache=state["latents"]), plan)
