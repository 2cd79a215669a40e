"""Moves tokens out of the KV caches of several layers and back, for each head apart.

Caches are [pages, page size, heads, size]. L layers, R requests, N slots a request.
"""

import torch
from torch import Tensor

from modeling.kernels.reference.attention import gather, store


def gather_heads(caches: tuple[Tensor, ...], layers: range, slots: Tensor) -> Tensor:
    """The entries at `slots` [R, N] of the caches of `layers`, as [L * R, heads, N, size]."""
    return torch.cat([gather(caches[layer], slots, caches[layer].dtype).transpose(1, 2) for layer in layers])


def scatter_heads(caches: tuple[Tensor, ...], layers: range, slots: Tensor, entries: Tensor, chosen: Tensor) -> None:
    """Write the `chosen` [L * R, heads, K] of `entries`, which `gather_heads` gave, to `slots` [R, K]."""
    kept = entries.take_along_dim(chosen[..., None], 2).transpose(1, 2)
    for layer, layer_entries in zip(layers, kept.chunk(len(layers)), strict=True):
        store(caches[layer], slots.flatten().long(), layer_entries.flatten(0, 1))
