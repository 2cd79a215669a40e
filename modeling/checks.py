"""Checks on single numbers and flags, from configs and from arguments. Sets of options are in `options/`."""

import functools
import inspect
import math
import sys
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ParamSpec, TypeVar

from modeling.errors import ModelingError, unknown

_LARGEST: Any = sys.float_info.max
_P = ParamSpec("_P")
_R = TypeVar("_R")


def integer(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise ModelingError(f"{name} must be an integer, not {value!r}.")
    if least is not None and int(value) < least:
        raise ModelingError(f"{name} must be at least {least}, not {value}.")
    if abs(int(value)) >= 2**64:
        raise ModelingError(f"{name} must be below the limit of 2**64.")
    return int(value)


def number(name: str, value: object, least: float = -math.inf, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not -_LARGEST <= value <= _LARGEST:
        raise ModelingError(f"{name} must be a finite number, not {value!r}.")
    if not least <= float(value) <= most:
        raise ModelingError(f"{name} must lie in [{least:g}, {most:g}], not {value}.")
    return float(value)


def positive(name: str, value: object, most: float = math.inf) -> float:
    checked = number(name, value, 0, most)
    if checked == 0:
        raise ModelingError(f"{name} must be above 0.")
    return checked


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ModelingError(f"{name} must be True or False, not {value!r}.")
    return value


def keywords(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Makes a public function refuse an unknown keyword with the list of those that it knows."""
    known = inspect.signature(function).parameters.keys() - {"self"}

    @functools.wraps(function)
    def checked(*args: _P.args, **arguments: _P.kwargs) -> _R:
        for name in arguments.keys() - known:
            raise unknown("option", name, known)
        return function(*args, **arguments)

    return checked
