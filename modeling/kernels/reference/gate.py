"""Gates on the outputs of attention heads and of linear attention heads."""

import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    """x * sigmoid(gate), both [tokens, heads, size]."""
    return (x * torch.sigmoid(gate.float())).to(x.dtype)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool = True) -> Tensor:
    """RMSNorm of each head, times silu(gate) or sigmoid(gate). Both are [tokens, heads, size]."""
    factor = torch.nn.functional.silu(gate.float()) if silu else gate.float().sigmoid()
    return (normalise(x.float(), Normalisation(weight, eps)) * factor).to(x.dtype)


def add_gated(y: Tensor, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    """residual + y * sigmoid(x . weight), for a `weight` of [1, size]. All else is [tokens, size]."""
    gate = torch.nn.functional.linear(x, weight).sigmoid()
    return y * gate if residual is None else residual.addcmul(y, gate)
