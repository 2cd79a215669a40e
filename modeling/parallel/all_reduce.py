"""All-reduce of the ranks' partial outputs. A module keeps its class and its names, and gets another `forward`."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.activation import Activation, activate
from modeling.layers import Norm
from modeling.parallel.process_group import Ranks

M = TypeVar("M", bound=nn.Module)


@dataclass
class AllReduceLinear:
    """The residual is added after the sum: within it, every addition would round at the residual's size."""

    part: Callable[..., Tensor]
    ranks: Ranks

    def __call__(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if norm is not None:
            raise ModelingError("tensor_parallel cannot split a row layer whose input is normalised as a whole.")
        y = self.ranks.all_reduce(self.part(x))
        y = y if activation is None else activate(y, activation)
        return y if residual is None else y.add_(residual)


@dataclass
class AllReduceMoE:
    """One sum serves the routed and the shared experts."""

    part: Callable[..., Tensor]
    ranks: Ranks

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None, ids: Tensor | None = None
    ) -> Tensor:
        y = self.ranks.all_reduce(self.part(x, norm, None, ids))
        return y if residual is None else y.add_(residual)


@dataclass
class AllReduceRMSNorm:
    """An RMSNorm over the channels of all ranks, each of which holds as many."""

    norm: Norm
    ranks: Ranks

    def __call__(self, x: Tensor) -> Tensor:
        y = x.float()
        mean_square = self.ranks.all_reduce(y.square().mean(-1, keepdim=True)) / self.ranks.size
        return (y * (mean_square + self.norm.eps).rsqrt() * self.norm.weight).to(x.dtype)


@dataclass
class AllReduceRows:
    """A table of which this rank holds the rows from `first` on. It gives zeros for the ids of other ranks."""

    part: Callable[..., Tensor]
    first: int
    ranks: Ranks

    def __call__(self, ids: Tensor, like: Tensor) -> Tensor:
        return self.ranks.all_reduce(self.part(ids - self.first, like))


def wrap_before_all_reduce(layer: nn.Module, wrap: Callable[[nn.Module], M]) -> M:
    """`wrap(layer)`. If the layer's output is a sum, each rank's part is wrapped, and then the results are summed."""
    if not isinstance(summed := layer.forward, AllReduceLinear):
        return wrap(layer)
    part = copy.copy(layer)  # It shares the table of parameters.
    del part.forward
    wrapper = wrap(part)
    wrapper.forward = AllReduceLinear(wrapper.forward, summed.ranks)
    return wrapper
