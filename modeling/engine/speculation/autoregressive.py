"""Drafters that make one pass a draft: a small model, or a head on the target's hidden states (EAGLE-3, MTP)."""

from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, segment_indices, upload
from modeling.attention import ForwardBatch
from modeling.engine.runner.batch_builder import BatchInputs
from modeling.engine.runner.cuda_graphs import GraphKey, graph_shape, pad
from modeling.engine.sampling.sampler import SamplingInputs, SamplingNeeds
from modeling.engine.speculation.cached import CachedDrafter, decode_plan
from modeling.engine.speculation.network import Network
from modeling.engine.speculation.target_states import TargetStates
from modeling.engine.speculation.verification import followed_rows
from modeling.engine.step import ForwardMode, StepPlan
from modeling.speculation import MAX_DRAFTS

T = TypeVar("T", Array, Tensor)


class _Inputs(NamedTuple, Generic[T]):
    batch: BatchInputs[T]
    ids: T
    """[tokens]. One that is on the device is minus its index among the drafts, and after them the verified tokens."""
    hidden_slots: T | None
    """[tokens]: for a head, the slots of the hidden states that it reads."""
    last: T
    """[requests]: the index of the token that each one's draft follows."""
    target_rows: T
    """[requests]: the target's rows, if the drafts follow a verification in flight."""
    draft_slots: T | None
    """[requests]: where their drafts go, as row * MAX_DRAFTS + number. None in a prefill."""
    sampling: SamplingInputs[T] | None
    """For each request, at every position that its draft may come to have. None if all are greedy."""


class ModelDrafter(CachedDrafter):
    """Decodes with a model of the target's vocabulary. Its position i holds the request's token i + `shift`."""

    @property
    def _vocabulary(self) -> int:
        """The number of ids that the network can read."""
        return self.network.model.vocab_size

    def _prefill(self, plan: StepPlan) -> bool:
        return self._run(plan, None)

    def _draft_after(self, rows: Array, ends: Array, counts: Array) -> bool:
        if not self._run(decode_plan(rows, self._computed[rows], ends - self._computed[rows]), 0):
            return False
        self._computed_up_to(rows, ends)
        return self._decode(rows, ends, counts, None)

    def _draft_ahead(self, rows: Array, ends: Array, counts: Array, pending: Array) -> bool:
        if not self._cache.allocate_slots(rows, ends + pending + counts - 1):
            return False
        first = decode_plan(rows, ends, pending)._replace(ahead=True)
        return self._run(first, 0) and self._decode(rows, ends + 1, counts, pending)

    def _decode(self, rows: Array, ends: Array, counts: Array, pending: Array | None) -> bool:
        """Each draft after the first, from the one before it. Recurrent state is put back afterwards."""
        recurrent = self.network.recurrent if counts.max() > 1 else ()
        index = upload(rows, self._drafts.device) if recurrent else None
        saved = [part[index] for part in recurrent]
        for draft_index in range(1, counts.max()):
            active = counts > draft_index
            plan = decode_plan(rows[active], ends[active] + draft_index - 1, np.ones_like(rows[active]))
            if not self._run(plan._replace(ahead=pending is not None), draft_index):
                return False
        for part, before in zip(recurrent, saved, strict=True):
            part[index] = before
        return True

    def _run(self, plan: StepPlan, draft_index: int | None) -> bool:
        """One forward pass, which ends with each request's draft of this number, if there is one."""
        table, key = self._cache.table, None
        if not self._cache.allocate_slots(plan.rows, plan.num_computed + plan.query_lens):
            return False
        capturable = draft_index is not None and self.network.capture >= plan.mode.capture
        needs = self.network.sampler.draft_needs(self._keys[plan.rows])
        if capturable and (shape := graph_shape(plan, self.network.context)):
            key = self.graphs.or_larger(GraphKey(shape, plan.mode, needs=needs))
            plan = pad(plan, key.shape)
        inputs = self._inputs(plan, draft_index, needs, static=key is not None)

        def make_batch(staged: _Inputs[Tensor]) -> ForwardBatch:
            return self._builder.batch(plan, table, None, staged.batch, key is not None)

        self.graphs.run(key, inputs, make_batch, partial(self._work, needs))
        return True

    def _inputs(self, plan: StepPlan, draft_index: int | None, needs: SamplingNeeds, static: bool) -> _Inputs[Array]:
        table = self._cache.table
        keys = self._keys[plan.rows]
        verified = plan.ahead and not draft_index
        moves = self.network.verified is not None and plan.mode is ForwardMode.DECODE
        follows = followed_rows(keys, plan.ahead and not verified) if moves else None
        batch = self._builder.inputs(plan, table, static, follows)
        rows = plan.rows.repeat(plan.query_lens)
        draft_slots = None if draft_index is None else plan.rows * MAX_DRAFTS + draft_index
        if draft_index and draft_slots is not None:
            ids = 1 - draft_slots
        elif verified:
            request, offset = segment_indices(plan.query_lens)
            ids = -(self._drafts.numel() + keys[request] * (MAX_DRAFTS + 1) + offset.clip(max=MAX_DRAFTS))
        else:
            ids = table.tokens[table.token_index(rows, batch.positions)]
        last = batch.q_starts[:-1] if verified else batch.q_starts[1:] - 1
        hidden_slots = self._hidden_slots(rows, batch.positions, bool(draft_index))
        sampling = None
        if needs.noise and draft_index is not None:
            offsets = np.arange(MAX_DRAFTS + 1 if self.network.verified else 1)
            positions = batch.positions[last, None] + self.shift + 1 + offsets
            sampling = self.network.sampler.inputs(keys, positions.ravel(), needs)
        target_rows = followed_rows(keys, plan.ahead)
        return _Inputs(batch, ids.astype(np.int32), hidden_slots, last, target_rows, draft_slots, sampling)

    def _work(self, needs: SamplingNeeds, inputs: _Inputs[Tensor], batch: ForwardBatch) -> None:
        verified, drafts, last = self.network.verified, self._drafts.view(-1), inputs.last
        self._builder.update(inputs.batch, verified)
        known = torch.cat([drafts, verified.tokens.view(-1)]) if verified else drafts
        ids = torch.where(inputs.ids < 0, known[(-inputs.ids).clamp(min=0)], inputs.ids)
        hidden = self._forward(ids.clamp(0, self._vocabulary - 1), batch, inputs.hidden_slots)
        if inputs.draft_slots is not None:
            if not batch.decode:
                hidden = hidden.index_select(
                    0, last + verified.drafts_accepted[inputs.target_rows] if verified else last
                )
            sampling = inputs.sampling
            if sampling and verified:
                sampling = verified.skip_accepted(sampling, inputs.target_rows, 1)
            drafts.index_copy_(0, inputs.draft_slots, self._pick(self._logits(hidden, batch), sampling, needs))

    def _hidden_slots(self, rows: Array, positions: Array, drafted: bool) -> Array | None:
        return None

    def _forward(self, ids: Tensor, batch: ForwardBatch, hidden_slots: Tensor | None) -> Tensor:
        return self.network.model(ids, batch)

    def _logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.network.model.logits(hidden)


class HeadDrafter(ModelDrafter):
    """An EAGLE-3 or MTP head. Position i pairs the target's hidden state i with token i + 1.

    After the first draft, the head reads its own states.
    """

    shift = 1

    def __init__(self, network: Network, states: TargetStates) -> None:
        super().__init__(network)
        self._head, self._states = states.head, states

    @property
    def _vocabulary(self) -> int:
        return len(self._head.embed_tokens.weight)

    def _hidden_slots(self, rows: Array, positions: Array, drafted: bool) -> Array:
        if drafted:
            return self._states.first_draft_slot + rows
        return self._states.slots(self._keys[rows], positions)

    def _forward(self, ids: Tensor, batch: ForwardBatch, hidden_slots: Tensor | None) -> Tensor:
        assert hidden_slots is not None
        return self._head(ids, batch, self._states.stored.index_select(0, hidden_slots))

    def _logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        self._states.stored.index_copy_(0, batch.rows.long() + self._states.first_draft_slot, hidden)
        return super()._logits(hidden, batch)
