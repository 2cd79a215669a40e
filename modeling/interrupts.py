"""Keeps Ctrl-C, or any signal handler that raises, from leaving something half done.

An exception can land in a context manager's `__enter__` or `__exit__`. Its clean-up then waits until the frame is
freed, and a notebook keeps the last traceback for good: a lock would stay held, or inference mode on.
"""

import functools
import signal
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import ParamSpec, TypeVar

import torch

_P = ParamSpec("_P")
_R = TypeVar("_R")


def interruptible(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Whatever `function` raises, its context managers have cleaned up, and torch's grad mode is as it was."""

    @functools.wraps(function)
    def call(*arguments: _P.args, **keywords: _P.kwargs) -> _R:
        grad_enabled = torch.is_grad_enabled()
        try:
            return function(*arguments, **keywords)
        except BaseException as error:
            for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
                if frame.f_code.co_name in ("__enter__", "__exit__"):
                    frame.clear()
            torch.set_grad_enabled(grad_enabled)
            raise

    return call


@contextmanager
def signals_deferred() -> Iterator[None]:
    """Signals are handled after the block. It is for short work on the driver's state, which nothing could repair."""
    numbers = signal.valid_signals() if threading.current_thread() is threading.main_thread() else ()
    handlers = {int(number): handler for number in numbers if callable(handler := signal.getsignal(number))}
    arrived: list[tuple[int, FrameType | None]] = []
    deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        if deferring:
            arrived.append((number, frame))
        else:  # Another signal came before this one had its handler back.
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        deferring = False
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived:
            handlers[number](number, frame)
