"""What the engine expects of a network that drafts from another model's hidden states."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from modeling.attention import ForwardBatch, StatePart
from modeling.layers.embedding import Embedding
from modeling.layers.model import CausalLM


class DraftHead(CausalLM):
    """Maps a token and the features of the position before it to the features of its own, and those to logits."""

    aux_layer_ids: tuple[int, ...] = ()
    """The target's blocks whose inputs the head reads. The number of blocks stands for the output of the last."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.feature_shape: tuple[int, ...] = (config.hidden_size,)

    @property
    def target_state(self) -> StatePart:
        """What the head adds to the target's KV cache: the features of every token."""
        return StatePart("draft_features", self.feature_shape)

    def borrow_from(self, target: CausalLM) -> None:
        """Take the loaded target's embedding and LM head, where it has none of its own."""
        if "embed_tokens" not in self._modules:
            self.embed_tokens = next(module for module in target.modules() if isinstance(module, Embedding))
        if "lm_head" not in self._modules:
            self.lm_head = target.lm_head

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        """The head's input features, from the inputs of the target's `aux_layer_ids` and its final, normed states."""
        return hidden

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        raise NotImplementedError

    def target_ids(self, ids: Tensor) -> Tensor:
        """The target's token ids for indices into the head's logits, whose vocabulary may be smaller."""
        return ids

    def target_logits(self, logits: Tensor) -> Tensor:
        """The head's logits at the target's token ids, with minus infinity for the tokens that it lacks."""
        return logits
