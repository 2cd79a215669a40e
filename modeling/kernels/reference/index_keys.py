"""The inputs of Qwen Sparse Attention's indexer: a query for each token, and an averaged key for each group."""

from typing import NamedTuple

import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.norm_rope import RopeParams
from modeling.kernels.reference.rotary import apply_rope, cos_sin


class IndexInputs(NamedTuple):
    """Nothing is normalised or rotated yet. Both norms are RMSNorms with the same `eps` and `offset`."""

    q: Tensor
    """[tokens, heads, size]"""
    k: Tensor
    """[tokens, size]"""
    q_norm: Normalisation
    k_norm: Normalisation


class IndexCache(NamedTuple):
    """The token in slot s belongs to the group in slot s // ratio."""

    token_keys: Tensor
    """[slots, size]"""
    keys: Tensor
    """[groups, size]"""
    positions: Tensor
    """[groups, 3]: the M-RoPE position of each group's first token."""


class IndexPositions(NamedTuple):
    positions: Tensor
    slots: Tensor
    rope_positions: Tensor | None
    """[3, tokens], or None where all three are `positions`."""
    axes: Tensor | None
    """[pairs]: the axis that each RoPE pair reads."""


def store_index_keys(
    inputs: IndexInputs, cache: IndexCache, at: IndexPositions, rope: RopeParams, ratio: int
) -> Tensor:
    """Store each token's key, and the key of each group that it completes. Returns the queries, ready to score."""

    def rotated(x: Tensor, norm: Normalisation, positions: Tensor) -> Tensor:
        by_pair = positions[:, 0] if at.axes is None else positions[:, at.axes.long()]
        return apply_rope(normalise(x.float(), norm), cos_sin(by_pair, *rope)).to(inputs.q.dtype)

    positions = (at.positions.expand(3, -1) if at.rope_positions is None else at.rope_positions).T
    slots, member = at.slots.long(), at.positions % ratio
    cache.token_keys[slots] = inputs.k.to(cache.token_keys.dtype)
    cache.positions[slots[member == 0] // ratio] = positions[member == 0].to(cache.positions.dtype)
    if len(groups := slots[member == ratio - 1] // ratio):
        means = cache.token_keys.unflatten(0, (-1, ratio))[groups].mean(1, keepdim=True, dtype=torch.float32)
        cache.keys[groups] = rotated(means, inputs.k_norm, cache.positions[groups])[:, 0].to(cache.keys.dtype)
    return rotated(inputs.q, inputs.q_norm, positions)
