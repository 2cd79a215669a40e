"""Kernel dispatch: an operation has a torch definition, and each device may have a kernel of the same name."""

import functools
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from modeling.errors import ModelingError

F = TypeVar("F", bound=Callable[..., Any])

BUILT_IN = ("reference", "triton")


def _plugin_kernel(package: str, module: str, name: str) -> Any:
    """A plug-in's kernel, or None if its package lacks one. A module that exists and fails to import is an error."""
    try:
        if not hasattr(importlib.import_module(package), "__path__"):
            raise ImportError("it is a module, not a package with one module for each of the definitions'")
        if importlib.util.find_spec(f"{package}.{module}") is None:
            return None
        return getattr(importlib.import_module(f"{package}.{module}"), name, None)
    except ImportError as error:
        raise ModelingError(f"The device's kernels ({package}) cannot be imported: {error}") from error


_cpu_kernel = functools.cache(functools.partial(_plugin_kernel, "modeling.kernels.cpu"))


class KernelOp(Generic[F]):
    """A class attribute that holds a function of `kernels.reference`, until `bind_kernels` sets the device's kernel.

    For `kernels.reference.norm.normalise`, the set "triton" has `kernels.triton.norm.normalise`. The set "cpu", or any
    other package, has `package.norm.normalise`, or else the definition runs.
    """

    def __init__(self, definition: F) -> None:
        self.definition = definition

    def __get__(self, instance: object, owner: type | None = None) -> F:
        return self.definition

    def implementation(self, kernels: str, invariant: bool = False) -> F:
        """This operation in the set `kernels`. If `invariant`, from the set's batch-invariant module."""
        name, module = self.definition.__name__, self.definition.__module__
        if kernels not in BUILT_IN:
            find = _cpu_kernel if kernels == "cpu" else functools.partial(_plugin_kernel, kernels)
            kernel = find("invariant" if invariant else module.rpartition(".")[2], name)
            return kernel or self.implementation("reference", invariant)
        if invariant:
            invariant_kernels = importlib.import_module(f"modeling.kernels.{kernels}.invariant")
            if name not in invariant_kernels.__all__:
                raise ModelingError(f"deterministic=True is not implemented for layers that use {name}.")
            return getattr(invariant_kernels, name)
        return getattr(importlib.import_module(module.replace(".kernels.reference.", f".kernels.{kernels}.")), name)


def bind_kernels(owner: object, kernels: str, invariant: bool = False) -> None:
    """Give each `KernelOp` of `owner` its implementation in the set `kernels`."""
    for cls in reversed(type(owner).__mro__):
        for name, value in vars(cls).items():
            if isinstance(value, KernelOp):
                vars(owner)[name] = value.implementation(kernels, invariant)
