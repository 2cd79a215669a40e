"""Tells a user's function from another across processes, so that what it gave can be stored."""

import dis
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from types import CodeType
from typing import Any

from torch import Tensor

from modeling.evaluation.store import digest

_WRITES = ("STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR")
_MUTATORS = ("append", "extend", "insert", "pop", "add", "update", "setdefault")
_CREDENTIAL = re.compile("key|token$|secret|password", re.IGNORECASE)
_DEPTH = 8
_MAX_ELEMENTS = 1 << 24


def function_key(function: Callable[..., Any]) -> str:
    """Goes by the code and the plain values that it reads, such as a model's name or the table of a mask.

    What the code itself changes, as a counter or a log, does not count. Nor does a credential.
    """
    return digest(_Code.of(function, set()))


class _Code:
    """What one function's code reads and writes."""

    def __init__(self, function: Any, seen: set[int]) -> None:
        self._function, self._seen = function, seen
        self._steps = steps = list(_instructions(function.__code__)) if function else []
        self._changed = {step.argval for step in steps if step.opname in _WRITES}
        self._changed |= {str(step.argval) for step, following in pairwise(steps) if following.argval in _MUTATORS}
        self._attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
        self._counts_in_containers = any(step.opname == "STORE_SUBSCR" for step in steps)

    @classmethod
    def of(cls, function: Any, seen: set[int]) -> Any:
        if isinstance(function, functools.partial):
            return [cls.of(function.func, seen), cls(None, seen)._value((function.args, function.keywords))]
        if not inspect.isroutine(function) and not hasattr(function, "__wrapped__"):
            function = function.__call__
        owner, function = getattr(function, "__self__", None), inspect.unwrap(function)
        if not hasattr(function, "__code__") or id(function.__code__) in seen:
            return getattr(function, "__qualname__", "")
        return cls(function, seen | {id(function.__code__)})._parts(owner)

    def _parts(self, owner: Any) -> list[Any]:
        function, steps = self._function, self._steps
        read = {step.argval for step in steps if step.opname == "LOAD_GLOBAL"}
        variables = {name: value for name, value in function.__globals__.items() if name in read}
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has no value yet.
                variables[name] = cell.cell_contents
        texts = (step.argval for step in steps if step.opname == "LOAD_CONST" and isinstance(step.argval, str))
        environment = {name: os.environ[name] for name in set(texts) & os.environ.keys()}
        code = [(step.opname, self._value(step.argval)) for step in steps]
        defaults = (function.__defaults__, function.__kwdefaults__)
        return [code, *map(self._value, (variables, environment, defaults, owner))]

    def _value(self, value: Any, depth: int = 0) -> Any:
        if isinstance(value, str | int | float):
            return value
        if type(value) is Tensor and value.numel() <= _MAX_ELEMENTS:
            return digest(value.tolist())
        if depth > _DEPTH or value is os.environ or isinstance(value, CodeType):
            return None
        if isinstance(value, list | tuple):
            return [self._value(item, depth + 1) for item in value]
        if isinstance(value, Mapping):
            is_counter = self._counts_in_containers and depth > 0
            return sorted(
                (str(name), digest(self._value(item, depth + 1)))
                for name, item in value.items()
                if not (name in self._changed or _CREDENTIAL.search(str(name)) or (is_counter and type(item) is int))
            )
        if inspect.isroutine(value) or isinstance(value, functools.partial):
            is_users = getattr(value, "__module__", "functools") in (
                "functools",
                getattr(self._function, "__module__", None),
            )
            return self.of(value, self._seen) if is_users or inspect.ismethod(value) else None
        return self._value(self._fields(value), depth + 1) if hasattr(value, "__dict__") else None

    def _fields(self, value: Any) -> dict[str, Any]:
        """The attributes that the code names. An object that is called, as a client is, may read any of its texts."""
        is_called = any(
            inspect.isfunction(getattr(type(value), name, None)) for name in (*self._attributes, "__call__")
        )
        return {
            name: item
            for name, item in vars(value).items()
            if name in self._attributes or (is_called and isinstance(item, str | float) and name[0] != "_")
        }


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for step in dis.get_instructions(code):
        yield step
        if isinstance(step.argval, CodeType):
            yield from _instructions(step.argval)
