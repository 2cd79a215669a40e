"""A LoRA adapter's change to the output of a linear layer."""

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.norm import Normalisation, normalise


class LoRAWeights(NamedTuple):
    """The matrices A (`down`) and B (`up`). A layer's output y for x becomes (y + up @ down @ x) * gain + shift."""

    down: Tensor
    """[rank, in]"""
    up: Tensor
    """[out, rank]"""
    dora_scale: Tensor | None = None
    """[out], float32. Given together with `shift`, or not at all."""
    shift: Tensor | None = None


def add_lora(
    y: Tensor,
    x: Tensor,
    change: LoRAWeights,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(y after `change`) for one token, where y has just been computed from norm(x)."""
    y = y.addmm(F.linear(x if norm is None else normalise(x, norm), change.down), change.up.T)
    if change.dora_scale is not None and change.shift is not None:
        y = (y * change.dora_scale + change.shift).to(y.dtype)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)
