"""Where to take snapshots of recurrent state: at the points where requests are seen to part ways."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from modeling.arrays import common_prefix
from modeling.cache.manager import Match
from modeling.engine.request import Request

LOOKAHEAD = 256
"""How many waiting requests are compared with one that starts."""
MIN_GAIN = 8
"""A snapshot must save this many tokens over the one before it."""


class Point(NamedTuple):
    length: int
    wanted: bool
    """Another request branches here. Otherwise the snapshot is a guess."""


class SnapshotPlanner:
    """The snapshots that running requests have promised. A request's chunks end at each of its points.

    `safe` wanted snapshots can be kept at once. `atomic_span` finds the lengths at which no chunk may end.
    """

    def __init__(self, page_size: int, safe: int, atomic_span: Callable[[Request, int], object]) -> None:
        self._page_size, self._safe, self._atomic_span = page_size, safe, atomic_span
        self._points: dict[Request, list[Point]] = {}

    def promise(self, request: Request, match: Match, waiting: Iterable[Request]) -> bool:
        """False, with nothing promised, if its snapshots would push out those promised before or their common start."""
        points = self._find(request, match, waiting)
        if new := sum(point.wanted for point in points):
            promised = sum(point.wanted for planned in self._points.values() for point in planned)
            if promised and promised + new >= self._safe:
                return False
        if points:
            self._points[request] = points
        return True

    def _find(self, request: Request, match: Match, waiting: Iterable[Request]) -> list[Point]:
        """Where `request` parts from the tree and from the other requests."""
        keys = request.keys
        alike = (o for o in islice(waiting, LOOKAHEAD) if o is not request and o.cache_salt == request.cache_salt)
        seen = {match.branch, *(common_prefix(keys, other.reusable) for other in alike)}
        candidates = [Point(length, True) for length in sorted(seen)]
        if request.max_new_tokens and self._page_size > 1:
            # It will hardly end on a page boundary, so the next turn of a chat resumes from the last one of its prompt.
            candidates.append(Point(len(request.reusable), False))
        points = [Point(match.length, False)]
        for length, wanted in candidates:
            whole = length - length % self._page_size
            if whole >= points[-1].length + MIN_GAIN and not self._atomic_span(request, whole):
                points.append(Point(whole, wanted))
        return points[1:]

    def worth_waiting(self, request: Request, match: Match) -> bool:
        """Whether a promised snapshot would let `request` resume later than it can now."""
        for leader, points in self._points.items():
            if leader.cache_salt == request.cache_salt:
                shared = common_prefix(leader.keys, request.reusable)
                if any(match.length < point.length <= shared for point in points):
                    return True
        return False

    def next_point(self, request: Request) -> int | None:
        return self._points[request][0].length if request in self._points else None

    def reached(self, request: Request, length: int) -> Point | None:
        if self.next_point(request) != length:
            return None
        point = self._points[request].pop(0)
        if not self._points[request]:
            del self._points[request]
        return point

    def forget(self, request: Request) -> None:
        self._points.pop(request, None)
