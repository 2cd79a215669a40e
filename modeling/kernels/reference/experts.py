"""The routed experts of an MoE layer: MLPs of which each token uses a few."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.narrow import NarrowWeight
from modeling.kernels.reference.rounding import Rounding, fake_quantise
from modeling.kernels.reference.routing import Routes


class Stacked(NamedTuple):
    """One linear layer for each expert: [experts, out, in] and [experts, out]."""

    weight: Tensor
    bias: Tensor | None = None
    rounding: Rounding | None = None
    """Of the layer's inputs."""

    def operands(self, rows: Tensor, expert: int) -> tuple[Tensor, Tensor, Tensor | None]:
        """The inputs, weight and bias of one expert's product."""
        if rounding := self.rounding:
            pair = rounding.calibrated[expert if len(rounding.calibrated) > 1 else 0]
            rows = fake_quantise(rows, rounding._replace(calibrated=(pair,)))
        weight = self.weight.stored[expert].float() if isinstance(self.weight, NarrowWeight) else self.weight[expert]
        return rows, weight, None if self.bias is None else self.bias[expert]


class Shared(NamedTuple):
    """The plain weights of a shared expert that has the routed ones' width and activation."""

    gate_up: Tensor
    down: Tensor
    gate: Tensor | None = None
    """[1, size]: the expert's output is multiplied by sigmoid(x . gate)."""


def mix_with_shared(
    x: Tensor,
    routes: Routes,
    gate_up: Stacked,
    down: Stacked,
    activation: Activation,
    shared: Shared,
    residual: Tensor | None,
) -> Tensor | None:
    """`mix_experts` plus a shared expert, or None where a device gains nothing from running them together."""
    return None


def mix_experts(
    x: Tensor, routes: Routes, gate_up: Stacked, down: Stacked, activation: Activation, residual: Tensor | None = None
) -> Tensor:
    """residual + the weighted sum of down(activation(gate_up(x))) over each token's experts.

    Tokens are sorted by expert, so each expert that has any runs once.
    """

    def apply(layer: Stacked, expert: int, rows: Tensor) -> Tensor:
        return F.linear(*layer.operands(rows, expert))

    ids, order = routes.ids.flatten().sort(stable=True)
    experts, counts = (values.tolist() for values in ids.unique_consecutive(return_counts=True))
    tokens, weights = order // routes.ids.shape[1], routes.weights.flatten()[order, None]
    out = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    for expert, rows, weight in zip(experts, tokens.split(counts), weights.split(counts), strict=True):
        out.index_add_(0, rows, apply(down, expert, activate(apply(gate_up, expert, x[rows]), activation)) * weight)
    return out.to(x.dtype)
