"""Fused RMSNorm, RoPE and KV cache write, for the layers of DeepSeek's sparse and compressed attention."""

from typing import NamedTuple

from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.rotary import apply_rope, cos_sin


class RopeParams(NamedTuple):
    """The fields of a `RotarySpec`. Negative frequencies give the inverse RoPE."""

    frequencies: Tensor
    mscale: float
    adjacent: bool
    offset: int


class Scatter(NamedTuple):
    """A KV cache write: row i goes to `cache[slots[i]]`, or nowhere if its slot is negative."""

    cache: Tensor
    slots: Tensor


def norm_rope(
    x: Tensor,
    positions: Tensor,
    rope: RopeParams,
    eps: float | None = None,
    norm_weight: Tensor | None = None,
    to: Scatter | None = None,
) -> Tensor:
    """Apply RoPE to x [rows, heads, size], after an RMSNorm if there is an `eps`. With `to` there is one head.

    Returns the result, or `to.cache`.
    """
    y = x.float() if eps is None else normalise(x.float(), Normalisation(norm_weight, eps))
    y = apply_rope(y, cos_sin(positions, *rope))
    if to is None:
        return y.to(x.dtype)
    kept = to.slots >= 0
    return to.cache.index_copy_(0, to.slots[kept].long(), y[kept, 0].to(to.cache.dtype))
