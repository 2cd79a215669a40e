"""The lock by which threads take turns at an engine, and share its steps."""

import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue
from typing import NamedTuple

import torch

from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.interrupts import interruptible

_DOZE_SECONDS = 1.0
"""A sleeping thread looks again this often, since Ctrl-C may have stopped the thread that was about to wake it."""


class _Waiter(NamedTuple):
    until: Callable[[], bool]
    alarm: SimpleQueue[None]


@interruptible
def _call(work: Callable[[], None]) -> None:
    work()


def _called_from_inside() -> ModelingError:
    return ModelingError("A model cannot be called from inside one of its own callbacks.")


class EngineLock:
    """During a turn no other thread has one, `device` is active and autocast is off."""

    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock, self._next_up = threading.Lock(), threading.Lock()
        self._threads: set[int] = set()
        """The threads that have a turn or wait for one."""
        self._waiters: dict[int, _Waiter] = {}
        """The threads in `share`, in order of arrival. Each change is one operation, which no signal can split."""
        self._can_autocast = torch.amp.is_autocast_available(device.type)

    @property
    def reentered(self) -> bool:
        """Whether this thread has, or waits for, a turn already: it is in a hook or a finalizer."""
        return threading.get_ident() in self._threads

    @property
    def num_waiting(self) -> int:
        return len(self._waiters)

    def share(self, step: Callable[[], None], until: Callable[[], bool]) -> None:
        """Return after the first `step`, of any thread, after which `until()` holds.

        The thread that has waited longest makes every step, and asks each waiter's `until`. The others sleep.
        """
        thread, waiters, alarm = threading.get_ident(), self._waiters, SimpleQueue[None]()
        if thread in self._threads or thread in waiters:
            raise _called_from_inside()
        try:
            waiters[thread] = _Waiter(until, alarm)
            while thread in waiters:
                if next(iter(waiters.copy()), None) == thread:
                    self.run(step)
                    self._wake_satisfied()
                else:
                    with suppress(Empty):
                        alarm.get(timeout=_DOZE_SECONDS)
        finally:
            waiters.pop(thread, None)
            if successor := next(iter(waiters.copy().values()), None):
                successor.alarm.put(None)

    def _wake_satisfied(self) -> None:
        for thread, waiter in self._waiters.copy().items():
            if waiter.until() and (woken := self._waiters.pop(thread, None)):
                woken.alarm.put(None)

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
            raise _called_from_inside()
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
