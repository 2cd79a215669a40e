"""The contract of a step: the scheduler makes a `StepPlan`, and commits the model runner's `StepOutput`."""

from enum import Enum, auto
from typing import NamedTuple, Self

import numpy as np
from torch import Tensor

from modeling.arrays import Array
from modeling.attention import Capture
from modeling.attention.batch import SharedPrefixes

NOT_FINITE = -1
"""Stands for the sampled token where the logits hold NaN or infinity."""


class ForwardMode(Enum):
    PREFILL = auto()
    """Chunks of prompts, perhaps beside decoding requests."""
    DECODE = auto()
    """One token for each request."""
    VERIFY = auto()
    """Each request's last token, followed by its drafts."""

    @property
    def capture(self) -> Capture:
        """What backends must offer for such a step to run in a CUDA graph."""
        return {ForwardMode.DECODE: Capture.DECODE, ForwardMode.VERIFY: Capture.VERIFY}.get(self, Capture.ALWAYS)


class StepPlan(NamedTuple):
    """The request on `rows[i]` computes its tokens from num_computed[i] on, query_lens[i] of them."""

    rows: Array
    serials: Array
    """The rows' serial numbers. By the time that the step is committed, a row may belong to another request."""
    num_computed: Array
    query_lens: Array
    num_decodes: int
    """The first so many requests are decoding.

    Their input is the token last sampled, which the host may not have yet.
    """
    sample_indices: Array
    """The indices into `rows` of the requests that sample."""
    shared_prefixes: SharedPrefixes | None = None
    verify_width: int = 1
    """k: the most tokens that the step can yield for one request."""
    drafts: Array | Tensor | None = None
    """int32 [requests, k - 1], of which request i has query_lens[i] - 1. They may be on the host or on the device."""
    ahead: bool = False
    """The step follows a verification that is still in flight. `num_computed` assumes that no draft was accepted."""

    @property
    def mode(self) -> ForwardMode:
        if self.verify_width > 1:
            return ForwardMode.VERIFY
        return ForwardMode.DECODE if self.num_decodes == len(self.rows) else ForwardMode.PREFILL

    def select(self, indices: Array) -> Self:
        """The part of a step without drafts that is for the requests at the rising `indices`."""
        rows, serials, computed, lens = (
            column[indices] for column in (self.rows, self.serials, self.num_computed, self.query_lens)
        )
        num_decodes = int((indices < self.num_decodes).sum())
        sample_indices = np.flatnonzero(np.isin(indices, self.sample_indices))
        return type(self)(rows, serials, computed, lens, num_decodes, sample_indices)


class StepOutput(NamedTuple):
    """A step's outcome on the host, with one row for each request that samples. Plain decoding has k = 1."""

    tokens: Array
    """[requests, k]"""
    accepted: Array
    """[requests]: how many of the tokens count. That is one more than the drafts that were right, or 0 if paused.

    A request is paused while it waits for its caller to choose its token.
    """
    logprobs: Array | None = None
    """[requests, k]"""
    top_tokens: Array | None = None
    """[requests, k, n]: the likeliest first."""
    top_logprobs: Array | None = None

    @classmethod
    def empty(cls, requests: int = 0) -> Self:
        return cls(np.zeros((requests, 1), np.int32), np.zeros(requests, np.int32))
