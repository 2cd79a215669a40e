"""Sequences of any length in bounded memory."""

import operator
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

T = TypeVar("T")
IN_MEMORY = 4096
"""The most items that stay a plain list."""
_BLOCK = 256


def batched(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def spooled(items: Iterable[T]) -> Sequence[T]:
    """The items as a list, or if they are many, as a `Spool`."""
    remaining = iter(items)
    first = list(islice(remaining, IN_MEMORY + 1))
    return first if len(first) <= IN_MEMORY else Spool(chain(first, remaining))


class Spool(Sequence[T]):
    """A read-only sequence in a temporary file. Reading it in order is fast, since it is pickled in blocks."""

    def __init__(self, items: Iterable[T]) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._blocks: list[int | list[T]] = []
        """Where each block starts in the file, or the block itself if it cannot be pickled."""
        self._length = 0
        self._last_read: tuple[int, list[T]] = (-1, [])
        self._lock = threading.Lock()
        for block in batched(items, _BLOCK):
            self._length += len(block)
            try:
                content = pickle.dumps(block)
            except Exception:  # A user's rows may hold any object.
                self._blocks.append(block)
            else:
                self._blocks.append(self._file.seek(0, os.SEEK_END))
                self._file.write(content)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(chosen := range(self._length)[index], range):
            return [self[idx] for idx in chosen]
        return self._block(chosen // _BLOCK)[chosen % _BLOCK]

    def __iter__(self) -> Iterator[T]:
        return chain.from_iterable(map(self._block, range(len(self._blocks))))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and len(self) == len(other) and all(map(operator.eq, self, other))

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def _block(self, number: int) -> list[T]:
        if isinstance(start := self._blocks[number], list):
            return start
        with self._lock:
            if self._last_read[0] != number:
                self._file.seek(start)
                self._last_read = number, pickle.load(self._file)
            return self._last_read[1]
