"""A shard: the part of a parameter that one rank holds."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from modeling.parallel.process_group import Ranks

Where: TypeAlias = tuple[int | slice, ...]


class Shard(NamedTuple):
    """The part of a tensor of `shape` that consists of the rising `runs` along `axis`, end to end.

    With no `axis` it is a bias of outputs that are summed over the ranks: the first holds it, and the others zeros.
    """

    ranks: Ranks
    shape: tuple[int, ...]
    axis: int | None = None
    runs: tuple[range, ...] = ()

    @property
    def held_shape(self) -> tuple[int, ...]:
        return tuple(sum(map(len, self.runs)) if axis == self.axis else size for axis, size in enumerate(self.shape))

    def take(self, whole: Tensor) -> Tensor:
        """This shard of `whole`. Nothing outside the shard is read."""
        if self.axis is None:
            return whole.new_zeros(whole.shape) if self.ranks.rank else whole
        parts = [whole.narrow(self.axis, run.start, len(run)) for run in self.runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, self.axis)

    def held_before(self, index: int) -> int:
        """How many of the indices below `index` this shard holds."""
        return sum(len(range(run.start, min(run.stop, index))) for run in self.runs)

    def piece(self, where: Where) -> tuple[Where, "Shard"]:
        """For the piece `whole[where]`: its place in what is held, and this rank's shard of it, which may be empty."""
        indices = [*where, *[slice(None)] * (len(self.shape) - len(where))]
        spans = [range(size)[index] for size, index in zip(self.shape, indices, strict=True)]
        shape = tuple(len(span) for span in spans if isinstance(span, range))
        if self.axis is None:
            return where, self._replace(shape=shape)
        span, axis = spans[self.axis], sum(isinstance(span, range) for span in spans[: self.axis])
        if self.axis >= len(where):
            return where, self._replace(shape=shape, axis=axis)
        indices = list(where)
        if isinstance(span, int):
            indices[self.axis] = self.held_before(span)
            runs = (range(shape[0]),) if any(span in run for run in self.runs) else ()
            return tuple(indices), Shard(self.ranks, shape, 0, runs)
        indices[self.axis] = slice(self.held_before(span.start), self.held_before(span.stop))
        inside = (range(max(r.start, span.start) - span.start, min(r.stop, span.stop) - span.start) for r in self.runs)
        return tuple(indices), Shard(self.ranks, shape, axis, tuple(filter(None, inside)))

    @property
    def empty(self) -> bool:
        return self.axis is not None and not self.runs


def shard_parameter(module: nn.Module, name: str, ranks: Ranks, axis: int | None = None, *runs: range) -> Shard | None:
    """Shrink a parameter that has no storage yet, if the module has it."""
    if (whole := getattr(module, name)) is None:
        return None
    shard = Shard(ranks, tuple(whole.shape), axis, runs)
    setattr(module, name, type(whole)(whole.new_empty(shard.held_shape), requires_grad=False))
    vars(module).setdefault("shards", {})[name] = shard
    return shard


def shards_of(model: nn.Module) -> Mapping[str, Shard]:
    """The shards of a model by the parameter's full name. Parameters that every rank holds whole are left out."""
    return {
        f"{path}.{name}": shard
        for path, module in model.named_modules()
        for name, shard in vars(module).get("shards", {}).items()
    }
