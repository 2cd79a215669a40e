"""Parameters, and the rules that lead a checkpoint's tensors to them.

A rule's `pattern` is a regular expression that is searched for in a tensor's name. Rules apply in order, each to what
the ones before it left. The final name must be that of a parameter, or of a piece of one.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor, nn


class FixedParameter(nn.Parameter):
    """A parameter that keeps its dtype, whatever the model's is."""


def parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A parameter for the loader to fill. With no `dtype` it takes the model's."""
    kind = nn.Parameter if dtype is None else FixedParameter
    return kind(torch.empty(shape, dtype=dtype), requires_grad=False)


class Piece(NamedTuple):
    """The part `parameter[where]` of a module's parameter, which a checkpoint stores under a name of its own."""

    name: str
    parameter: str
    where: tuple[int | slice, ...]


@runtime_checkable
class Packed(Protocol):
    """A module that holds several of a checkpoint's tensors in one parameter."""

    def pieces(self, path: str) -> Iterator[Piece]:
        """The pieces by their full names, given the module's own. Together they cover each parameter they name."""


@dataclass(frozen=True)
class Rule:
    pattern: str

    def matches(self, name: str) -> bool:
        return re.search(self.pattern, name) is not None

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        raise NotImplementedError


@dataclass(frozen=True)
class Drop(Rule):
    """The tensor is not a weight of this model."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {}


@dataclass(frozen=True)
class Rename(Rule):
    replacement: str

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {re.sub(self.pattern, self.replacement, name, count=1): tensor}


@dataclass(frozen=True)
class Transpose(Rule):
    """The tensor is stored as [..., in, out]."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {name: tensor.mT}


@dataclass(frozen=True)
class Convert(Rule):
    """The tensor becomes `function(tensor, config)`. The function must also work on a meta tensor."""

    function: Callable[[Tensor, Any], Tensor]

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {name: self.function(tensor, config)}


Rules: TypeAlias = tuple[Rule, ...]
