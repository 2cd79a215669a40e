"""The drafter for a head that reads the target's own KV cache, as Gemma 4's assistants do."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from modeling.arrays import Array
from modeling.attention import ForwardBatch
from modeling.engine.runner.batch_builder import BatchBuilder
from modeling.engine.speculation.cached import decode_plan
from modeling.engine.speculation.network import Network
from modeling.engine.speculation.rounds import Anchors, RoundDrafter
from modeling.engine.speculation.target_states import TargetStates
from modeling.layers.draft_head import CachelessHead, Pick
from modeling.speculation import DraftRequest, Drafts


class AssistantDrafter(RoundDrafter):
    """It keeps nothing between rounds. `builder` is the target's, so both read one block table."""

    def __init__(self, network: Network, states: TargetStates, builder: BatchBuilder) -> None:
        super().__init__(network)
        assert isinstance(states.head, CachelessHead)
        self._head, self._states, self._builder = states.head, states, builder

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        return self._draft(requests, ahead=False)

    def propose_ahead(self, requests: Sequence[DraftRequest], pending: Array) -> Drafts:
        return self._draft(requests, ahead=True)

    def _draft(self, requests: Sequence[DraftRequest], ahead: bool) -> Drafts:
        columns = [(request.key, request.tokens[-1], len(request.tokens) - 1, request.limit) for request in requests]
        rows, ids, lengths, counts = np.array(columns, np.int64).T
        anchors = Anchors(rows, ids, lengths + ahead)
        plan = decode_plan(rows, anchors.positions - 1, np.ones_like(rows))._replace(ahead=ahead)
        self._run_round(plan, self._states.table, anchors, int(counts.max()))
        return self._drafts_of(rows, counts.clip(min=0))

    def _round(self, anchors: Tensor, rows: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Tensor:
        return self._head.draft(anchors, self._states.stored.index_select(0, batch.table.slots), batch, count, pick)
