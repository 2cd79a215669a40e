"""`linear` for a packed weight: which kernel takes how many tokens, where `hopper_linear` does not."""

import torch
import triton
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.triton.dequantise import in_code_order
from modeling.kernels.triton.fp8 import quantise_per_token
from modeling.kernels.triton.gemm import MOST_SPLITS, Epilogue, Tile, gemm, supports_tma, tma_gemm, tma_tile
from modeling.kernels.triton.launch import INTERPRETED, card
from modeling.kernels.triton.norm import folds, normalise
from modeling.kernels.triton.quantised_gemv import quantised_gemv

EXACT_TOKENS = 64
"""Up to so many, the weights' bytes set the pace, and rounding the inputs would gain nothing."""
DECODED_TOKENS = 256
"""With more, a weight is unpacked once for the plain product, in place of once for each tile."""


def choose_tile(tokens: int, outputs: int, inputs: int, x: Tensor) -> Tile:
    """From a sweep over the layers of an 8B model on an H100."""
    processors, hopper = card(x.device).processors, card(x.device).hopper
    if x.itemsize > 2 or INTERPRETED:
        tile = Tile(32, 64, 32, 4, 2)
    elif tokens <= 64:
        tile = Tile(16 if tokens <= 16 else 64, 64, 128, 4, 3)
    else:
        tile = Tile(128, 128, 64, 8, 3)
    tiles = triton.cdiv(outputs, tile.outputs) * triton.cdiv(tokens, tile.tokens)
    if hopper and tile.warps == 8 and tiles <= processors:  # Each has a processor's shared memory to itself.
        tile = tile._replace(depth=128)
    splits = min(processors * (4 if tile.warps == 4 else 1) // tiles, inputs // (4 * tile.depth), MOST_SPLITS.value)
    return tile._replace(splits=1 << max(splits.bit_length() - 1, 0))


def rounds_inputs(x: Tensor, weight: Tensor) -> bool:
    if not isinstance(weight, PackedWeight):
        return False
    scheme = weight.scheme
    by_row = scheme.rounds_inputs and not scheme.group and scheme.scale_dtype != torch.uint8
    return by_row and len(x) > EXACT_TOKENS and x.itemsize == 2 and supports_tma(weight.parts.codes)


def quantised_linear(x: Tensor, weight: PackedWeight, norm: Normalisation | None, epilogue: Epilogue) -> Tensor:
    (outputs, inputs), rounded = weight.extent, rounds_inputs(x, weight)
    if norm is not None and not (folds(norm) and weight.order is None and (rounded or len(x) == 1)):
        x, norm = normalise(x, norm), None
    x = in_code_order(x, weight)
    if len(x) == 1:
        return quantised_gemv(x, weight, epilogue.bias, norm, epilogue.activation, epilogue.residual)
    if not rounded:
        return gemm(x, weight, epilogue, choose_tile(len(x), outputs, inputs, x))
    codes = weight.parts.codes.view(torch.float8_e4m3fn)
    (narrow, scales), tile = quantise_per_token(x, norm, codes.shape[1]), tma_tile(len(x), codes)
    return tma_gemm(narrow, codes, epilogue, tile, x.dtype, (scales, weight.parts.scales))
