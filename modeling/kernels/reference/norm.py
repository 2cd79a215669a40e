"""RMSNorm and LayerNorm."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor


class Normalisation(NamedTuple):
    """(x - mean if centred) / sqrt(mean square + eps) * (weight + offset) + bias, over the last axis, in float32.

    `weight` is [size], or [heads, size] for an input of [tokens, heads, size].
    """

    weight: Tensor | None
    eps: float
    bias: Tensor | None = None
    centred: bool = False
    offset: float = 0.0


def normalise(x: Tensor, norm: Normalisation, residual: Tensor | None = None) -> Tensor:
    y, size = x.float(), x.shape[-1:]
    y = F.layer_norm(y, size, eps=norm.eps) if norm.centred else F.rms_norm(y, size, eps=norm.eps)
    if norm.weight is not None:
        y *= norm.weight.float() + norm.offset if norm.offset else norm.weight
    if norm.bias is not None:
        y += norm.bias
    if residual is not None:
        y += residual
    return y.to(x.dtype)
