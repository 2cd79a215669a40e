"""The gate and up GEMMs of many tokens, fused with their activation. It loads tiles with Hopper's TMA.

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
from modeling.kernels.triton.launch import gpu_info
from modeling.kernels.triton.linear.gemm import GROUP_M, is_aligned

TILE, BLOCK_K = tl.constexpr(128), tl.constexpr(64)
MIN_WIDTH = 4096
MIN_FILL = 0.8
"""With a smaller share of the SMs at work, cuBLAS is faster, since it has more tile shapes."""


@triton.jit(do_not_specialize=["tokens"])
def _gated_gemm(
    x, weight, out, tokens, WIDTH: tl.constexpr, K: tl.constexpr,
    ACTIVATION: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.cdiv(tokens, TILE), tl.cdiv(WIDTH, TILE)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        first, within = tile // (GROUP_M * columns) * GROUP_M, tile % (GROUP_M * columns)
        height = tl.minimum(rows - first, GROUP_M)
        row, column = (first + within % height) * TILE, within // height * TILE
        acc = tl.zeros((TILE, 2 * TILE), tl.float32)
        for k in range(0, K, BLOCK_K):
            acc = tl.dot(x.load([row, k]), weight.load([0, column, k]).reshape(2 * TILE, BLOCK_K).T, acc)
        gate, up = acc.reshape(TILE, 2, TILE).permute(0, 2, 1).split()
        out.store([row, column], apply_gated(gate, up, ACTIVATION, CLAMP, UP_BIAS).to(out.dtype))


def gated_gemm(x: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    tokens, inputs = x.shape
    width, tile, block_k = len(weight) // 2, TILE.value, BLOCK_K.value
    out = x.new_empty(tokens, width)
    _gated_gemm[(min(triton.cdiv(tokens, tile) * triton.cdiv(width, tile), gpu_info(x.device).sms),)](
        TensorDescriptor.from_tensor(x, [tile, block_k]),
        TensorDescriptor.from_tensor(weight.view(2, width, inputs), [2, tile, block_k]),
        TensorDescriptor.from_tensor(out, [tile, tile]),
        tokens, width, inputs, activation.function, activation.limit, activation.shift, num_warps=8, num_stages=4,
    )  # fmt: skip
    return out


def beats_cublas(tokens: int, weight: Tensor, activation: Activation) -> bool:
    """Whether `gated_gemm` can take this weight, and is faster than cuBLAS followed by the activation."""
    gpu = gpu_info(weight.device)
    width, inputs = len(weight) // 2, weight.shape[1]
    fits = weight.itemsize == 2 and width >= MIN_WIDTH and width % 8 == inputs % 8 == 0 and is_aligned(weight)
    if not (gpu.hopper and activation.gated and fits):
        return False
    _compile(weight.shape, weight.dtype, weight.device, activation)
    waves = triton.cdiv(triton.cdiv(tokens, TILE.value) * triton.cdiv(width, TILE.value), gpu.sms)
    return tokens * width >= MIN_FILL * waves * gpu.sms * TILE.value**2


@functools.cache
def _compile(shape: torch.Size, dtype: torch.dtype, device: torch.device, activation: Activation) -> None:
    """Compile the kernel when a layer first runs, however few its tokens, and not in the middle of a later call."""
    weight = torch.empty(shape, dtype=dtype, device=device)
    gated_gemm(weight[:1], weight, activation)
