"""LongRoPE in the engine. A sequence's length decides the RoPE frequencies of all its tokens.

So sequences on two sides of the trained length share no prefix, and a request that grows past it is computed anew.
"""

from bisect import bisect_left
from collections.abc import Hashable
from typing import NamedTuple, Self

from torch import nn

from modeling.attention.layer import stateful_layers
from modeling.engine.request import Request


class RopeSwitches(NamedTuple):
    lengths: tuple[int, ...] = ()
    """Rising. Longer sequences have other frequencies."""

    @classmethod
    def of(cls, model: nn.Module, context: int) -> Self:
        rotaries = (getattr(layer.spec, "rotary", None) for layer in stateful_layers(model))
        lengths = {own.max_length for own in rotaries if own and own.long_frequencies and own.max_length}
        return cls(tuple(sorted(length for length in lengths if length < context)))

    def passed(self, length: int) -> int:
        """Sequences can share their KV cache if this count is the same for them."""
        return bisect_left(self.lengths, length)

    def cache_salt(self, request: Request) -> Hashable:
        passed = self.passed(request.sequence_length)
        return (request.adapter, request.cache_salt, passed) if passed else request.cache_salt

    def bounds(self, request: Request) -> tuple[int, int]:
        """The prompt length that backends are told, and the length at which the request leaves its row."""
        passed, limit = self.passed(request.sequence_length), request.prompt_length + request.max_new_tokens
        prompt = max(request.prompt_length, self.lengths[passed - 1] + 1 if passed else 0)
        return prompt, min([limit, *(length + 1 for length in self.lengths[passed:])])
