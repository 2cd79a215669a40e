"""Where to take snapshots of carried state: at the points where requests are seen to part ways."""

from collections.abc import Iterable
from itertools import islice

from modeling.arrays import common_prefix
from modeling.cache.manager import Match
from modeling.runtime.request import Request

LOOKAHEAD = 256
"""How many waiting requests are compared with one that starts."""
MIN_GAIN = 8
"""A snapshot must save this many tokens over the one before it."""


class Branches:
    """The snapshots that running requests have promised. A request's chunks end at each of its points."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._points: dict[Request, list[int]] = {}

    def promise(self, request: Request, match: Match, waiting: Iterable[Request]) -> None:
        others = (other for other in islice(waiting, LOOKAHEAD) if other.identity == request.identity)
        seen = {match.branch, *(common_prefix(request.tokens, other.reusable) for other in others)}
        points = [match.length]
        for point in sorted(length - length % self._page_size for length in seen):
            if point >= points[-1] + MIN_GAIN:
                points.append(point)
        if points[1:]:
            self._points[request] = points[1:]

    def worth_waiting(self, request: Request, match: Match) -> bool:
        """Whether a promised snapshot would let `request` resume later than it can now."""
        for leader, points in self._points.items():
            if leader.identity == request.identity:
                shared = common_prefix(leader.tokens, request.reusable)
                if any(match.length < point <= shared for point in points):
                    return True
        return False

    def next_point(self, request: Request) -> int | None:
        return self._points[request][0] if request in self._points else None

    def reached(self, request: Request, length: int) -> bool:
        if self.next_point(request) != length:
            return False
        del self._points[request][0]
        if not self._points[request]:
            del self._points[request]
        return True

    def forget(self, request: Request) -> None:
        self._points.pop(request, None)
