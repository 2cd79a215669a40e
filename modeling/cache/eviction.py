"""When the KV cache of a request is compacted to its budget, and how much it holds until then."""

from typing import NamedTuple

INTERVAL = 64
"""The generated tokens between two compactions."""


class Span(NamedTuple):
    """A request's lengths: that of its prompt, and the most tokens that it will compute."""

    prompt: int
    total: int


class EvictionSchedule(NamedTuple):
    """A request is compacted after each `prefill_chunk` of its prompt, at the prompt's end, and then each INTERVAL.

    These points follow from the request alone. So no neighbour changes its result, and after a preemption it meets the
    same points again, with the tokens between two of them in one step.
    """

    budget: int
    prefill_chunk: int

    def next_point(self, span: Span, last_point: int = 0) -> int | None:
        """The length at which the request is compacted next, or None if it ends first."""
        start = max(last_point, self.budget)
        point = min(start + self.prefill_chunk, span.prompt) if start < span.prompt else start + INTERVAL
        return point if point < span.total else None

    def most_held(self, span: Span) -> int:
        """The most tokens that the request has in the KV cache at a time."""
        generated = span.total - max(span.prompt, self.budget)
        return min(
            self.budget + max(min(span.prompt - self.budget, self.prefill_chunk), min(generated, INTERVAL)), span.total
        )
