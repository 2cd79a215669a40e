"""Hyper-connections: a residual of S streams, which a block reads and writes with weights made from the streams."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class HCWeights(NamedTuple):
    """logits = rms(all streams) @ weight.T * scale + base, in float32, with one scale for each kind of logit.

    There are S logits to read with. With `rounds` of Sinkhorn balancing there are also S to write with, and S * S to
    mix the streams.
    """

    weight: Tensor
    base: Tensor
    scale: Tensor
    norm_eps: float
    eps: float
    rounds: int


def hc_pre(streams: Tensor, mixer: HCWeights) -> tuple[Tensor, Tensor | None]:
    """streams: [tokens, S, hidden]. Returns a block's input, and the float32 [tokens, 1 + S, S] for `hc_post`."""
    stream_count = streams.shape[1]
    wide = streams.float()
    logits = F.linear(F.rms_norm(wide.flatten(1), mixer.weight.shape[1:], eps=mixer.norm_eps), mixer.weight)

    def logits_for(index: int, end: int | None) -> Tensor:
        return logits[:, index * stream_count : end] * mixer.scale[index] + mixer.base[index * stream_count : end]

    x = ((logits_for(0, stream_count).sigmoid() + mixer.eps)[:, None] @ wide)[:, 0].to(streams.dtype)
    if not mixer.rounds:
        return x, None
    mix = logits_for(2, None).unflatten(1, (stream_count, stream_count)).softmax(2) + mixer.eps
    for axis in (1, *(2, 1) * (mixer.rounds - 1)):
        mix = mix / (mix.sum(axis, keepdim=True) + mixer.eps)
    return x, torch.cat([2 * logits_for(1, 2 * stream_count).sigmoid()[:, None], mix], 1)


def hc_post(streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """New stream j is weights[0, j] * y + the sum over i of weights[1 + i, j] * stream i."""
    return (weights.mT @ torch.cat([y[:, None], streams], 1).float()).to(streams.dtype)
