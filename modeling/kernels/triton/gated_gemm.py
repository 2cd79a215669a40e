"""The gate and up products of many tokens with their activation, in one kernel on Hopper's copy engine.

Each tile holds 128 gate columns beside their 128 up columns, so the two never travel to memory and back.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.triton.activation import apply_gated
from modeling.kernels.triton.launch import card

TILE, DEPTH = tl.constexpr(128), tl.constexpr(64)
BAND = tl.constexpr(16)
"""Rows of tiles that are walked together, so that their inputs stay in the L2 cache."""
LEAST_WIDTH = 4096
LEAST_FILL = 0.8
"""With less of the card at work than this, the vendor's product, which has more tile shapes, is faster."""


@triton.jit(do_not_specialize=["tokens"])
def _gated_gemm(
    x, weight, out, tokens, WIDTH: tl.constexpr, INPUTS: tl.constexpr,
    FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.cdiv(tokens, TILE), tl.cdiv(WIDTH, TILE)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        first, within = tile // (BAND * columns) * BAND, tile % (BAND * columns)
        height = tl.minimum(rows - first, BAND)
        row, column = (first + within % height) * TILE, within // height * TILE
        acc = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(0, INPUTS, DEPTH):
            acc = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * TILE, DEPTH).T, acc)
        gate, up = acc.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        out.store([row, column], apply_gated(gate, up, FUNCTION, LIMIT, SHIFT).to(out.dtype))


def gated_gemm(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    (tokens, inputs), width, tile, depth = x.shape, weight.shape[0] // 2, TILE.value, DEPTH.value
    out = x.new_empty(tokens, width)
    _gated_gemm[(min(triton.cdiv(tokens, tile) * triton.cdiv(width, tile), card(x.device).processors),)](
        TensorDescriptor.from_tensor(x, [tile, depth]),
        TensorDescriptor.from_tensor(weight.view(2, width, inputs), [2, tile, depth]),
        TensorDescriptor.from_tensor(out, [tile, tile]),
        tokens, width, inputs, activation.function, activation.limit, activation.shift, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


def pays(x: Tensor, weight: Tensor, activation: Activation) -> bool:
    """Whether `gated_gemm` can take these and is the faster way."""
    (tokens, inputs), width, own = x.shape, weight.shape[0] // 2, card(x.device)
    processors, hopper = own.processors, own.hopper
    if not (hopper and activation.gated and x.itemsize == 2 and width >= LEAST_WIDTH and width % 8 == inputs % 8 == 0):
        return False
    if not all(t.is_contiguous() and t.data_ptr() % 16 == 0 for t in (x, weight)):
        return False
    _compile(weight.shape, x.dtype, x.device, activation)
    rounds = triton.cdiv(triton.cdiv(tokens, TILE.value) * triton.cdiv(width, TILE.value), processors)
    return tokens * width >= LEAST_FILL * rounds * processors * TILE.value**2


@functools.cache
def _compile(shape: torch.Size, dtype: torch.dtype, device: torch.device, activation: Activation) -> None:
    """With a layer's first tokens, however few, and not in the middle of a later call."""
    weight = torch.empty(shape, dtype=dtype, device=device)
    gated_gemm(weight[:1], weight, activation)
