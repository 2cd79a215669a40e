"""LongRoPE in the engine. A sequence's length decides the RoPE frequencies of all its tokens.

So sequences on two sides of a switch share no prefix, and a request that grows past one is prefilled anew.
"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence

from modeling.engine.feature import Feature
from modeling.engine.request import Request
from modeling.engine.scheduling.running_batch import RunningBatch


class LongRope(Feature):
    def __init__(self, switches: Sequence[int]) -> None:
        self._switches = switches

    def cache_salt(self, request: Request, salt: Hashable) -> Hashable:
        passed = bisect_left(self._switches, request.sequence_length)
        return (request.adapter, salt, passed) if passed else salt

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        """Backends choose frequencies by a prompt's length, so all that is prefilled past a switch counts as prompt."""
        passed = bisect_left(self._switches, request.sequence_length)
        if passed:
            running.prompt[row] = max(running.prompt[row], self._switches[passed - 1] + 1)
        if passed < len(self._switches):
            running.limit[row] = min(running.limit[row], self._switches[passed] + 1)
