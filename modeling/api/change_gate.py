"""A lock that keeps a model's weights, adapters and tokenizer unchanged for the length of several calls."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from modeling.errors import ModelingError


class ChangeGate:
    """Any number of threads may hold the model at a time, or any number change it, but never both."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._holding: list[int] = []
        self._changing: list[int] = []

    @contextmanager
    def hold(self) -> Iterator[None]:
        yield from self._join(self._holding, self._changing)

    @contextmanager
    def change(self) -> Iterator[None]:
        yield from self._join(self._changing, self._holding)

    def _join(self, group: list[int], excluded: list[int]) -> Iterator[None]:
        if (thread := threading.get_ident()) in excluded:
            raise ModelingError("A model cannot be changed from inside its own evaluation, nor the other way round.")
        before = group.count(thread)
        try:
            with self._condition:
                self._condition.wait_for(lambda: not excluded)
                group.append(thread)
            yield
        finally:
            with self._condition:
                if group.count(thread) > before:
                    group.remove(thread)
                self._condition.notify_all()
