"""`linear` on the kernels written in Gluon for Hopper: which of them takes how many tokens, and in which tiles.

The tables are from sweeps on an H100 that timed whole layers of an 8B model, since each kernel overlaps its neighbours.
"""

import functools
import warnings

import torch
import triton
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.triton.dequantise import in_code_order, operands
from modeling.kernels.triton.gemm import MOST_SPLITS, Epilogue, SkinnyTile, Tile, supports_tma
from modeling.kernels.triton.launch import block, card
from modeling.kernels.triton.norm import folds, normalise
from modeling.kernels.triton.prefill import PROVEN_TRITON, gluon_works

SKINNY_TOKENS = 16
PLAIN_TOKENS, PLAIN_VALUES = 64, 1 << 25
"""cuBLAS is faster for a plain weight with more tokens or fewer values."""
PACKED_TOKENS = 2048
"""With more, it is faster to dequantise the weight once, for cuBLAS."""


def _bits(weight: Tensor) -> int:
    return weight.scheme.bits if isinstance(weight, PackedWeight) else 16


def fits(weight: Tensor, dtype: torch.dtype) -> bool:
    """Whether the kernels can multiply this matrix, or these stacked ones, by tokens of `dtype`."""
    codes, scales, zeros, form = operands(weight)
    if dtype.itemsize != 2 or not card(codes.device).hopper:
        return False
    if isinstance(weight, PackedWeight):
        laid_out = form.interleaved if form.bits == 4 else form.group % 32 == 0 and zeros is None
        in_range = form.code != "e2m1" or (form.group > 0 and dtype == torch.bfloat16)
        if weight.extent[-1] % 8 or not laid_out or not in_range:
            return False
    whole = all(part is None or part.is_contiguous() for part in (codes, scales, zeros))
    return whole and supports_tma(codes.flatten(0, -2)) and _works(codes.device)


def takes(x: Tensor, weight: Tensor) -> bool:
    """Whether these kernels are the fastest way."""
    if isinstance(weight, PackedWeight):
        most = PACKED_TOKENS
    else:
        most = PLAIN_TOKENS if weight.numel() >= PLAIN_VALUES else SKINNY_TOKENS
    return 1 < len(x) <= most and fits(weight, x.dtype)


SKINNY_TILES: dict[tuple[int, int], list[tuple[int, int, int, int, int | None]]] = {
    (16, 8): [(16, 1024, 8, 4, 128), (16, 512, 4, 4, None), (16, 512, 4, 4, None)],
    (16, 16): [(16, 1024, 8, 2, 128), (16, 512, 4, 4, None), (16, 512, 4, 4, None)],
    (8, 8): [(16, 1024, 8, 2, 128), (32, 1024, 8, 2, 128), (32, 512, 4, 2, 128)],
    (8, 16): [(16, 1024, 8, 1, 128), (16, 512, 4, 2, None), (32, 256, 4, 1, 128)],
    (4, 8): [(16, 2048, 8, 1, 128)] * 3,
    (4, 16): [(16, 1024, 8, 1, None)] * 3,
}
"""By bits and tokens: for up to 4,096 outputs, where programs are few and need many warps, up to 8,192, and more."""
SKINNY_4BIT_VALUES = {8: 1 << 26, 16: 1 << 23}
"""By tokens. At 4 bits, a thread loads more of the tokens than of the weight, so large ones suit the other kernel."""


def skinny_tile(tokens: int, outputs: int, inputs: int, bits: int) -> SkinnyTile | None:
    """None where the other kernel is faster."""
    size = block(tokens, 8)
    if tokens > SKINNY_TOKENS or (bits == 4 and outputs * inputs > SKINNY_4BIT_VALUES[size]):
        return None
    if inputs <= 1024:  # All of a program's weights are on their way before the tokens are ready.
        return SkinnyTile(size, 16, 1024, 8, bits // 4)
    return SkinnyTile(size, *SKINNY_TILES[bits, size][(outputs > 4096) + (outputs > 8192)])


def dense_tile(tokens: int, outputs: int, inputs: int, bits: int, processors: int) -> Tile:
    size = min(block(tokens, 8), 128)
    if 128 < tokens <= 192:
        tile = Tile(192, 128, 128, 8, 3)
    elif size == 128:
        rows = triton.cdiv(tokens, 128)
        wide = bits == 4 and (rows % 2 == 0 or rows > 8) and rows * outputs >= 192 * processors
        tile = Tile(256, 128, 128, 8, 3) if wide else Tile(128, 128, 128, 8, 4)
    elif bits == 4 and size <= 32:
        tile = Tile(size, 128, 128, 8, 4)
    elif bits == 8 and outputs > 128 * processors:
        tile = Tile(size, 128, 128, 4, 3)
    else:
        tile = Tile(size, 64, 128, 4, 3 if (bits, size) == (16, 64) else 4)
    tiles = triton.cdiv(outputs, tile.outputs) * triton.cdiv(tokens, tile.tokens)
    splits = min(processors * (1 if size == 128 else 2) // tiles, inputs // 1024, MOST_SPLITS.value)
    return tile._replace(splits=1 << max(splits.bit_length() - 1, 0))


def grouped_tile(pairs_per_expert: float, bits: int) -> Tile:
    if pairs_per_expert > 64:
        return Tile(256, 128, 128, 8, 3) if bits == 4 and pairs_per_expert >= 512 else Tile(128, 128, 128, 8, 4)
    size = min(block(max(int(2 * pairs_per_expert), 8)), 64)
    return Tile(8, 64, 128, 4, 6) if size == 8 else Tile(size, 128, 128, 4 if size == 64 else 8, 4 if bits == 4 else 3)


def hopper_linear(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue) -> Tensor:
    from modeling.kernels.triton.hopper_gemm import hopper_gemm
    from modeling.kernels.triton.skinny_gemm import skinny_gemm

    sizes = (len(x), len(weight), x.shape[1], _bits(weight))
    tile = skinny_tile(*sizes)
    # A folded norm divides last, and before that float16 could overflow.
    can_fold = tile is not None and x.dtype == torch.bfloat16 and getattr(weight, "order", None) is None
    if norm is not None and not (can_fold and folds(norm)):
        x, norm = normalise(x, norm), None
    x = in_code_order(x, weight)
    if tile is not None:
        return skinny_gemm(x, weight, norm, epilogue, tile)
    return hopper_gemm(x, weight, epilogue, dense_tile(*sizes, card(x.device).processors))


@functools.cache
def _works(device: torch.device) -> bool:
    if not gluon_works(device):
        return False
    if fault := None if device.type != "cuda" or triton.__version__.startswith(PROVEN_TRITON) else trial(device):
        message = f"Matrix products use the portable kernels: under Triton {triton.__version__} Hopper's {fault}."
        warnings.warn(message, stacklevel=1)
    return not fault


def trial(device: torch.device) -> str | None:
    """Run both kernels beside torch. Returns what went wrong, if anything did."""
    generator = torch.Generator(device).manual_seed(0)
    x, values = (torch.randn(rows, 2304, generator=generator, device=device).bfloat16() for rows in (200, 272))
    scheme = Scheme("uint4", 128, torch.bfloat16, zeros=True, interleaved=True)
    weight = PackedWeight.blank(values.shape, scheme, False, x.dtype, device).copy_(values)
    expected = x.float() @ weight.float().T
    for tokens in (5, len(x)):
        try:
            found = hopper_linear(x[:tokens], weight, None, Epilogue())
        except Exception as error:  # whatever a changed compiler raises
            return f"do not compile ({type(error).__name__})"
        if not (found - expected[:tokens]).norm() <= 0.01 * expected[:tokens].norm():
            return "give other results"
    return None
