"""Chooses the GEMM kernel of a linear layer, by the GPU, the weight's format and the number of tokens."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.residual import take_donated
from modeling.kernels.reference.rounding import Rounding
from modeling.kernels.triton.activation import activate
from modeling.kernels.triton.launch import SMALL_WEIGHT, gpu_info
from modeling.kernels.triton.linear import gemm, hopper_tiles
from modeling.kernels.triton.linear.dequantise import dequantise, permute_for_act_order
from modeling.kernels.triton.linear.gated_gemm import beats_cublas, gated_gemm
from modeling.kernels.triton.linear.gemm import Epilogue, is_aligned, supports_tma
from modeling.kernels.triton.linear.gemv import gemv
from modeling.kernels.triton.linear.quantised_gemv import quantised_gemv
from modeling.kernels.triton.norm import is_fusable, normalise
from modeling.kernels.triton.rounding import fake_quantise, quantise_to_fp8

PORTABLE_TOKENS = 256
FP8_PER_TOKEN = Rounding("e4m3")

Kernel = Callable[[Tensor, Any, Normalisation | None, Epilogue], Tensor]
"""Takes x in the order of the weight's codes, the weight, an RMSNorm to fuse if it can, and the epilogue."""


def choose_kernel(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue) -> Kernel:
    """The fastest kernel. The bounds are from sweeps on an H100.

    One token is a GEMV. On Hopper, the Gluon kernels take up to 2,048 tokens for a quantised weight, and for a plain
    one 16, or 64 if it is small or large. Elsewhere the portable GEMM dequantises tile by tile for up to 256 tokens.
    With more, it is faster to dequantise the weight once for cuBLAS. Rounding inputs to FP8 gains nothing up to 64
    tokens, where the weight's bytes set the pace.
    """
    tokens = len(x)
    if isinstance(weight, PackedWeight):
        scheme = weight.scheme
        fp8_by_row = scheme.rounds_inputs and not scheme.group and scheme.scale_dtype != torch.uint8
        if tokens == 1:
            return quantised_gemv
        if fp8_by_row and tokens > 64 and x.itemsize == 2 and supports_tma(weight.parts.qweight):
            return _fp8
        if tokens <= 2048 and hopper_tiles.fits(weight, x.dtype):
            return _skinny if hopper_tiles.skinny_tile(*_sizes(x, weight)) else _hopper
        return _portable if tokens <= PORTABLE_TOKENS else _dequantised
    if tokens == 1 and weight.is_contiguous():
        return gemv
    if 1 < tokens <= (16 if SMALL_WEIGHT <= weight.numel() < 1 << 25 else 64) and hopper_tiles.fits(weight, x.dtype):
        return _skinny if hopper_tiles.skinny_tile(*_sizes(x, weight)) else _hopper
    can_fuse = epilogue.bias is None and (norm is not None or is_aligned(x))
    return _gated if can_fuse and epilogue.activation and beats_cublas(tokens, weight, epilogue.activation) else _cublas


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    epilogue = Epilogue(bias, activation, residual)
    kernel = choose_kernel(x, weight, norm, epilogue)
    if norm is not None:
        # `_skinny` divides by the norm last, and before that float16 could overflow.
        fuses = kernel in (gemv, quantised_gemv, _fp8) or (kernel is _skinny and x.dtype == torch.bfloat16)
        if not (fuses and is_fusable(norm) and getattr(weight, "order", None) is None):
            x, norm = normalise(x, norm), None
    return kernel(permute_for_act_order(x, weight), weight, norm, epilogue)


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    if choose_kernel(x, weight, norm, Epilogue(bias, *epilogue)) is _fp8:
        return _fp8(x, weight, norm, Epilogue(bias, *epilogue), rounding)
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)


def _sizes(x: Tensor, weight: Tensor) -> tuple[int, int, int, int]:
    """Tokens, outputs, inputs and the bits of a weight."""
    return len(x), len(weight), x.shape[1], weight.scheme.bits if isinstance(weight, PackedWeight) else 16


def _skinny(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue) -> Tensor:
    from modeling.kernels.triton.linear.skinny_gemm import skinny_gemm

    tile = hopper_tiles.skinny_tile(*_sizes(x, weight))
    assert tile
    return skinny_gemm(x, weight, norm, epilogue, tile)


def _hopper(x: Tensor, weight: Tensor, _: object, epilogue: Epilogue) -> Tensor:
    from modeling.kernels.triton.linear.hopper_gemm import hopper_gemm

    return hopper_gemm(x, weight, epilogue, hopper_tiles.dense_tile(*_sizes(x, weight), gpu_info(x.device).sms))


def _fp8(
    x: Tensor, weight: Any, norm: Normalisation | None, epilogue: Epilogue, rounding: Rounding = FP8_PER_TOKEN
) -> Tensor:
    qweight = weight.parts.qweight.view(torch.float8_e4m3fn)
    x_quantised, x_scales = quantise_to_fp8(x, rounding, norm, qweight.shape[1])
    return gemm.tma_gemm(
        x_quantised, qweight, epilogue, gemm.tma_tile(len(x), qweight), x.dtype, (x_scales, weight.parts.scales)
    )


def _portable(x: Tensor, weight: PackedWeight, _: object, epilogue: Epilogue) -> Tensor:
    return gemm.gemm(x, weight, epilogue, gemm.portable_tile(x, len(weight)))


def _dequantised(x: Tensor, weight: PackedWeight, _: object, epilogue: Epilogue) -> Tensor:
    plain = dequantise(weight)
    return choose_kernel(x, plain, None, epilogue)(x, plain, None, epilogue)


def _gated(x: Tensor, weight: Tensor, _: object, epilogue: Epilogue) -> Tensor:
    assert epilogue.activation
    y = gated_gemm(x, weight, epilogue.activation)
    return y if epilogue.residual is None else y.add_(epilogue.residual)


def _cublas(x: Tensor, weight: Tensor, _: object, epilogue: Epilogue) -> Tensor:
    bias, activation, residual = epilogue
    if residual is not None and bias is None and activation is None and residual is not x:
        return residual.addmm_(x, weight.T) if take_donated(residual) else residual.addmm(x, weight.T)
    y = F.linear(x, weight, bias)
    y = y if activation is None else activate(y, activation)
    return y if residual is None else y.add_(residual)
