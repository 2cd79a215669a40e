"""A backend's per-step attention metadata, and how it is refreshed before a CUDA graph is replayed.

A CUDA graph remembers addresses, so a new step's plan is copied into the captured one. Every field says how.
"""

import dataclasses
from typing import Any, ClassVar, Self, dataclass_transform

import torch

from modeling.arrays import upload


def matched() -> Any:
    """A field that the CUDA graph has baked in: a refresh fails if it differs."""
    return dataclasses.field(metadata={"refresh": "match"})


def copied() -> Any:
    """A tensor, a nested plan or None. A refresh copies it in place. A tensor may be built on the host."""
    return dataclasses.field(metadata={"refresh": "copy"})


def rebound() -> Any:
    """A field that the CUDA graph does not read: a refresh replaces it."""
    return dataclasses.field(metadata={"refresh": "rebind"})


@dataclass_transform(field_specifiers=(matched, copied, rebound))
class Plan:
    """The base of a backend's plans. Subclasses become dataclasses of `matched()`, `copied()` or `rebound()` fields."""

    _fields: ClassVar[tuple[dataclasses.Field[Any], ...]]

    def __init_subclass__(cls) -> None:
        cls._fields = dataclasses.fields(dataclasses.dataclass(eq=False)(cls))  # type: ignore[arg-type]
        for field in cls._fields:
            if "refresh" not in field.metadata:
                raise TypeError(f"{cls.__name__}.{field.name} needs a refresh class: matched(), copied() or rebound().")

    def place(self, device: torch.device, into: Self | None = None) -> Self:
        """This plan with its copied fields on `device`, or `into` after taking this plan's values."""
        if into is not None and type(into) is not type(self):
            raise TypeError(f"A {type(into).__name__} cannot be refreshed from a {type(self).__name__}.")
        target = self if into is None else into
        for field in self._fields:
            new, old = getattr(self, field.name), getattr(target, field.name)
            refresh = field.metadata["refresh"]
            if into is not None and new is old:
                continue
            if refresh == "rebind":
                setattr(target, field.name, new)
            elif into is not None and _outline(refresh, new) != _outline(refresh, old):
                raise ValueError(
                    f"{type(self).__name__}.{field.name} was {_outline(refresh, old)} when its graph was captured, "
                    f"and is now {_outline(refresh, new)}."
                )
            elif refresh == "match" or new is None:
                continue
            elif isinstance(new, Plan):
                new.place(device, None if into is None else old)
            elif into is None:
                setattr(self, field.name, upload(new, device))
            elif new.data_ptr() != old.data_ptr():
                upload(new, device, into=old)
        return target


def _outline(refresh: str, value: Any) -> Any:
    """What must stay the same about a field: a matched one's value, or a copied one's shape and dtype."""
    if refresh == "match":
        return value
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else type(value)
