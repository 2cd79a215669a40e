"""Tells a user's function from another across processes, so that what it gave can be stored."""

import dis
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from modeling.evaluation.store import digest

_WRITES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")


def function_key(function: Callable[..., Any]) -> str:
    """Goes by the code and the plain values that it reads, such as a model's name. Counters and logs do not count."""
    return digest(list(_parts(function, set())))


def _parts(value: Any, seen: set[int]) -> Iterator[Any]:
    if isinstance(value, str | int | float):
        yield value
    elif isinstance(value, tuple):
        yield [list(_parts(item, seen)) for item in value]
    elif isinstance(value, Mapping):
        yield sorted((str(name), item) for name, item in value.items() if isinstance(item, str | float))
    elif isinstance(value, functools.partial):
        yield from _parts((value.func, value.args, tuple(value.keywords.items())), seen)
    elif callable(value) and not isinstance(value, type) and id(value) not in seen:
        seen.add(id(value))
        yield from _function_parts(value, seen)


def _function_parts(function: Any, seen: set[int]) -> Iterator[Any]:
    if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
        function = function.__call__
    variables = dict(getattr(getattr(function, "__self__", None), "__dict__", {}))
    if not (code := getattr(function := inspect.unwrap(function), "__code__", None)):
        yield getattr(function, "__qualname__", "")
        return
    steps = list(_instructions(code))
    for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & function.__globals__.keys():
        value = function.__globals__[name]
        if not callable(value) or getattr(value, "__module__", None) == function.__module__:
            variables[name] = value
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            variables[name] = cell.cell_contents
    yield [(step.opname, list(_parts(step.argval, seen))) for step in steps]
    yield from _parts((function.__defaults__, tuple((function.__kwdefaults__ or {}).items())), seen)
    for name in sorted(variables.keys() - {step.argval for step in steps if step.opname in _WRITES}):
        yield from _parts(variables[name], seen)


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
