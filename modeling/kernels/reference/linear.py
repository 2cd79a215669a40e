"""A matrix product with its neighbours: the norm before it, and the activation or residual after."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight

FEW_TOKENS = 64
LARGE_WEIGHT = 1 << 17
UNPACKED_VALUES = 1 << 20


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """For a few tokens the CPU's BLAS may use one core. As a batch of row blocks, the product gets them all."""
    threads = torch.get_num_threads()
    few = x.is_cpu and x.dtype == torch.float32 and x.dim() == 2 and 0 < len(x) <= FEW_TOKENS
    if not (few and threads > 1 and weight.numel() >= LARGE_WEIGHT and weight.is_contiguous()):
        return F.linear(x, weight, bias)
    blocks = weight.view(math.gcd(len(weight), 4 << (threads - 1).bit_length()), -1, weight.shape[1])
    if len(x) == 1:
        y = torch.bmm(blocks, x.T.expand(len(blocks), -1, -1)).view(1, -1)
    else:
        y = torch.bmm(x.expand(len(blocks), -1, -1), blocks.mT).transpose(0, 1).reshape(len(x), -1)
    return y if bias is None else y.add_(bias)


def _packed_product(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Unpacked a few rows at a time, which are multiplied while they are still in the processor's cache."""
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
    """residual + activation(norm(x) @ weight.T + bias), for x of [tokens, in]. `residual` may be overwritten."""
    x = x if norm is None else normalise(x, norm)
    y = _packed_product(x, weight, bias) if isinstance(weight, PackedWeight) else _product(x, weight, bias)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)
