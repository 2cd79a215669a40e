"""What callers hand to the engine, and the rule by which a request finishes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Protocol, Self, TypeAlias

import numpy as np
from torch import Tensor

from modeling.arrays import Array
from modeling.cache.eviction import Span
from modeling.engine.multimodal.prompt import PromptImages
from modeling.options.sampling import GREEDY, SamplingParams

StopCondition: TypeAlias = Callable[[Array], bool]
"""A function that sees the output after each new token but an EOS, and ends the request by returning True.

After a fault it may see the same output again.
"""
StopFilter: TypeAlias = Callable[[Array], Array]
"""Marks those of some tokens after which a stop condition could first hold."""
_NO_POSITIONS, _NO_LOGPROBS = np.zeros(0, np.int64), np.zeros(0, np.float32)


class Constraint(Protocol):
    """Says which tokens may follow an output."""

    @classmethod
    def fill_masks(
        cls, constraints: Sequence[Self], outputs: Sequence[Array], masks: Array, indices: Sequence[int]
    ) -> None:
        """Write the int32 bitmask of constraint i to `masks[indices[i]]`. One that has failed allows only an EOS.

        Each output is int32, and one that earlier masks allow. It may end with drafts, so the next need not extend it.
        """


@dataclass(eq=False)
class Request:
    """A sequence to compute.

    It generates up to `max_new_tokens`, or has its hidden states returned at `output_positions`.
    """

    tokens: Array
    """int32. The prompt, followed by the output once the request has left its row."""
    max_new_tokens: int = 0
    sampling: SamplingParams = GREEDY
    seed: int = 0
    eos: Sequence[int] = ()
    min_new_tokens: int = 0
    """No EOS is chosen before the output has so many tokens."""
    stop_condition: StopCondition | None = None
    stop_filter: StopFilter | None = None
    """Requests that share one have their tokens checked in one call."""
    stop_interval: int = 0
    """With this or a filter, the stop condition is asked only after every so many tokens, and where the filter says."""
    constraint: Constraint | None = None
    output_positions: Array = field(default_factory=lambda: _NO_POSITIONS)
    """Rising positions whose hidden states go to the job's `on_hidden_states`."""
    cache_salt: Hashable = None
    """Only requests with equal salts share a prefix. With an adapter, its slot is made part of this."""
    has_siblings: bool = False
    """The request is one of several samples of a prompt, which share its KV cache even with the prefix cache off."""
    adapter: int = 0
    """The slot of the adapter that computes it, or 0 for the base."""
    num_skipped_tokens: int = 0
    """How many more tokens its sequence has, which need not be computed."""
    generated_from: int | None = None
    """The given tokens from this position on stand for generated ones, as a continuation that is scored does."""
    images: PromptImages | None = None
    """With images, `tokens` are given with image keys in place of placeholders, and become token ids here."""

    prompt_length: int = field(init=False)
    logprobs: Array = field(init=False, default_factory=lambda: _NO_LOGPROBS)
    top_logprobs: list[dict[int, float]] = field(init=False, default_factory=list)
    finish_reason: str | None = field(init=False, default=None)
    job: "Job | None" = field(init=False, default=None)
    started: bool = field(init=False, default=False)
    index: int = field(init=False, default=0)
    """Its place among the requests of its job."""
    paused: bool = field(init=False, default=False)
    """The job's `on_logits` has had the logits of its next token, and `Engine.resume` has yet to bring that token."""
    num_outputs_done: int = field(init=False, default=0)
    """How many of `output_positions` have been delivered."""
    output_offset: int = field(init=False, default=0)
    """The number of `output_positions[0]` among all the output positions of the job."""

    def __post_init__(self) -> None:
        if images := self.images:
            _, end = images.cut_at(len(self.tokens)) or (0, len(self.tokens))
            self.tokens, self.num_skipped_tokens = images.token_ids[:end], max(self.sequence_length - end, 0)
            self.cache_salt = (images.salt, self.cache_salt) if images.salt else self.cache_salt
        self.prompt_length = len(self.tokens)
        if self.adapter:
            self.cache_salt = (self.adapter, self.cache_salt)

    @property
    def output(self) -> Array:
        return self.tokens[self.prompt_length :]

    @property
    def sequence_length(self) -> int:
        return len(self.tokens) + self.num_skipped_tokens

    @property
    def span(self) -> Span:
        prompt = self.prompt_length if self.generated_from is None else min(self.generated_from, self.prompt_length)
        return Span(prompt, self.prompt_length + max(self.max_new_tokens - 1, 0))

    @property
    def cache_keys(self) -> Array:
        """The prefix cache's keys: token ids, with a hash of each image in place of its placeholders."""
        if not self.images:
            return self.tokens
        prompt = self.images.keys[: self.prompt_length]
        return np.concatenate([prompt, self.output]) if len(self.output) else prompt

    @property
    def reusable_keys(self) -> Array:
        """The keys that may come from the prefix cache: those before the first whose hidden state is needed."""
        return self.cache_keys[
            : self.output_positions.item(self.num_outputs_done)
            if self.num_outputs_done < len(self.output_positions)
            else -1
        ]

    def check_finished(self, output: Array) -> str | None:
        """The finish reason, if the request ends with the last token of `output`."""
        if not self.max_new_tokens:
            return "length" if self.num_outputs_done == len(self.output_positions) else None
        if len(output) and output[-1] in self.eos:
            return "eos"
        if len(output) and self.stop_condition and self._may_stop(output) and self.stop_condition(output):
            return "stop"
        return "length" if len(output) == self.max_new_tokens else None

    def _may_stop(self, output: Array) -> bool:
        if self.stop_interval and len(output) % self.stop_interval == 0:
            return True
        return bool(self.stop_filter(output[-1:])[0]) if self.stop_filter else not self.stop_interval


class Job:
    """The requests of one call.

    `on_hidden_states(hidden, indices)` gets hidden states a step at a time, with their indices among the output
    positions of all the requests in order.
    It must not keep `hidden`, and may see an index again after a fault. The states of
    one call all come from one adapter, which is in the model meanwhile, so that the callback can apply the head. With
    `all_hidden_states` they are [states, layers + 1, hidden].

    With `on_logits(logits, indices, lengths)` the caller chooses the tokens. It gets the next token's logits for the
    requests at `indices`, whose outputs have `lengths`, and must not keep `logits`. Those requests then pause, with
    their KV cache, until `Engine.resume`. After a fault it may get the logits of a token that it has already chosen.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        on_hidden_states: Callable[[Tensor, Array], None] | None = None,
        all_hidden_states: bool = False,
        on_logits: Callable[[Tensor, Array, Array], None] | None = None,
    ) -> None:
        self.on_logits = on_logits
        self.requests, self.on_hidden_states, self.all_hidden_states = requests, on_hidden_states, all_hidden_states
        self.unfinished = len(requests)
        self.error: Exception | None = None
        self.cancelled = False
        self.ended = False
        """The engine has let go of the job, which is finished unless it was cancelled or has an `error`."""
        num_outputs = 0
        for index, request in enumerate(requests):
            request.job, request.index, request.output_offset = self, index, num_outputs
            num_outputs += len(request.output_positions)

    def read_again(self) -> None:
        """Have an unfinished job's callback see every state anew, so that its result comes from one set of weights."""
        if self.on_hidden_states and self.unfinished:
            for request in self.requests:
                request.num_outputs_done, request.finish_reason = 0, None
