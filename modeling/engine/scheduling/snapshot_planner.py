"""Where to take snapshots of recurrent state: at the points where requests are seen to part ways."""

from collections.abc import Callable, Iterable
from itertools import islice
from typing import NamedTuple

from modeling.arrays import common_prefix
from modeling.cache.manager import Match
from modeling.engine.request import Request

LOOKAHEAD = 256
"""How many waiting requests are compared with one that starts."""
MIN_TOKENS_SAVED = 8
"""A snapshot must save this many tokens over the one before it."""


class SnapshotPoint(NamedTuple):
    length: int
    at_branch: bool
    """Another request branches here. Otherwise the snapshot is speculative."""


class SnapshotPlanner:
    """The snapshots that running requests have reserved. A request's chunks end at each of its points.

    `num_protected` snapshots at branches can be kept at once. `atomic_span` finds the lengths at which no chunk may
    end.
    """

    def __init__(self, page_size: int, num_protected: int, atomic_span: Callable[[Request, int], object]) -> None:
        self._page_size, self._num_protected, self._atomic_span = page_size, num_protected, atomic_span
        self._points: dict[Request, list[SnapshotPoint]] = {}

    def reserve(self, request: Request, match: Match, waiting: Iterable[Request]) -> bool:
        """False, with nothing reserved, if its snapshots would evict those reserved before or their common start."""
        points = self._find(request, match, waiting)
        if new := sum(point.at_branch for point in points):
            reserved = sum(point.at_branch for planned in self._points.values() for point in planned)
            if reserved and reserved + new >= self._num_protected:
                return False
        if points:
            self._points[request] = points
        return True

    def _find(self, request: Request, match: Match, waiting: Iterable[Request]) -> list[SnapshotPoint]:
        """Where `request` parts from the tree and from the other requests."""
        keys = request.cache_keys
        same_salt = (o for o in islice(waiting, LOOKAHEAD) if o is not request and o.cache_salt == request.cache_salt)
        seen = {match.branch, *(common_prefix(keys, other.reusable_keys) for other in same_salt)}
        candidates = [SnapshotPoint(length, True) for length in sorted(seen)]
        if request.max_new_tokens and self._page_size > 1:
            # It will hardly end on a page boundary, so the next turn of a chat resumes from the last one of its prompt.
            candidates.append(SnapshotPoint(len(request.reusable_keys), False))
        points = [SnapshotPoint(match.length, False)]
        for length, at_branch in candidates:
            aligned = length - length % self._page_size
            if aligned >= points[-1].length + MIN_TOKENS_SAVED and not self._atomic_span(request, aligned):
                points.append(SnapshotPoint(aligned, at_branch))
        return points[1:]

    def should_wait_for_snapshot(self, request: Request, match: Match) -> bool:
        """Whether a reserved snapshot would let `request` resume later than it can now."""
        for owner, points in self._points.items():
            if owner.cache_salt == request.cache_salt:
                shared = common_prefix(owner.cache_keys, request.reusable_keys)
                if any(match.length < point.length <= shared for point in points):
                    return True
        return False

    def next_point(self, request: Request) -> int | None:
        return self._points[request][0].length if request in self._points else None

    def reached(self, request: Request, length: int) -> SnapshotPoint | None:
        if self.next_point(request) != length:
            return None
        point = self._points[request].pop(0)
        if not self._points[request]:
            del self._points[request]
        return point

    def forget(self, request: Request) -> None:
        self._points.pop(request, None)
