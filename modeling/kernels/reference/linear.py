"""A fused linear layer: the GEMM, the norm before it, and the activation and residual after it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight, plain
from modeling.kernels.reference.rounding import Rounding, fake_quantise

UNPACKED_VALUES = 1 << 20


def _packed_product(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Dequantise a few rows at a time, and multiply them while they are still in the CPU's cache."""
    y = torch.cat([F.linear(x, rows) for rows in weight.split(max(UNPACKED_VALUES // x.shape[-1], 1))], -1)
    return y if bias is None else y.add_(bias)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(norm(x) @ weight.T + bias), for x of [tokens, in]. Only a donated `residual` may change."""
    x = x if norm is None else normalise(x, norm)
    y = _packed_product(x, weight, bias) if isinstance(weight, PackedWeight) else F.linear(x, plain(weight), bias)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    """`linear` with norm(x) rounded before the product. The epilogue is the activation and the residual."""
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)
