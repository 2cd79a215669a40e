"""Indexed layers in plain torch. Queries absorb the expansion, so they attend to the stored latents themselves."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import ForwardBatch, LayerState, Plan, copied
from modeling.attention.backends.picking import PickingBackend, Sight, plan_sight
from modeling.attention.indexed import IndexedInputs, IndexedSpec
from modeling.kernels.reference.turn import Scatter


class IndexedPlan(Plan):
    slots: Tensor = copied()
    sight: Sight = copied()


class Indexed(PickingBackend[IndexedSpec]):
    def plan(self, spec: IndexedSpec, batch: ForwardBatch, into: IndexedPlan | None = None) -> IndexedPlan:
        return IndexedPlan(slots=batch.table.slots, sight=plan_sight(batch, 1, spec.indexer)).place(batch.device, into)

    def run(self, spec: IndexedSpec, inputs: IndexedInputs, state: LayerState, plan: IndexedPlan) -> Tensor:
        q, latent, rotary_key, expansion = inputs.latent
        plain, rotary, positions = spec.latent.plain_dim, spec.latent.rotary, plan.sight.positions
        for name, new, how in (
            ("latents", torch.cat([latent, rotary_key], 1), replace(rotary, offset=spec.latent.rank)),
            ("index_keys", inputs.index_key, spec.indexer.rotary),
        ):
            to = Scatter(state[name].flatten(0, 1), plan.slots)
            self.turn(new[:, None], positions, self.turning(how, q.device), to=to)

        entries = self.entries(state["latents"], plan.sight, spec.indexer, inputs.index_queries, state["index_keys"])
        absorbed = torch.bmm(q[..., :plain].transpose(0, 1), expansion[:, :plain]).transpose(0, 1)
        turned = self.turn(q[..., plain:], positions, self.turning(rotary, q.device))
        mixed = self.attend(absorbed, turned, None, entries, spec.latent.scale, None)
        return torch.bmm(mixed.transpose(0, 1), expansion[:, plain:].mT).transpose(0, 1)
