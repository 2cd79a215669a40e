"""Random weights that take almost no memory or time, so that a config of any size can be probed before it loads."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

CHANNELS = 64
_PRODUCTS = (torch.matmul, torch.bmm, Tensor.matmul, Tensor.__matmul__)


def fold(x: Tensor, width: int) -> Tensor:
    """`width` channels on which all of x's have an effect."""
    return F.pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width)).sum(-2)


def _stand_in(name: str, like: Tensor, generator: torch.Generator) -> Tensor:
    if not like.is_floating_point():
        return torch.zeros(like.shape, dtype=like.dtype)
    if like.dim() < 2:
        return 0.2 * torch.randn(like.shape, generator=generator) + ("bias" not in name.rpartition(".")[2])
    # Each row is the one before it, moved on by one value.
    values = torch.randn(sum(like.shape), generator=generator) * like.shape[-1] ** -0.5
    return values.as_strided(like.shape, [1] * like.dim())


def fill(network: nn.Module, seed: int) -> None:
    generator, stored = torch.Generator().manual_seed(seed), network.state_dict()
    network.load_state_dict({name: _stand_in(name, like, generator) for name, like in stored.items()}, assign=True)


def _is_tall_stand_in(x: Tensor) -> bool:
    return x.stride()[-2:] == (1, 1) and x.shape[-2] > CHANNELS and x.shape[-1] > 1


class CheapProducts(TorchFunctionMode):
    """A linear layer reads only `CHANNELS` columns of its weight, or rows if that is stored as [in, out]."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.linear and len(args) > 1 and args[1].shape[-1] > CHANNELS:
            args = (fold(args[0], CHANNELS), args[1][..., :CHANNELS], *args[2:])
        elif func in _PRODUCTS and len(args) == 2 and _is_tall_stand_in(args[1]):
            args = (fold(args[0], CHANNELS), args[1][..., :CHANNELS, :])
        return func(*args, **kwargs or {})
