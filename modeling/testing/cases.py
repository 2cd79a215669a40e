"""What a kind of layer brings to `check-backend`: specs to try, random inputs, and its definition."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar, Generic

import torch
from torch import Tensor

from modeling.attention import RotarySpec, Spec
from modeling.attention.backend import SpecT
from modeling.attention.kinds import kind_of
from modeling.errors import ModelingError
from modeling.plugins import imported


def rotary(width: int, base: float = 100.0, **settings: Any) -> RotarySpec:
    return RotarySpec(tuple((base ** -(torch.arange(0, width, 2) / width)).tolist()), **settings)


def map_tensors(function: Callable[[Tensor], Any], inputs: Any) -> Any:
    """`inputs`, a tensor or nested tuples, with `function` applied to each tensor."""
    if isinstance(inputs, tuple):
        values = [map_tensors(function, value) for value in inputs]
        return type(inputs)(*values) if hasattr(inputs, "_fields") else tuple(values)
    return function(inputs) if isinstance(inputs, Tensor) else inputs


def in_float64(x: Tensor) -> Tensor:
    return x.double() if x.is_floating_point() else x


class Draw:
    """Makes one layer's inputs, with a standard deviation of `scale`. They may then be changed in place."""

    def __init__(self, count: int, dtype: torch.dtype, generator: torch.Generator) -> None:
        self._count, self._dtype, self._generator = count, dtype, generator
        self.per_token: list[Tensor] = []
        self.sliced: list[Tensor] = []

    def weight(self, *shape: int, scale: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """A parameter of the layer, in the model's dtype unless it has its own."""
        return (scale * torch.randn(shape, generator=self._generator)).to(dtype or self._dtype)

    def tokens(self, *shape: int, scale: float = 1.0, contiguous: bool = False) -> Tensor:
        """[tokens, *shape]. Unless models always make it `contiguous`, a backend gets it as a slice of wider rows."""
        self.per_token.append(tensor := self.weight(self._count, *shape, scale=scale))
        if not contiguous:
            self.sliced.append(tensor)
        return tensor


class Cases(ABC, Generic[SpecT]):
    """One kind's test cases, named by `LayerKind.cases`. Steps, pages and batches are the same for all kinds."""

    features: ClassVar[Mapping[str, Any]]
    """Small specs by name. Each meets every sort of step.

    The first that a backend takes also meets long contexts, many requests and the other conditions. So does each later
    one whose state has a new lifetime.
    """
    float32_only: ClassVar[Collection[str]] = ()
    """Features and models with a discrete choice, which rounding to 16 bits would change."""
    long_context: ClassVar[int] = 2200
    also_long: ClassVar[Mapping[str, int]] = {}
    """Further features that meet a long context, with its length. Kernels split one, and must merge the pieces."""
    models: ClassVar[Mapping[str, Mapping[str, Any]]] = {}
    """The config.json of tiny models with such layers, by name."""

    @abstractmethod
    def inputs(self, spec: SpecT, draw: Draw) -> Any:
        """What `Backend.run` gets: a tuple of tensors from `draw`, of None, and of such tuples."""

    @abstractmethod
    def define(self, spec: SpecT, inputs: Any, positions: Tensor) -> Tensor:
        """The outputs at `positions`, given one whole sequence in float64. It shares no code with a backend."""

    def tolerance_factor(self, spec: SpecT) -> float:
        """How many times the rounding error of plain attention a right backend may have."""
        return 1.0

    def with_precision(self, spec: SpecT, cache_dtype: torch.dtype | None, invariant: bool) -> SpecT | None:
        """`spec` under the options `kv_cache_dtype` and `deterministic`, if the kind has them."""
        return None


def cases_of(spec: Spec | type[Spec]) -> Cases:
    if (entry := kind_of(spec).cases) is None:
        raise ModelingError(f"The LayerKind of {spec.kind} layers names no cases.")
    return imported(entry, f"The cases of {spec.kind} layers")()
