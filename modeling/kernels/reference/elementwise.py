"""Small operations that would each take several torch kernels, or break a chain of dependent launches (PDL)."""

import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise


def product(x: Tensor, factor: Tensor) -> Tensor:
    """x * factor, both [tokens, size]."""
    return x * factor


def scaled_residual_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor) -> Tensor:
    """(residual + RMSNorm(x)) * scale, for x of [tokens, size] and a `scale` of one element."""
    return (normalise(x.float(), Normalisation(weight, eps), residual) * scale).to(x.dtype)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    """cap * tanh(logits / cap). It may overwrite `logits`."""
    return torch.tanh(logits.float() / cap).mul_(cap).to(logits.dtype)
