"""Which weights the Gluon GEMMs for Hopper can take, and their tile sizes by shape.

The tables are from sweeps on an H100 that timed whole layers of an 8B model, since each kernel overlaps its neighbours.
"""

import functools
import warnings

import torch
import triton
from torch import Tensor

from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.triton.attention.prefill import TESTED_TRITON, gluon_works
from modeling.kernels.triton.launch import SMALL_WEIGHT, gpu_info, pow2
from modeling.kernels.triton.linear.dequantise import operands
from modeling.kernels.triton.linear.gemm import MAX_SPLITS, Epilogue, SkinnyTile, Tile, supports_tma

SKINNY_TOKENS = 16


def fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can multiply this matrix, or these stacked ones, by tokens of `dtype`."""
    qweight, scales, zeros, fmt = operands(weight)
    if dtype.itemsize != 2 or not gpu_info(qweight.device).hopper:
        return False
    if isinstance(weight, PackedWeight):
        laid_out = fmt.interleaved if fmt.bits == 4 else fmt.group % 32 == 0 and zeros is None
        in_range = fmt.quant_type != "e2m1" or (fmt.group > 0 and dtype == torch.bfloat16)
        if weight.extent[-1] % 8 or not laid_out or not in_range:
            return False
    whole = all(part is None or part.is_contiguous() for part in (qweight, scales, zeros))
    return whole and supports_tma(qweight.flatten(0, -2)) and _works(qweight.device)


SKINNY_TILES: dict[tuple[int, int], list[tuple[int, int, int, int, int | None]]] = {
    (16, 8): [(16, 1024, 8, 4, 128), (16, 512, 4, 4, None), (16, 512, 4, 4, None)],
    (16, 16): [(16, 1024, 8, 2, 128), (16, 512, 4, 4, None), (16, 512, 4, 4, None)],
    (8, 8): [(16, 1024, 8, 2, 128), (32, 1024, 8, 2, 128), (32, 512, 4, 2, 128)],
    (8, 16): [(16, 1024, 8, 1, 128), (16, 512, 4, 2, None), (32, 256, 4, 1, 128)],
    (4, 8): [(16, 2048, 8, 1, 128)] * 3,
    (4, 16): [(16, 1024, 8, 1, None)] * 3,
}
"""By bits and tokens, three tiles: for up to 4,096 outputs, whose few programs need many warps, 8,192, and more."""
SKINNY_4BIT_VALUES = {8: 1 << 26, 16: 1 << 23}
"""By tokens: larger 4-bit weights go to `hopper_gemm`, since a skinny thread loads more tokens than weight."""


def skinny_tile(tokens: int, outputs: int, inputs: int, bits: int) -> SkinnyTile | None:
    """The tile of `skinny_gemm`, or None where `hopper_gemm` is faster."""
    size = pow2(tokens, 8)
    if tokens > SKINNY_TOKENS or (bits == 4 and outputs * inputs > SKINNY_4BIT_VALUES[size]):
        return None
    if inputs <= 1024:  # All of a program's weights are on their way before the tokens are ready.
        return SkinnyTile(size, 16, 1024, 8, bits // 4)
    if bits == 16 and inputs <= 3072 and outputs * inputs < SMALL_WEIGHT:  # Here too.
        return SkinnyTile(size, 16, triton.cdiv(inputs, 1024) * 1024, 8, 4)
    return SkinnyTile(size, *SKINNY_TILES[bits, size][(outputs > 4096) + (outputs > 8192)])


def dense_tile(tokens: int, outputs: int, inputs: int, bits: int, sms: int) -> Tile:
    size = min(pow2(tokens, 8), 128)
    if 128 < tokens <= 192:
        tile = Tile(192, 128, 128, 8, 3)
    elif size == 128:
        rows = triton.cdiv(tokens, 128)
        wide = bits == 4 and (rows % 2 == 0 or rows > 8) and rows * outputs >= 192 * sms
        tile = Tile(256, 128, 128, 8, 3) if wide else Tile(128, 128, 128, 8, 4)
    elif bits == 4 and size <= 32:
        tile = Tile(size, 128, 128, 8, 4)
    elif bits == 8 and outputs > 128 * sms:
        tile = Tile(size, 128, 128, 4, 3)
    else:
        tile = Tile(size, 64, 128, 4, 3 if (bits, size) == (16, 64) else 4)
    tiles = triton.cdiv(outputs, tile.outputs) * triton.cdiv(tokens, tile.tokens)
    splits = min(sms * (1 if size == 128 else 2) // tiles, inputs // 1024, MAX_SPLITS.value)
    return tile._replace(splits=1 << max(splits.bit_length() - 1, 0))


def grouped_tile(pairs_per_expert: float, bits: int) -> Tile:
    if pairs_per_expert > 64:
        return Tile(256, 128, 128, 8, 3) if bits == 4 and pairs_per_expert >= 512 else Tile(128, 128, 128, 8, 4)
    size = min(pow2(max(int(2 * pairs_per_expert), 8)), 64)
    return Tile(8, 64, 128, 4, 6) if size == 8 else Tile(size, 128, 128, 4 if size == 64 else 8, 4 if bits == 4 else 3)


@functools.cache
def _works(device: torch.device) -> bool:
    if not gluon_works(device):
        return False
    if fault := None if device.type != "cuda" or triton.__version__.startswith(TESTED_TRITON) else trial(device):
        message = f"Matrix products use the portable kernels: under Triton {triton.__version__} Hopper's {fault}."
        warnings.warn(message, stacklevel=1)
    return not fault


def trial(device: torch.device) -> str | None:
    """Run both Gluon GEMMs beside torch, under an untested Triton. Returns what went wrong, if anything did."""
    generator = torch.Generator(device).manual_seed(0)
    x, values = (torch.randn(rows, 2304, generator=generator, device=device).bfloat16() for rows in (200, 272))
    scheme = Scheme("uint4", 128, torch.bfloat16, zeros=True, interleaved=True)
    weight = PackedWeight.blank(values.shape, scheme, False, x.dtype, device).copy_(values)
    expected, sms = x.float() @ weight.float().T, gpu_info(device).sms
    for tokens in (5, len(x)):
        try:
            from modeling.kernels.triton.linear.hopper_gemm import hopper_gemm
            from modeling.kernels.triton.linear.skinny_gemm import skinny_gemm

            if tile := skinny_tile(tokens, len(values), x.shape[1], 4):
                y = skinny_gemm(x[:tokens], weight, None, Epilogue(), tile)
            else:
                y = hopper_gemm(x, weight, Epilogue(), dense_tile(tokens, len(values), x.shape[1], 4, sms))
        except Exception as error:  # whatever a changed compiler raises
            return f"do not compile ({type(error).__name__})"
        if not (y - expected[:tokens]).norm() <= 0.01 * expected[:tokens].norm():
            return "give other results"
    return None
