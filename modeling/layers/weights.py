"""Parameters, and the rules that lead a checkpoint's tensors to them.

A rule's `pattern` is a regular expression that is searched for in a tensor's name. Rules apply in order, each to what
the ones before it left. The final name must be that of a parameter, or of a piece of one.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError


class FixedParameter(nn.Parameter):
    """A parameter that keeps its dtype, whatever the model's is."""


class Buffer(FixedParameter):
    """A table or statistic that is loaded like a parameter, but that publishers do not count as one."""


class HostParameter(nn.Parameter):
    """A parameter that stays in host memory, pinned so that the device's kernels can read it."""


def buffer(*shape: int, dtype: torch.dtype) -> nn.Parameter:
    return Buffer(torch.empty(shape, dtype=dtype), requires_grad=False)


def parameter(*shape: int, dtype: torch.dtype | None = None) -> nn.Parameter:
    """A parameter for the loader to fill. With no `dtype` it takes the model's."""
    kind = nn.Parameter if dtype is None else FixedParameter
    return kind(torch.empty(shape, dtype=dtype), requires_grad=False)


class Piece(NamedTuple):
    """The part `parameter[where]` of a module's parameter, which a checkpoint stores under a name of its own."""

    name: str
    parameter: str
    where: tuple[int | slice, ...]


def stacked_pieces(path: str, parameter: str, rows: Mapping[str, int]) -> Iterator[Piece]:
    """The pieces of a parameter that is its module's tensors end to end. `rows` gives each one's name and length."""
    for (name, count), end in zip(rows.items(), accumulate(rows.values()), strict=True):
        yield Piece(f"{path}.{name}", parameter, (slice(end - count, end),))


@runtime_checkable
class Packed(Protocol):
    """A module that holds several of a checkpoint's tensors in one parameter."""

    def pieces(self, path: str) -> Iterator[Piece]:
        """The pieces by their full names, given the module's `path`. Together they cover each parameter they name."""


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


def renames(names: Mapping[str, str]) -> tuple[Rename, ...]:
    """Rules that replace whole parts of a dotted name, in order. An empty replacement removes the part."""
    return tuple(
        Rename(rf"(?<![^.]){re.escape(old)}" + (r"(?![^.])" if new else r"\."), new) for old, new in names.items()
    )


@dataclass(frozen=True)
class Transpose(Rule):
    """The tensor is stored as [..., in, out]."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        return {name: tensor.mT}


@dataclass(frozen=True)
class Regroup(Rule):
    """The outputs are stored in groups that each hold a share of every segment: q, k, v of one head, then of the next.

    `shares(config)` gives the number of outputs that each segment has in one group, or None if this config's
    checkpoints hold whole segments already. Only the order of the outputs changes, so whatever else is stored for each
    output (a bias, a scale, an adapter's rows) follows with `order`.
    """

    shares: Callable[[Any], Sequence[int] | None]

    def order(self, outputs: int, config: Any) -> Tensor:
        """For each output of the model, its place in the checkpoint."""
        shares = list(self.shares(config) or [outputs])
        indices = torch.arange(outputs, device="cpu").view(-1, sum(shares))
        return torch.cat([segment.flatten() for segment in indices.split(shares, 1)])

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        axis = -1 if name.endswith("bias") else -2
        return {name: tensor.index_select(axis, self.order(tensor.shape[axis], config).to(tensor.device))}


@dataclass(frozen=True)
class Unstack(Rule):
    """The tensor's rows are `count(config)` tensors, end to end. `replacement` names them, with {} for the number."""

    replacement: str
    count: Callable[[Any], int]

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        parts = tensor.unflatten(0, (self.count(config), -1))
        return {re.sub(self.pattern, self.replacement.format(i), name, count=1): part for i, part in enumerate(parts)}


@dataclass(frozen=True)
class Convert(Rule):
    """The tensor becomes `function(tensor, config)`. The function must also work on a meta tensor."""

    function: Callable[[Tensor, Any], Tensor]

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        if not isinstance(converted := self.function(tensor, config), Tensor):
            raise TypeError(f"its function returned a {type(converted).__name__}, not a tensor")
        return {name: converted}


class DropMTPLayers(Rule):
    """The layers after the last one are for multi-token prediction (MTP). `pattern` captures the layer's number."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        beyond = int(re.findall(self.pattern, name)[0]) - config.num_hidden_layers
        drafts = getattr(config, "num_nextn_predict_layers", getattr(config, "num_mtp_layers", 0))
        return {} if 0 <= beyond < drafts else {name: tensor}


Rules: TypeAlias = tuple[Rule, ...]


def check_rules(rules: Any) -> None:
    if not isinstance(rules, tuple | list):
        raise ModelingError(f"weight_rules must be a tuple of rules, not {rules!r}.")
    for rule in rules:
        if not hasattr(rule, "apply"):
            raise ModelingError(f"weight_rules holds {rule!r}, which is not a rule. Unpack a tuple of rules with *.")
        try:
            rule.matches("")
        except (re.error, TypeError) as error:
            raise ModelingError(f"The pattern of the weight rule {rule!r} is not valid: {error}") from error
