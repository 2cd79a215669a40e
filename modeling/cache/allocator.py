"""Free lists of page numbers."""

import numpy as np

from modeling.arrays import Array


class Allocator:
    """Hands out the numbers 1 to `capacity`. Returned ones go first, so untouched memory stays untouched."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._returned = np.empty(capacity, np.int32)
        self._returned_count = 0
        self._touched = 0

    @property
    def free(self) -> int:
        return self.capacity - self._touched + self._returned_count

    def take(self, count: int) -> Array:
        assert count <= self.free
        reused = min(count, self._returned_count)
        self._returned_count -= reused
        if reused == count:
            return self._returned[self._returned_count : self._returned_count + reused].copy()
        fresh = np.arange(self._touched + 1, self._touched + 1 + count - reused, dtype=np.int32)
        self._touched += len(fresh)
        if not reused:
            return fresh
        return np.concatenate([self._returned[self._returned_count : self._returned_count + reused], fresh])

    def resize(self, capacity: int) -> None:
        """Any numbers above `capacity` must be free."""
        returned = self._returned[: self._returned_count]
        returned, self._returned = returned[returned <= capacity], np.empty(capacity, np.int32)
        self._returned[: len(returned)] = returned
        self.capacity, self._returned_count, self._touched = capacity, len(returned), min(self._touched, capacity)

    def give_back(self, ids: Array) -> None:
        self._returned[self._returned_count : self._returned_count + len(ids)] = ids
        self._returned_count += len(ids)
