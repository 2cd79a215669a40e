"""LongRoPE in the engine. A sequence's length decides the RoPE frequencies of all its tokens.

So sequences on two sides of a switch share no prefix, and a request that grows past one is prefilled anew.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

from modeling.engine.extension import EngineExtension
from modeling.engine.request import Request
from modeling.engine.scheduling.running_batch import RunningBatch


class LongRope(EngineExtension):
    def __init__(self, thresholds: Sequence[int]) -> None:
        self._thresholds = thresholds

    def cache_salt(self, request: Request, salt: Hashable) -> Hashable:
        passed = bisect_left(self._thresholds, request.sequence_length)
        return (request.adapter, salt, passed) if passed else salt

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        """Backends choose frequencies by a prompt's length, so all that is prefilled past a switch counts as prompt."""
        passed = bisect_left(self._thresholds, request.sequence_length)
        if passed:
            running.prompt_lens[row] = max(running.prompt_lens[row], self._thresholds[passed - 1] + 1)
        if passed < len(self._thresholds):
            running.max_lens[row] = min(running.max_lens[row], self._thresholds[passed] + 1)
