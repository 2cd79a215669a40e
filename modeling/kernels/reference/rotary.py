"""Rotary position embedding (RoPE)."""

from typing import NamedTuple

import torch
from torch import Tensor


class CosSin(NamedTuple):
    """Per token and RoPE channel, [tokens, 1, width]: x * cos + partner(x) * sin is the rotated vector."""

    cos: Tensor
    sin: Tensor
    adjacent: bool
    offset: int
    matrix: Tensor | None = None
    """[width, width]: the rotation of a single token as a matrix. On the CPU one product saves three operations."""


def cos_sin(positions: Tensor, frequencies: Tensor, mscale: float, adjacent: bool, offset: int) -> CosSin:
    """`positions` are [tokens], or for M-RoPE [tokens, pairs]."""
    angles = positions.float().reshape(len(positions), 1, -1) * frequencies
    cos, sin = angles.cos() * mscale, angles.sin() * mscale
    axis = -1 if adjacent else -2
    cos, sin = torch.stack([cos, cos], axis), torch.stack([-sin, sin], axis)
    return CosSin(cos.flatten(-2), sin.flatten(-2), adjacent, offset)


def with_matrix(rope: CosSin) -> CosSin:
    identity = torch.eye(rope.cos.shape[-1], dtype=rope.cos.dtype, device=rope.cos.device)
    return rope._replace(matrix=_rotate(identity, rope)[0])


def _rotate(x: Tensor, rope: CosSin) -> Tensor:
    if rope.matrix is not None and x.dtype == rope.matrix.dtype:
        return x @ rope.matrix
    partner = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2) if rope.adjacent else x.roll(x.shape[-1] // 2, -1)
    return (x * rope.cos).add_(partner * rope.sin)  # addcmul may round by the batch's shape


def apply_rope(x: Tensor, rope: CosSin) -> Tensor:
    """x is [tokens, heads, size]. Channels outside the RoPE range pass through."""
    width = rope.cos.shape[-1]
    whole = width == x.shape[-1]
    rotated = _rotate(x if whole else x.narrow(-1, rope.offset, width), rope)
    rotated = rotated if rotated.dtype == x.dtype else rotated.to(x.dtype)
    return rotated if whole else x.slice_scatter(rotated, -1, rope.offset, rope.offset + width)
