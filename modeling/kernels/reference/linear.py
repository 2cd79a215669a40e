"""A fused linear layer: the GEMM, the norm before it, and the activation and residual after it."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.gemm import gemm, gemv
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding, fake_quantise

UNPACKED_VALUES = 1 << 20


def _packed_product(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Dequantise a few rows at a time, and multiply them while they are still in the CPU's cache."""
    y = torch.cat([F.linear(x, rows) for rows in weight.split(max(UNPACKED_VALUES // x.shape[-1], 1))], -1)
    return y if bias is None else y.add_(bias)


def _is_single_cpu_token(x: Tensor, weight: Tensor) -> bool:
    """Whether x is one float32 token on the CPU, run eagerly against a plain weight."""
    if not (x.is_cpu and x.dtype == torch.float32) or isinstance(weight, PackedWeight):
        return False
    eager = not (torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing())
    return eager and x.shape[:-1] == (1,)


def _single_token_product(x: Tensor, weight: Tensor, norm: Normalisation | None, added: Tensor | None) -> Tensor:
    """added + norm(x) @ weight.T, in the fewest operations. An RMSNorm's scale is left to the GEMV.

    Each weight that streams by empties the processor's caches, so any other operation starts cold, whatever its size.
    """
    vector, scale = x.view(-1), 1.0
    if norm is not None:
        plain = not (norm.centred or norm.offset) and norm.bias is None and norm.eps > 0
        if norm.weight is not None and plain and math.isfinite(squares := torch.dot(vector, vector).item()):
            vector, scale = vector * norm.weight, (squares / x.shape[1] + norm.eps) ** -0.5
        else:
            vector = normalise(vector, norm)
    return gemv(vector, weight, None if added is None else added.view(-1), scale).view(1, -1)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(norm(x) @ weight.T + bias), for x of [tokens, in]. Only a donated `residual` may change."""
    if not _is_single_cpu_token(x, weight):
        x = x if norm is None else normalise(x, norm)
        y = _packed_product(x, weight, bias) if isinstance(weight, PackedWeight) else gemm(x, weight, bias)
    elif bias is None and activation is None:
        return _single_token_product(x, weight, norm, residual)
    else:
        y = _single_token_product(x, weight, norm, bias)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    """`linear` with norm(x) rounded before the product. The epilogue is the activation and the residual."""
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)
