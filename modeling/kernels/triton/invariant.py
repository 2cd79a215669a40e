"""Batch-invariant operations in Triton. The kernels that are only imported already work on each token by itself."""

from functools import partial
from typing import Any

from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import mix_with_shared
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding
from modeling.kernels.triton import experts, routing
from modeling.kernels.triton.activation import activate
from modeling.kernels.triton.elementwise import product, scaled_residual_norm, soft_cap
from modeling.kernels.triton.gate import add_gated, sigmoid_gate
from modeling.kernels.triton.launch import INTERPRETED
from modeling.kernels.triton.linear.dequantise import permute_for_act_order
from modeling.kernels.triton.linear.gemm import Epilogue, Tile, gemm, supports_tma, tma_gemm, tma_tile
from modeling.kernels.triton.logits import summarise
from modeling.kernels.triton.norm import normalise
from modeling.kernels.triton.qkv_norm import qkv_norm
from modeling.kernels.triton.rounding import fake_quantise
from modeling.kernels.triton.sampling import apply_bitmask, draw, penalise, warp

__all__ = ["activate", "apply_bitmask", "draw", "linear", "mix_experts", "normalise", "route", "summarise", "warp"]
__all__ += ["fake_quantise", "penalise", "product", "qkv_norm", "rounded_linear", "scaled_residual_norm", "soft_cap"]
__all__ += ["add_gated", "mix_with_shared", "sigmoid_gate"]

PAIRS_PER_EXPERT = 16
"""Experts always run with the tile for this many pairs an expert, whatever the batch."""

mix_experts = partial(experts.mix_experts, load=PAIRS_PER_EXPERT)
route = partial(routing.route, few_logits=0)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """The weight alone picks the kernel. Hopper's tensor cores sum alike in tiles of any size, so those may vary."""
    x = x if norm is None else normalise(x, norm)
    epilogue = Epilogue(bias, activation, residual)
    if not isinstance(weight, PackedWeight) and supports_tma(weight):
        return tma_gemm(x, weight, epilogue, tma_tile(len(x), weight), x.dtype, None)
    tile = Tile(32, 64, 32, 4, 2) if x.itemsize > 2 or INTERPRETED else Tile(64, 64, 64, 4, 4)
    weight = weight if isinstance(weight, PackedWeight) else weight.contiguous()
    return gemm(permute_for_act_order(x, weight), weight, epilogue, tile)


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)
