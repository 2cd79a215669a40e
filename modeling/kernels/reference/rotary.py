"""Rotary position embedding."""

from typing import NamedTuple

import torch
from torch import Tensor


class Rotation(NamedTuple):
    """Per token and rotary channel, [tokens, 1, width]: x * cos + partner(x) * sin is the turned vector."""

    cos: Tensor
    sin: Tensor
    adjacent: bool
    offset: int


def rotation(positions: Tensor, frequencies: Tensor, amplitude: float, adjacent: bool, offset: int) -> Rotation:
    angles = positions.float()[:, None, None] * frequencies
    cos, sin = angles.cos() * amplitude, angles.sin() * amplitude
    axis = -1 if adjacent else -2
    cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)
    return Rotation(cos.flatten(-2), sin.flatten(-2), adjacent, offset)


def rotate(x: Tensor, turn: Rotation) -> Tensor:
    """x is [tokens, heads, size]. Channels outside the rotary range pass through."""
    width = turn.cos.shape[-1]
    whole = width == x.shape[-1]
    part = x if whole else x.narrow(-1, turn.offset, width)
    partner = part.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if turn.adjacent else part.roll(width // 2, -1)
    turned = (part * turn.cos).add_(partner * turn.sin).to(x.dtype)  # addcmul may round by the batch's shape
    return turned if whole else x.slice_scatter(turned, -1, turn.offset, turn.offset + width)
