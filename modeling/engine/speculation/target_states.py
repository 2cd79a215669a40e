"""The target's hidden states, as a draft head reads them."""

from collections.abc import Callable

import torch
from torch import Tensor

from modeling.attention import ForwardBatch, StatePart
from modeling.cache.layout import Layout
from modeling.engine.runner.hidden_states import tapped
from modeling.layers import CausalLM
from modeling.layers.draft_head import DraftHead


def target_part(head: DraftHead) -> StatePart:
    """What they add to the target's KV pool."""
    return StatePart("draft_features", head.feature_shape)


class TargetStates:
    """Kept for every token in the target's own slots, so they follow its prefix cache and its preemptions.

    The slots from `spare` on hold the head's own last state, one for each of its `rows`.
    """

    def __init__(self, head: DraftHead, target: CausalLM, layout: Layout, rows: int, device: torch.device) -> None:
        self.head, self._target, self.spare = head, target, (layout.pages + 1) * layout.page_size
        self.stored = torch.empty(self.spare + rows, *head.feature_shape, dtype=layout.dtype, device=device)

    def __call__(self, forward: Callable[[], Tensor], batch: ForwardBatch) -> Tensor:
        """Run the target's forward pass, and keep its states."""
        hidden, taps = tapped(self._target, forward, self.head.taps)
        self.stored.index_copy_(0, batch.table.slots.long(), self.head.features(taps, hidden))
        return hidden
