"""A norm, the rotary step and a scattered write, for layers whose vectors each have a position of their own."""

from typing import NamedTuple

from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.rotary import rotate, rotation


class Turn(NamedTuple):
    """The fields of a `RotarySpec`. Negative frequencies turn back."""

    frequencies: Tensor
    amplitude: float
    adjacent: bool
    offset: int


class Scatter(NamedTuple):
    """Row i goes to `part[slots[i]]`, or nowhere if its slot is negative. `part` is [slots, size]."""

    part: Tensor
    slots: Tensor


def turn(
    x: Tensor,
    positions: Tensor,
    how: Turn,
    eps: float | None = None,
    gain: Tensor | None = None,
    to: Scatter | None = None,
) -> Tensor:
    """Turn x [rows, heads, size], after an RMSNorm if there is an `eps`. With `to` there is one head.

    Returns the result, or `to.part`.
    """
    y = rotate(x.float() if eps is None else normalise(x.float(), Normalisation(gain, eps)), rotation(positions, *how))
    if to is None:
        return y.to(x.dtype)
    kept = to.slots >= 0
    return to.part.index_copy_(0, to.slots[kept].long(), y[kept, 0].to(to.part.dtype))
