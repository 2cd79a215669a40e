"""The pool of cross-attention's KV cache: which slot of `PerImage` state holds which image."""

from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence


class ImagePool:
    """Requests share an image's slot. One that no request holds keeps its image until another needs the room."""

    def __init__(self, count: int) -> None:
        self.slots: dict[int, list[int]] = {}
        """The slots of each row that has images, in the order of its images."""
        self.unwritten: set[int] = set()
        """Slots that the first step to read them must fill."""
        self._free = list(range(count, 0, -1))
        self._by_key: OrderedDict[Hashable, int] = OrderedDict()
        self._holders: Counter[int] = Counter()

    def fits(self, keys: Sequence[Hashable]) -> bool:
        return len(set(keys) - self._by_key.keys()) <= len(self._free) + len(self._evictable(keys))

    def _evictable(self, requested: Sequence[Hashable]) -> list[Hashable]:
        return [key for key, slot in self._by_key.items() if not self._holders[slot] and key not in requested]

    def hold(self, row: int, keys: Sequence[Hashable]) -> None:
        evictable = self._evictable(keys)
        for key in dict.fromkeys(keys):
            if key not in self._by_key:
                self._by_key[key] = slot = self._free.pop() if self._free else self._by_key.pop(evictable.pop(0))
                self.unwritten.add(slot)
        for key in keys:
            self._by_key.move_to_end(key)
        self.slots[row] = [self._by_key[key] for key in keys]
        self._holders.update(self.slots[row])

    def release(self, row: int) -> None:
        self._holders.subtract(self.slots.pop(row, ()))
