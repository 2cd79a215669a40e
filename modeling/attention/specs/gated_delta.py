"""Gated DeltaNet and KDA: linear attention, with a recurrent state of fixed size in place of a KV cache."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from modeling import checks
from modeling.attention.spec import Spec
from modeling.attention.state import PerRequest, StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class GatedDeltaSpec(Spec):
    """The gated delta rule, behind a causal convolution of `conv_kernel` tokens. It uses no positions.

        q, k, v = silu(convolution(conv_input))        q and k of unit length; q is divided by sqrt(key_dim)
        S = S * exp(log_decay)                    S is [key_dim, value_dim] for each value head, and starts at zero
        S = S + outer(k, beta * (v - k S))
        output = q S

    Value head h reads key head h // (value_heads / key_heads). The part "memory" is S, the SSM state, and "history" is
    the convolution state.
    """

    kind: ClassVar[str] = "recurrent"

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel: int
    max_beta: float = 1.0
    """With 2, a write can reflect the state, and not only erase from it."""
    min_log_decay: float | None = None

    def __post_init__(self) -> None:
        for name in ("key_heads", "value_heads", "key_dim", "value_dim"):
            checks.integer(f"A recurrent layer's {name}", getattr(self, name), least=1)
        checks.integer("The length of a recurrent layer's convolution", self.conv_kernel, least=2)
        checks.positive("A recurrent layer's largest beta", self.max_beta)
        if self.min_log_decay is not None and not -math.inf < self.min_log_decay < 0:
            raise ModelingError(f"The lower bound of a log decay must be negative, not {self.min_log_decay}.")
        if self.value_heads % self.key_heads:
            raise ModelingError(f"{self.key_heads} key heads do not divide {self.value_heads} value heads.")

    @property
    def channels(self) -> int:
        """The channels of the convolution: [all q | all k | all v]."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    def state(self) -> tuple[StatePart, ...]:
        return (
            StatePart("memory", (self.value_heads, self.key_dim, self.value_dim), PerRequest(), torch.float32),
            StatePart("history", (self.conv_kernel - 1, self.channels), PerRequest()),
        )

    def describe(self) -> str:
        return (
            f"gated delta rule, {self.value_heads} value heads of {self.value_dim} on {self.key_heads} key heads of "
            f"{self.key_dim}, convolution over {self.conv_kernel} tokens"
        )


@dataclass(frozen=True)
class KDASpec(GatedDeltaSpec):
    """Kimi Delta Attention (KDA): the gated delta rule, in which each row of S has a `log_decay` of its own.

    Of its `GatedDeltaInputs`, `a` is [tokens, value heads * key_dim] and `dt_bias` is [value heads * key_dim].
    """

    kind: ClassVar[str] = "channel_decay"

    def describe(self) -> str:
        return f"{super().describe()}, a decay per channel"


class GatedDeltaInputs(NamedTuple):
    """What a backend gets for a `GatedDeltaSpec`. It returns [tokens, value heads, value size].

    beta = max_beta * sigmoid(b), and log_decay = -exp(A_log) * softplus(a + dt_bias). If the spec has a lower bound,
    log_decay = min_log_decay * sigmoid(exp(A_log) * (a + dt_bias)).
    """

    conv_input: torch.Tensor
    """[tokens, channels], before the convolution."""
    conv_weight: torch.Tensor
    """[channels, conv_kernel], the oldest token's tap first."""
    b: torch.Tensor
    """[tokens, value heads]"""
    a: torch.Tensor
    """[tokens, value heads]"""
    dt_bias: torch.Tensor
    """[value heads]"""
    A_log: torch.Tensor
    """[value heads]"""
