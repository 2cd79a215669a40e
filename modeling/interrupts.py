"""Finishes the `with` blocks that Ctrl-C, or any signal handler that raises, has left half entered or half left.

An exception can land in a context manager's `__enter__` or `__exit__`. Its clean-up then waits until the frame is
freed, and a notebook keeps the last traceback for good: a lock would stay held, or inference mode on.
"""

import functools
import traceback
from collections.abc import Callable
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
