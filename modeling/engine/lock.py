"""The lock by which threads take turns at an engine."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager

import torch

from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.interrupts import interruptible


@interruptible
def _call(work: Callable[[], None]) -> None:
    work()


class EngineLock:
    """During a turn no other thread has one, `device` is active and autocast is off."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock, self._next_up = threading.Lock(), threading.Lock()
        self._threads: set[int] = set()
        """The threads that have a turn or wait for one."""
        self._can_autocast = torch.amp.is_autocast_available(device.type)

    @property
    def reentered(self) -> bool:
        """Whether this thread has, or waits for, a turn already: it is in a hook or a finalizer."""
        return threading.get_ident() in self._threads

    def run(self, work: Callable[[], None]) -> None:
        """As `hold`, but Ctrl-C cannot land between the end of the work and the end of the turn."""
        turn = self._turn()
        try:
            next(turn)
            _call(work)
        finally:
            next(turn, None)

    @contextmanager
    def hold(self) -> Iterator[None]:
        yield from self._turn()

    def _turn(self) -> Generator[None, None, None]:
        if (thread := threading.get_ident()) in self._threads:
            raise ModelingError("A model cannot be called from inside one of its own callbacks.")
        try:
            self._threads.add(thread)
            if len(self._threads) > 1:  # Locks are not fair: a long call could take every turn.
                with self._next_up, self._lock:
                    pass
            with self._lock, self._device.active():
                if self._can_autocast and torch.is_autocast_enabled(self._device.type):
                    with torch.autocast(self._device.type, enabled=False):
                        yield
                else:
                    yield
        finally:
            self._threads.discard(thread)
