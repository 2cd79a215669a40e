"""The selective state space model (SSM) of Mamba-2."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from modeling import checks
from modeling.attention.spec import Spec
from modeling.attention.state import PerRequest, StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class Mamba2Spec(Spec):
    """An SSM behind a causal convolution of `conv_kernel` tokens. It uses no positions.

        x, B, C = silu(convolution(conv_input) + bias)
        dt = softplus(dt + dt_bias), kept within `dt_limit`
        S = S * exp(-exp(A_log) * dt) + dt * outer(x, B)      S is [head_dim, state_size] a head, and starts at zero
        output = S C + skip * x

    Head h reads B and C of group h // (heads / groups). The part "memory" is S, and "history" the convolution state.
    """

    kind: ClassVar[str] = "mamba2"

    heads: int
    head_dim: int
    groups: int
    state_size: int
    conv_kernel: int
    dt_limit: tuple[float, ...] = (0.0, math.inf)

    def __post_init__(self) -> None:
        for name in ("heads", "head_dim", "groups", "state_size"):
            checks.integer(f"A Mamba-2 layer's {name}", getattr(self, name), least=1)
        checks.integer("The length of a Mamba-2 layer's convolution", self.conv_kernel, least=2)
        if self.heads % self.groups:
            raise ModelingError(f"{self.groups} groups do not divide {self.heads} Mamba-2 heads.")
        if len(self.dt_limit) != 2 or not self.dt_limit[0] <= self.dt_limit[1]:
            raise ModelingError(f"The time step's limit must be a least and a greatest value, not {self.dt_limit}.")

    @property
    def widths(self) -> list[int]:
        """The channels of x, B and C, which lie side by side in the convolution."""
        return [self.heads * self.head_dim, *[self.groups * self.state_size] * 2]

    def state(self) -> tuple[StatePart, ...]:
        return (
            StatePart("memory", (self.heads, self.head_dim, self.state_size), PerRequest(), torch.float32),
            StatePart("history", (self.conv_kernel - 1, sum(self.widths)), PerRequest()),
        )

    def describe(self) -> str:
        return (
            f"Mamba-2, {self.heads} heads of {self.head_dim} on {self.groups} group(s) with a state of "
            f"{self.state_size}, convolution over {self.conv_kernel} tokens"
        )


class Mamba2Inputs(NamedTuple):
    """What a backend gets for a `Mamba2Spec`. It returns [tokens, heads, head size]."""

    conv_input: Tensor
    """[tokens, channels], before the convolution."""
    conv_weight: Tensor
    """[channels, conv_kernel], the oldest token's tap first."""
    bias: Tensor | None
    dt: Tensor
    """[tokens, heads]"""
    dt_bias: Tensor
    """[heads], as are the next two."""
    A_log: Tensor
    skip: Tensor
