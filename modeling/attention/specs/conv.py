"""The gated short convolution of LFM2. It keeps only its last few inputs."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from modeling import checks
from modeling.attention.spec import Spec
from modeling.attention.state import PerRequest, StatePart


@dataclass(frozen=True)
class ConvSpec(Spec):
    """output_gate * (convolution(input_gate * x) + bias): causal, channel by channel, over `conv_kernel` tokens."""

    kind: ClassVar[str] = "conv"

    channels: int
    conv_kernel: int

    def __post_init__(self) -> None:
        checks.integer("A convolution's channels", self.channels, least=1)
        checks.integer("The length of a convolution", self.conv_kernel, least=2)

    def state(self) -> tuple[StatePart, ...]:
        return (StatePart("history", (self.conv_kernel - 1, self.channels), PerRequest()),)

    def describe(self) -> str:
        return f"gated convolution of {self.channels} channels over {self.conv_kernel} tokens"


class ConvInputs(NamedTuple):
    """What a backend gets for a `ConvSpec`. The first three and the result are [tokens, channels]."""

    x: Tensor
    input_gate: Tensor
    output_gate: Tensor
    conv_weight: Tensor
    """[channels, conv_kernel], the oldest token's tap first."""
    bias: Tensor | None
