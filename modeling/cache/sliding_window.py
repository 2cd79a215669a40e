"""The KV cache pages of sliding-window layers, which are let go while their request still runs."""

import numpy as np

from modeling.arrays import Array
from modeling.cache.allocator import Allocator


class WindowPages:
    """Each window page shadows one ordinary page, its owner, and is held by the requests that can still see it.

    One that nobody holds stays as long as its owner does, so that a cached prefix can resume, until its room is needed.
    """

    def __init__(self, capacity: int, pages: int) -> None:
        self.allocator = Allocator(capacity)
        self.of = np.zeros(pages + 1, np.int32)
        """The window page of each ordinary page, or 0."""
        self.held = 0
        self._owner = np.zeros(capacity + 1, np.int32)
        self._holders = np.zeros(capacity + 1, np.int32)
        self._released_at = np.zeros(capacity + 1, np.int64)
        self._clock = 0

    @property
    def available(self) -> int:
        return self.allocator.capacity - self.held

    def take(self, owners: Array) -> Array:
        """New window pages for `owners`, held once."""
        if (short := len(owners) - self.allocator.free) > 0:
            idle = np.flatnonzero((self._holders == 0) & (self._owner != 0))
            # Finding the oldest reads every page, so more go at a time than are needed now.
            count = min(max(short, self.allocator.capacity // 32), len(idle))
            self.disown(self._owner[idle[np.argpartition(self._released_at[idle], count - 1)[:count]]])
        pages = self.allocator.take(len(owners))
        self.of[owners], self._owner[pages] = pages, owners
        self.hold(pages)
        return pages

    def hold(self, pages: Array) -> None:
        self.held += int((self._holders[pages] == 0).sum())
        self._holders[pages] += 1

    def release(self, pages: Array) -> None:
        pages, times = np.unique(pages, return_counts=True)
        self._holders[pages] -= times
        self._clock += 1
        self._released_at[pages] = self._clock
        idle = pages[self._holders[pages] == 0]
        self.held -= len(idle)
        self.allocator.give_back(idle[self._owner[idle] == 0])

    def disown(self, owners: Array) -> None:
        """Take their window pages from the ordinary pages `owners`."""
        pages = self.of[owners]
        pages = pages[pages != 0]
        self.of[owners], self._owner[pages] = 0, 0
        self.allocator.give_back(pages[self._holders[pages] == 0])

    def transfer(self, owners: Array, new_owners: Array) -> None:
        """Pass window pages on to other pages of the same tokens that have none."""
        passed = (self.of[new_owners] == 0) & (self.of[owners] != 0)
        owners, new_owners = owners[passed], new_owners[passed]
        self.of[new_owners], self._owner[self.of[owners]] = self.of[owners], new_owners
        self.of[owners] = 0
