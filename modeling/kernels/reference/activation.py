"""Plain and gated activations."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}


class Activation(NamedTuple):
    """function(x), or if `gated`, function(gate) * (up + shift) of x = [gate | up].

    With a `limit`, the gate is first cut off above it and `up` on both sides.
    """

    function: str
    gated: bool = False
    limit: float | None = None
    shift: float = 0.0


def activate(x: Tensor, activation: Activation) -> Tensor:
    function = FUNCTIONS[activation.function]
    if not activation.gated:
        return function(x)
    gate, up = x.chunk(2, -1)
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return function(gate).mul_(up + activation.shift if activation.shift else up)
