"""Feed-forward blocks."""

from typing import Any

from torch import Tensor, nn

from modeling.errors import unknown
from modeling.kernels.reference.activation import FUNCTIONS, Activation
from modeling.layers.linear import Linear
from modeling.layers.norm import Norm

_SPELLINGS = {name: name for name in FUNCTIONS} | {
    "swish": "silu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


def activation(name: str, gated: bool = False, limit: float | None = None, shift: float = 0.0) -> Activation:
    """The activation that a config calls `name`."""
    if not isinstance(name, str) or name not in _SPELLINGS:
        raise unknown("activation", name, _SPELLINGS)
    return Activation(_SPELLINGS[name], gated, limit, shift)


def geglu_activation(config: Any) -> str:
    """The function of Gemma's GeGLU. Its first configs say `hidden_act: "gelu"` but were trained with the tanh form."""
    if name := getattr(config, "hidden_activation", None):
        return name
    return "gelu_pytorch_tanh" if config.hidden_act == "gelu" else config.hidden_act


class GatedMLP(nn.Module):
    """down(function(gate(x)) * up(x)): SwiGLU or GeGLU."""

    def __init__(
        self, hidden: int, width: int, function: str = "silu", bias: bool = False, limit: float | None = None
    ) -> None:
        super().__init__()
        self.gate_up_proj = Linear(hidden, {"gate_proj": width, "up_proj": width}, "column", bias)
        self.down_proj = Linear(width, hidden, "row", bias)
        self.activation = activation(function, gated=True, limit=limit)

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.gate_up_proj(x, norm, self.activation), residual=residual)


class MLP(nn.Module):
    """down(function(up(x)))"""

    def __init__(self, hidden: int, width: int, function: str, bias: bool = True) -> None:
        super().__init__()
        self.up_proj = Linear(hidden, width, "column", bias)
        self.down_proj = Linear(width, hidden, "row", bias)
        self.activation = activation(function)

    def forward(self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None) -> Tensor:
        return self.down_proj(self.up_proj(x, norm, self.activation), residual=residual)
