"""Kernel dispatch: an operation has a torch definition, and a twin of the same name for each device."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from modeling.errors import ModelingError

F = TypeVar("F", bound=Callable[..., Any])

BUILT_IN = ("reference", "triton")


def _outside_twin(package: str, module: str, name: str) -> Any:
    """None where the package has no such module or function. One that is there and fails to import is an error."""
    try:
        if not hasattr(importlib.import_module(package), "__path__"):
            raise ImportError("it is a module, not a package with one module for each of the definitions'")
        if importlib.util.find_spec(f"{package}.{module}") is None:
            return None
        return getattr(importlib.import_module(f"{package}.{module}"), name, None)
    except ImportError as error:
        raise ModelingError(f"The device's kernels ({package}) cannot be imported: {error}") from error


class KernelOp(Generic[F]):
    """A class attribute that holds a function of `kernels.reference`, until `bind_kernels` gives the instance its twin.

    The twin of `kernels.reference.norm.normalise` in the set "triton" is `kernels.triton.norm.normalise`. In any other
    package it is `package.norm.normalise`, or the definition itself if there is none.
    """

    def __init__(self, definition: F) -> None:
        self.definition = definition

    def __get__(self, instance: object, owner: type | None = None) -> F:
        return self.definition

    def twin(self, kernels: str, invariant: bool = False) -> F:
        """An `invariant` twin, from the set's module of that name, gives a token the same bits in any batch."""
        name, module = self.definition.__name__, self.definition.__module__
        if kernels not in BUILT_IN:
            own = _outside_twin(kernels, "invariant" if invariant else module.rpartition(".")[2], name)
            return own or self.twin("reference", invariant)
        if invariant:
            twins = importlib.import_module(f"modeling.kernels.{kernels}.invariant")
            if name not in twins.__all__:
                raise ModelingError(f"deterministic=True is not implemented for layers that use {name}.")
            return getattr(twins, name)
        return getattr(importlib.import_module(module.replace(".kernels.reference.", f".kernels.{kernels}.")), name)


def bind_kernels(owner: object, kernels: str, invariant: bool = False) -> None:
    for cls in reversed(type(owner).__mro__):
        for name, value in vars(cls).items():
            if isinstance(value, KernelOp):
                vars(owner)[name] = value.twin(kernels, invariant)
