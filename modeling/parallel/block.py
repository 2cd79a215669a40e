"""What a sharding rule works with: one module of a model that has no storage yet, and this rank's place among all."""

from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from torch import nn

from modeling.attention import StatefulLayer
from modeling.errors import ModelingError
from modeling.layers import Linear
from modeling.layers.linear import Size, Whole, channels
from modeling.parallel.process_group import Ranks
from modeling.parallel.shards import shard_parameter

M = TypeVar("M", bound=nn.Module)


class CannotShard(Exception):
    """A rule raises it, with the reason and before it changes anything, to leave its block whole on every rank."""


def scaled(run: range, size: int) -> range:
    """The channels of a run of heads."""
    return range(run.start * size, run.stop * size)


def end_to_end(parts: Iterable[tuple[int, range]]) -> list[range]:
    """Ranges within parts of the given widths, as ranges within the parts' concatenation."""
    widths, runs = zip(*parts, strict=True)
    return [range(at + run.start, at + run.stop) for at, run in zip(accumulate((0, *widths)), runs, strict=False)]


class Block:
    """A module, with its column-parallel and row-parallel linear layers and its stateful layers."""

    def __init__(self, path: str, module: nn.Module, ranks: Ranks) -> None:
        self.path, self.module, self.ranks = path, module, ranks
        self.columns = [child for child in self.children(Linear) if child.role == "column"]
        self.rows = [child for child in self.children(Linear) if child.role == "row"]
        self.stateful: list[StatefulLayer[Any]] = self.children(StatefulLayer)

    def children(self, kind: type[M]) -> list[M]:
        return [child for child in self.module.children() if isinstance(child, kind)]

    def own(self, count: int, what: str, repeatable: bool = False) -> range:
        """This rank's range of `count` heads or channels. With too few `repeatable` ones, neighbours hold the same."""
        rank, size = self.ranks.rank, self.ranks.size
        if count % size and not (repeatable and size % count == 0):
            nor = ", and is not a multiple of them" * repeatable
            raise ModelingError(f"tensor_parallel={size} does not divide the {count} {what} of {self.path}{nor}.")
        first = rank * count // size
        return range(first, first + max(count // size, 1))

    def shard(self, owner: nn.Module, name: str, axis: int | None, *runs: range) -> None:
        """Keep `runs` of a parameter along `axis`. With no axis it is a bias before the all-reduce, for rank 0 only."""
        shard_parameter(owner, name, self.ranks, axis, *runs)

    def shard_linears(self, heads: Mapping[int, range] | None = None) -> range:
        """Shard the column layers' outputs and the row layer's inputs. Returns this rank's range of those inputs.

        `heads` gives this rank's heads by their whole number, for sizes of the form (heads, channels of a head).
        """
        for layer in self.columns:
            parts = ((channels(size), self._local_channels(size, heads or {})) for size in layer.segments.values())
            self.shard_outputs(layer, *end_to_end(parts))
        self.shard_inputs(inputs := self._local_channels(self.rows[0].inputs, heads or {}))
        return inputs

    def shard_outputs(self, layer: Linear, *runs: range) -> None:
        """Keep `runs` of the outputs of one column-parallel layer."""
        shard = shard_parameter(layer, "weight", self.ranks, 0, *runs)
        assert shard
        self.shard(layer, "bias", 0, *runs)
        bounds = map(shard.held_before, accumulate((0, *layer.widths)))
        layer.widths = [end - start for start, end in pairwise(bounds)]

    def shard_inputs(self, run: range) -> None:
        """Keep `run` of the inputs of the row-parallel layer."""
        self.shard(self.rows[0], "weight", 1, run)
        self.shard(self.rows[0], "bias", None)

    def _local_channels(self, size: Size, heads: Mapping[int, range]) -> range:
        if isinstance(size, Whole):
            return range(size)
        if isinstance(size, int):
            return self.own(size, "channels")
        return scaled(heads.get(size[0]) or self.own(size[0], "groups"), size[1])
