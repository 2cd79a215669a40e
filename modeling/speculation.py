"""The contract of a drafter, for speculative decoding."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from modeling.arrays import Array
from modeling.attention.backend import MAX_DRAFTS

__all__ = ["DraftRequest", "Drafter", "Drafts"]


class DraftRequest(NamedTuple):
    key: int
    """Identifies the request until it is released. Then another may get the same key."""
    tokens: Array
    """int32: the prompt and the output so far. It is valid only during the call."""
    limit: int
    """The most drafts that the request can take now. It may be 0."""
    max_length: int
    """`tokens` never grows longer."""


class Drafts(NamedTuple):
    counts: Array
    """[requests], on the host."""
    tokens: Array | Tensor
    """int32 [requests, counts.max()], on the host or on the device."""

    @classmethod
    def from_lists(cls, drafts: Sequence[Sequence[int] | Array]) -> Self:
        counts = np.array([len(draft) for draft in drafts])
        tokens = np.zeros((len(drafts), counts.max()), np.int32)
        for row, draft in zip(tokens, drafts, strict=True):
            row[: len(draft)] = draft
        return cls(counts, tokens)


class Drafter(ABC):
    """Guesses the next tokens of decoding requests. A wrong guess costs time, and never changes the output."""

    max_drafts: int = MAX_DRAFTS
    """No step verifies more of its drafts for one request."""

    @abstractmethod
    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        """The tokens that may follow each request's. A request may have gone on by any number since the last call."""

    def release(self, key: int, output: Array) -> None:  # noqa: B027
        """The request has finished or was preempted, after generating `output`. It may never have been drafted for."""

    def reset(self) -> None:  # noqa: B027
        """Every request is gone, as after a fault or a change of weights."""
