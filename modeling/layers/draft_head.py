"""What the engine expects of a network that drafts from another model's hidden states."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
from torch import Tensor

from modeling.attention import ForwardBatch, StatePart
from modeling.layers.coarse_head import CoarseHead
from modeling.layers.embedding import Embedding
from modeling.layers.model import CausalLM
from modeling.layers.norm import Norm


class DraftHead(CausalLM):
    """Maps a token and the features of the position before it to the features of its own, and those to logits."""

    description: ClassVar[str]
    d2t: Tensor | None
    """For a head with a smaller vocabulary: logit i is that of the target's token i + d2t[i]."""
    aux_layer_ids: tuple[int, ...] = ()
    """The target's blocks whose inputs the head reads. The number of blocks stands for the output of the last."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.feature_shape: tuple[int, ...] = (config.hidden_size,)
        self.d2t = None
        self.coarse_head: CoarseHead | None = None
        """Set by the loader, where it pays."""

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
        if self.coarse_head:
            self.coarse_head.weight.copy_(self.lm_head.weight)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.apply_head(hidden)

    def apply_head(self, hidden: Tensor, norm: Norm | None = None) -> Tensor:
        if self.coarse_head is None:
            return self.lm_head(hidden, norm)
        return self.coarse_head.logits(norm(hidden) if norm else hidden, self.lm_head)

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        """The head's input features, from the inputs of the target's `aux_layer_ids` and its final, normed states."""
        return hidden

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        raise NotImplementedError

    def target_ids(self, ids: Tensor) -> Tensor:
        """The target's token ids for indices into the head's logits, whose vocabulary may be smaller."""
        return ids if self.d2t is None else ids + self.d2t.index_select(0, ids)

    def target_logits(self, logits: Tensor) -> Tensor:
        """The head's logits at the target's token ids, with minus infinity for the tokens that it lacks."""
        if self.d2t is None:
            return logits
        size = self.config.vocab_size
        ids = self.target_ids(torch.arange(len(self.d2t), device=logits.device)).clamp(0, size - 1)
        return logits.new_full((len(logits), size), -torch.inf).index_copy_(1, ids, logits)


Pick: TypeAlias = Callable[[Tensor, int], Tensor]
"""Takes logits of [drafts * requests, vocabulary] and the number of the first draft. Returns the target's ids."""


class Round(NamedTuple):
    """The drafts of R requests."""

    tokens: Tensor
    """[drafts, R]"""
    confidence: Tensor | None = None
    """[drafts, R]: the chance that a draft is accepted, if those before it are."""


class BlockHead(DraftHead):
    """Drafts a whole block in one pass. Its KV cache holds a projection of the target's features, token by token."""

    block_size: int
    max_drafts: int
    has_confidence = False

    def store_context(self, features: Tensor, batch: ForwardBatch) -> None:
        raise NotImplementedError

    def draft(self, anchors: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Round:
        """`anchors` are the requests' last tokens. Each is at the first of the `block_size` positions in `batch`."""
        raise NotImplementedError


class CachelessHead(DraftHead):
    """Drafts by attending to the target's own KV cache."""

    def draft(self, anchors: Tensor, features: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Tensor:
        """[count, requests] drafts after the `anchors`. `features` and `batch` are those of the position before."""
        raise NotImplementedError
