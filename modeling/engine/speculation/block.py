"""Block drafters (DFlash, DSpark): one pass guesses all drafts of a round."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, upload
from modeling.attention import ForwardBatch
from modeling.engine.runner.batch_builder import BatchInputs
from modeling.engine.runner.cuda_graphs import GraphKey, graph_shape, pad
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.speculation.cached import CachedDrafter, decode_plan, prefill_plan
from modeling.engine.speculation.network import Network, NetworkSpeculator
from modeling.engine.speculation.rounds import Anchors, RoundDrafter
from modeling.engine.speculation.target_states import TargetStates
from modeling.engine.step import StepPlan
from modeling.layers.draft_head import BlockHead, Pick
from modeling.speculation import Drafts


class BlockDrafter(CachedDrafter, RoundDrafter):
    """Position i holds the context that follows from the target's state i. The block comes after the last.

    A round first stores the context of the tokens just verified, which overwrites the last block.
    """

    shift = 1

    def __init__(self, network: Network, states: TargetStates) -> None:
        super().__init__(network)
        assert isinstance(states.head, BlockHead)
        self._head, self._states = states.head, states
        self.spare_tokens, self.max_drafts = states.head.block_size, min(states.head.max_drafts, self.max_drafts)
        self._confidence = torch.zeros_like(self._drafts, dtype=torch.float32)

    def confidence(self, keys: Sequence[int], count: int) -> Array:
        """[keys, count]: the head's own estimates for the last round. It waits for the device."""
        rows = upload(np.array([self._rows.get(key, 0) for key in keys]), self._drafts.device)
        return self.network.device.download(self._confidence[rows, :count])().numpy()

    def _prefill(self, plan: StepPlan) -> bool:
        table, key = self._cache.table, None
        if not self._cache.allocate_slots(plan.rows, plan.num_computed + plan.query_lens):
            return False
        if self.network.capture >= plan.mode.capture and (shape := graph_shape(plan, self.network.context)):
            key, plan = GraphKey(shape, plan.mode), pad(plan, shape)
        inputs = self._builder.inputs(plan, table, key is not None)
        slots = self._states.slots(self._keys[plan.rows].repeat(plan.query_lens), inputs.positions)

        def make_batch(staged: tuple[BatchInputs[Tensor], Tensor]) -> ForwardBatch:
            return self._builder.batch(plan, table, None, staged[0], key is not None)

        self.graphs.run(key, (inputs, slots), make_batch, self._store_context)
        return True

    def _store_context(self, inputs: tuple[BatchInputs[Tensor], Tensor], batch: ForwardBatch) -> None:
        self._builder.update(inputs[0], None)
        self._head.store_context(self._states.stored.index_select(0, inputs[1]), batch)

    def _draft_after(self, rows: Array, ends: Array, counts: Array) -> bool:
        if not self._prefill(prefill_plan(rows, self._computed[rows], ends - self._computed[rows])):
            return False
        self._computed_up_to(rows, ends)
        return self._block(rows, ends, ends, counts, ahead=False)

    def _draft_ahead(self, rows: Array, ends: Array, counts: Array, pending: Array) -> bool:
        stored = self._prefill(prefill_plan(rows, ends, pending))
        return stored and self._block(rows, ends + 1, ends + pending, counts, ahead=True)

    def _block(self, rows: Array, positions: Array, latest: Array, counts: Array, ahead: bool) -> bool:
        """The blocks start at `positions`, or once the device has skipped the accepted drafts, at `latest` at most."""
        table, size = self._cache.table, self._head.block_size
        if not self._cache.allocate_slots(rows, latest + size):
            return False
        anchors = Anchors(self._keys[rows], table.tokens[table.token_index(rows, positions - 1)], positions)
        plan = decode_plan(rows, positions, np.full_like(rows, size))._replace(ahead=ahead)
        self._run_round(plan, table, anchors, int(counts.max()))
        return True

    def _round(self, anchors: Tensor, rows: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Tensor:
        tokens, confidence = self._head.draft(anchors, batch, count, pick)
        if confidence is not None:
            self._confidence[:, :count].index_copy_(0, rows, confidence.T)
        return tokens


def share_out(confidence: Array, limits: Array, budget: int) -> Array:
    """How many drafts each request verifies: of all, the `budget` that are likeliest to become output."""
    chances = np.where(np.arange(confidence.shape[1]) < limits[:, None], np.nan_to_num(confidence).cumprod(1), -1)
    best = np.argsort(-chances.T.ravel(), kind="stable")[: min(budget, limits.sum())]
    return np.bincount(best % len(limits), minlength=len(limits))


class ConfidentSpeculator(NetworkSpeculator):
    """For a head that rates its drafts. Where a step cannot afford all, those of confident requests go first.

    The policy still decides their total, from measured acceptance, so the ratings need no calibration.
    """

    def __init__(self, drafter: BlockDrafter, *settings: Any) -> None:
        super().__init__(drafter, *settings)
        self._block_drafter = drafter

    def _choose_drafts(self, running: RunningBatch, rows: Array, limits: Array, pending: Array | None) -> Drafts:
        most = self.drafter.max_drafts
        if self._fixed or len(rows) == 1 or self._count >= most:
            return super()._choose_drafts(running, rows, limits, pending)
        counts, tokens = self._ask(running, rows, np.minimum(limits, most), pending)
        confidence = self._block_drafter.confidence(rows.tolist(), tokens.shape[1])
        counts = self._agreed(share_out(confidence, counts, self._count * len(rows)))
        return Drafts(counts, tokens[:, : counts.max()])

    def _count_of(self, plan: StepPlan) -> int:
        return int(ceil_div(plan.query_lens.sum(), len(plan.rows))) - 1
