"""A table of classes by name, which other packages add to, and whose entries are imported when they are chosen."""

import functools
import importlib
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, Generic, TypeVar

from modeling.errors import ModelingError, unknown

T = TypeVar("T")


def imported(entry: Any, what: str) -> Any:
    """`entry` itself, or what it names if it is "package.module:name"."""
    if not isinstance(entry, str):
        return entry
    module, _, attribute = entry.partition(":")
    try:
        return getattr(importlib.import_module(module), attribute)
    except Exception as error:  # An SDK that is missing or does not fit fails in its own way.
        raise ModelingError(f"{what} ({entry}) cannot be imported: {error}") from error


class Registry(Generic[T]):
    """Classes by name. An entry is a class or "package.module:Class"; installed packages add theirs by entry point."""

    def __init__(self, what: str, base: Any, built_in: Mapping[str, type[T] | str]) -> None:
        self.what, self._base, self._built_in = what, base, built_in
        self.plural = f"{what}s"

    @functools.cached_property
    def entries(self) -> dict[str, type[T] | str]:
        group = f"modeling.{self.plural.replace(' ', '_')}"
        return {**self._built_in, **{entry.name: entry.value for entry in entry_points(group=group)}}

    def register(self, name: str, entry: type[T] | str) -> None:
        if not isinstance(name, str) or name in ("", "auto"):
            raise ModelingError(f"{name!r} cannot be the name of a {self.what}.")
        if isinstance(entry, str) and entry.count(":") != 1:
            raise ModelingError(f"The {self.what} {name!r} must be a class or 'package.module:Class', not {entry!r}.")
        self.entries[name] = entry if isinstance(entry, str) else self._checked(name, entry)

    def __getitem__(self, name: str) -> type[T]:
        if not isinstance(name, str) or name not in self.entries:
            raise unknown(self.what, name, self.entries)
        entry = self.entries[name]
        return self._checked(name, imported(entry, f"The {self.what} {name!r}"))

    def _checked(self, name: str, cls: Any) -> type[T]:
        if not (isinstance(cls, type) and issubclass(cls, self._base)):
            raise ModelingError(f"The {self.what} {name!r} must be a subclass of {self._base.__name__}, not {cls!r}.")
        return cls


class FunctionRegistry(Registry[Any]):
    """As `Registry`, for functions."""

    def __init__(self, what: str, plural: str, built_in: Mapping[str, Any]) -> None:
        super().__init__(what, None, built_in)
        self.plural = plural

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(name)

    def register(self, name: str, entry: Any) -> None:
        super().register(name, entry)

    def _checked(self, name: str, cls: Any) -> Any:
        if not callable(cls):
            raise ModelingError(f"The {self.what} {name!r} must be a function, not {cls!r}.")
        return cls
