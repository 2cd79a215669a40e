"""A LoRA adapter's change to the output of a linear layer."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.norm import Normalisation, normalise

SPAN_OUTPUTS = 64


class LoRAWeights(NamedTuple):
    """The matrices A (`down`) and B (`up`). A layer's output y for x becomes (y + up @ down @ x) * gain + shift."""

    down: Tensor
    """[rank, in]"""
    up: Tensor
    """[out, rank]"""
    dora_scale: Tensor | None = None
    """[out], float32. Given together with `shift`, or not at all."""
    shift: Tensor | None = None


class RankSpans(NamedTuple):
    """Where B is not zero. Each segment of a layer, such as q, k and v, has only some of an adapter's ranks."""

    bounds: Tensor
    """[adapters, blocks of SPAN_OUTPUTS outputs, 2], int32: the first rank and the end, which are multiples of 8."""
    widest: int


class TokenAdapters(NamedTuple):
    """For factors of several adapters side by side: whose each token gets. Adapter 0 is none, and has no ranks.

    `dora_scale` and `shift` then have a row for each adapter.
    """

    indices: Tensor
    """[tokens], int32"""
    starts: Tensor
    """[adapters + 1], int32: adapter i has the ranks from starts[i] to starts[i + 1], which are multiples of 8."""
    max_rank: int
    """The most ranks that one adapter has."""
    spans: RankSpans | None = None


def rank_spans(up: Tensor, starts: Sequence[int]) -> RankSpans:
    """`starts` are as in `TokenAdapters`. It waits for the device."""
    used = F.pad(up != 0, (0, 0, 0, -len(up) % SPAN_OUTPUTS)).view(-1, SPAN_OUTPUTS, up.shape[1] // 8, 8).any(3).any(1)
    rank, limits = torch.arange(0, up.shape[1], 8), torch.tensor(starts)[:, None, None]
    used = used.cpu() & (rank >= limits[:-1]) & (rank < limits[1:])
    end = torch.where(used, rank + 8, 0).amax(2)
    first = torch.where(used, rank, end[:, :, None]).amin(2)
    return RankSpans(torch.stack([first, end], 2).to(up.device, torch.int32), int((end - first).max()))


def keep_own_ranks(shrunk: Tensor, adapters: TokenAdapters | None) -> Tensor:
    """`shrunk` [tokens, rank] with zeros for other adapters than the token's."""
    if adapters is None:
        return shrunk
    rank, indices = torch.arange(shrunk.shape[1], device=shrunk.device), adapters.indices[:, None]
    return shrunk.masked_fill((rank < adapters.starts[indices]) | (rank >= adapters.starts[indices + 1]), 0)


def rescale(y: Tensor, change: LoRAWeights, adapters: TokenAdapters | None = None) -> Tensor:
    """Apply `dora_scale` and `shift` in place."""
    _, _, dora_scale, shift = change
    if dora_scale is None or shift is None:
        return y
    if adapters:
        dora_scale, shift = (table.index_select(0, adapters.indices) for table in (dora_scale, shift))
    return torch.addcmul(shift, y, dora_scale, out=y)


def lora_linear(
    base: Callable[[Tensor], Tensor],
    x: Tensor,
    change: LoRAWeights,
    adapters: TokenAdapters | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(base(x) after `change`), for any number of tokens."""
    y = base(x) + F.linear(keep_own_ranks(F.linear(x, change.down), adapters), change.up)
    y = rescale(y, change, adapters)
    y = y if activation is None else activate(y, activation)
    return y if residual is None else y.add_(residual)


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Normalisation | None,
    activation: Activation | None,
    residual: Tensor | None,
    change: LoRAWeights,
    adapters: TokenAdapters | None,
    spans: RankSpans,
) -> Tensor:
    """`linear` with `change`, for a device that does all of it in one kernel. That may skip what `spans` leave out."""
    base = partial(linear, weight=weight, bias=bias)
    return lora_linear(base, x if norm is None else normalise(x, norm), change, adapters, activation, residual)


def add_lora(
    y: Tensor,
    x: Tensor,
    change: LoRAWeights,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(y after `change`) for one token, where y has just been computed from norm(x)."""
    y = y.addmm(F.linear(x if norm is None else normalise(x, norm), change.down), change.up.T)
    y = rescale(y, change)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)
