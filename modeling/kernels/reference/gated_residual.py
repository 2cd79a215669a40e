"""Qwen4's gated residual streams, held as [tokens, streams, hidden]. A block reads a gated mean and writes to each."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise


class Streams(NamedTuple):
    """Residual streams, and a block's output that has yet to be added to them. The next read does that as it goes."""

    values: Tensor
    output: Tensor | None = None
    """[tokens, hidden]"""
    logits: Tensor | None = None
    """[tokens, streams]: a stream gets `output` times 2 * sigmoid(logit / streams)."""

    def clone(self) -> Tensor:
        """The streams with the output added, as a new tensor."""
        if self.output is None or self.logits is None:
            return self.values.clone()
        shares = 2 * torch.sigmoid(self.logits.float() / self.values.shape[1])
        return torch.addcmul(self.values.float(), shares[:, :, None], self.output[:, None]).to(self.values.dtype)


class Mixer(NamedTuple):
    """The layers of a read. The last three map [tokens, inputs] to [tokens, outputs]."""

    norm: Normalisation
    down: Callable[[Tensor], Tensor]
    up: Callable[[Tensor], Tensor]
    inject: Callable[[Tensor], Tensor] | None
    weights: tuple[Tensor, ...] | None
    """The weights of those that exist, if each is only a product with its plain weight."""


def read_streams(streams: Streams, mixer: Mixer) -> tuple[Tensor, Tensor, Tensor | None]:
    """A block's input [tokens, hidden], the streams with the last output added, and the block's `Streams.logits`."""
    values = streams.values if streams.output is None else streams.clone()
    normed = normalise(values, mixer.norm)
    flat = normed.flatten(1)
    gates = mixer.up(F.silu(mixer.down(flat) / values.shape[1])).view_as(normed)
    mixed = gates.float().sigmoid().mul_(normed).mean(1).to(values.dtype)
    return mixed, values, mixer.inject(flat) if mixer.inject else None
