"""The RMSNorms of all query, key and value heads at once."""

from typing import NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise


class QKNorm(NamedTuple):
    """An RMSNorm on each query head and each key head. The weights are [head size]."""

    q_weight: Tensor
    k_weight: Tensor
    eps: float


def qkv_norm(
    q: Tensor, k: Tensor, v: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> Tensor:
    """q, k and v are [tokens, heads, size], of one size. v has no weight. Returns their heads side by side."""
    parts = ((q, q_weight), (k, k_weight), (v, None))
    return torch.cat([normalise(x, Normalisation(weight, eps)) for x, weight in parts if x is not None], 1)
