"""The target's hidden states, as a draft head reads them."""

from collections.abc import Callable

import torch
from torch import Tensor

from modeling.arrays import Array
from modeling.attention import ForwardBatch
from modeling.attention.batch import locate
from modeling.cache.layout import Layout
from modeling.engine.extension import EngineExtension
from modeling.engine.request import Request
from modeling.engine.runner.hidden_states import with_block_inputs
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.layers import CausalLM
from modeling.layers.draft_head import DraftHead


class TargetStates(EngineExtension):
    """The states of every token, in the target's KV cache slots, so they follow its prefix cache and preemptions.

    The slots from `first_draft_slot` on hold the head's own last state, one for each of its `rows`.
    """

    reads_every_token = True

    def __init__(self, head: DraftHead, target: CausalLM, layout: Layout, rows: int, device: torch.device) -> None:
        self.head, self._target = head, target
        self.first_draft_slot = (layout.pages + 1) * layout.page_size
        self.stored = torch.empty(self.first_draft_slot + rows, *head.feature_shape, dtype=layout.dtype, device=device)
        self.scratch = [self.stored]

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        self.table = running.table

    def slots(self, rows: Array, positions: Array) -> Array:
        """Where the states of these tokens are, by the target's rows."""
        return locate(self.table.pages, self.table.start[rows], positions, self.table.page_size)

    def around_forward(self, forward: Callable[[], Tensor], batch: ForwardBatch) -> Tensor:
        hidden, aux_hidden_states = with_block_inputs(self._target, forward, self.head.aux_layer_ids)
        self.stored.index_copy_(0, batch.table.slots.long(), self.head.features(aux_hidden_states, hidden))
        return hidden
