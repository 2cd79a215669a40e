"""RMSNorm and LayerNorm in Triton, and what a kernel needs to fuse an RMSNorm into itself."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2


def is_fusable(norm: Normalisation) -> bool:
    """Whether the kernel that follows can fuse `norm`, which it can if that is an RMSNorm with a weight."""
    return not norm.centred and norm.weight is not None and norm.bias is None


def fused_norm_args(norm: Normalisation | None) -> tuple[Tensor | None, float, float]:
    """The gain, eps and offset arguments of a kernel that fuses `norm`."""
    return (None, 0.0, 0.0) if norm is None else (norm.weight, norm.eps, norm.offset)


@triton.jit
def _normalise(
    x, weight, bias, residual, out, x_stride, head_stride, eps,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PER_HEAD: tl.constexpr, CENTRED: tl.constexpr,
    NORM_WEIGHT_OFFSET: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = head * SIZE + channel, (head < HEADS) & (channel < SIZE)
    weight_offs = head * (SIZE * PER_HEAD) + channel
    if weight is not None:
        norm_weight = tl.load(weight + weight_offs, in_bounds).to(tl.float32) + NORM_WEIGHT_OFFSET
    pdl_wait(PDL, SHORT_KERNEL=True)

    y = tl.load(x + token * x_stride + head * head_stride + channel, in_bounds, 0.0).to(tl.float32)
    if residual is not None:
        stream = tl.load(residual + token * (HEADS * SIZE) + offs, in_bounds).to(tl.float32)
    if CENTRED:
        y = tl.where(in_bounds, y - tl.sum(y, 1)[:, None] / SIZE, 0.0)
    y *= tl.rsqrt(tl.sum(y * y, 1) / SIZE + eps)[:, None]
    if weight is not None:
        y *= norm_weight
    if bias is not None:
        y += tl.load(bias + weight_offs, in_bounds).to(tl.float32)
    if residual is not None:
        y += stream
    tl.store(out + token * (HEADS * SIZE) + offs, y, in_bounds)


def normalise(x: Tensor, norm: Normalisation, residual: Tensor | None = None) -> Tensor:
    x, out = x if x.stride(-1) == 1 else x.contiguous(), torch.empty(x.shape, dtype=x.dtype, device=x.device)
    heads, size = x.shape[1] if x.dim() == 3 else 1, x.shape[-1]
    block_heads = min(pow2(heads), max(2048 // pow2(size), 1))
    _normalise[x.shape[0], triton.cdiv(heads, block_heads)](
        x, norm.weight, norm.bias, None if residual is None else residual.contiguous(), out, x.stride(0),
        x.stride(1) if heads > 1 else 0, norm.eps, heads, size,
        int(norm.weight is not None and norm.weight.dim() == 2), norm.centred, norm.offset,
        block_heads, pow2(size), num_warps=8 if size > 2048 else 4, **pdl(x.device),
    )  # fmt: skip
    return out
