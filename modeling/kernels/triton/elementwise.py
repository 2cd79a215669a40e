"""Small fused elementwise kernels in Triton. `reference.elementwise` defines what they compute."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, tanh


@triton.jit
def _product(x, factor, out, STRIDES: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL, SHORT_KERNEL=True)
    y = tl.load(x + token * SIZE + channel, channel < SIZE).to(tl.float32)
    y *= tl.load(factor + token * STRIDES[0] + channel * STRIDES[1], channel < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + channel, y, channel < SIZE)


def product(x: Tensor, factor: Tensor) -> Tensor:
    (tokens, size), out = x.shape, x.new_empty(x.shape)
    width = min(pow2(size), 2048)
    _product[tokens, triton.cdiv(size, width)](
        x.contiguous(), factor, out, factor.stride(), size, width, **pdl(x.device)
    )
    return out


@triton.jit
def _scaled_residual_norm(
    x, weight, residual, scale, out, eps, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    channel = tl.arange(0, BLOCK)
    offs, in_bounds = tl.program_id(0).to(tl.int64) * SIZE + channel, channel < SIZE
    norm_weight, factor = tl.load(weight + channel, in_bounds).to(tl.float32), tl.load(scale).to(tl.float32)
    pdl_wait(PDL, SHORT_KERNEL=True)
    y, stream = tl.load(x + offs, in_bounds, 0.0).to(tl.float32), tl.load(residual + offs, in_bounds).to(tl.float32)
    tl.store(out + offs, (stream + y * tl.rsqrt(tl.sum(y * y, 0) / SIZE + eps) * norm_weight) * factor, in_bounds)


def scaled_residual_norm(x: Tensor, weight: Tensor, eps: float, residual: Tensor, scale: Tensor) -> Tensor:
    (tokens, size), out = x.shape, x.new_empty(x.shape)
    _scaled_residual_norm[(tokens,)](
        x.contiguous(), weight, residual.contiguous(), scale, out, eps, size, pow2(size),
        num_warps=8 if size > 2048 else 4, **pdl(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _soft_cap(logits, cap, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pointers = logits + tl.program_id(0).to(tl.int64) * SIZE + channel
    pdl_wait(PDL, SHORT_KERNEL=True)
    tl.store(pointers, cap * tanh(tl.load(pointers, channel < SIZE, 0.0).to(tl.float32) / cap), channel < SIZE)


def soft_cap(logits: Tensor, cap: float) -> Tensor:
    logits, size = logits.contiguous(), logits.shape[-1]
    width = min(pow2(size), 4096)
    _soft_cap[logits.numel() // size, triton.cdiv(size, width)](logits, cap, size, width, **pdl(logits.device))
    return logits
