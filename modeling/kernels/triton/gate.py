"""Sigmoid gates and gated RMSNorm on the outputs of heads, in Triton. See `reference.gate`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2


@triton.jit
def _gate(
    x, gate, weight, out, eps, SILU: tl.constexpr, STRIDES: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = (token * HEADS + head) * SIZE + channel, (head < HEADS) & (channel < SIZE)
    if weight is not None:
        norm_weight = tl.load(weight + channel, channel < SIZE, 0.0).to(tl.float32)
    pdl_wait(PDL, SHORT_KERNEL=True)
    y = tl.load(x + offs, in_bounds, 0.0).to(tl.float32)
    z = tl.load(gate + token * STRIDES[0] + head * STRIDES[1] + channel * STRIDES[2], in_bounds, 0.0).to(tl.float32)
    if weight is not None:
        y *= tl.rsqrt(tl.sum(y * y, 1) / SIZE + eps)[:, None] * norm_weight
    if SILU:
        y *= z
    tl.store(out + offs, y * tl.sigmoid(z), in_bounds)


def _launch(x: Tensor, gate: Tensor, weight: Tensor | None, eps: float, silu: bool) -> Tensor:
    (tokens, heads, size), out = x.shape, x.new_empty(x.shape)
    block_heads = min(pow2(heads), max(1024 // pow2(size), 1))
    _gate[tokens, triton.cdiv(heads, block_heads)](
        x.contiguous(), gate, weight, out, eps, silu, gate.stride(), heads, size, block_heads, pow2(size),
        **pdl(x.device),
    )  # fmt: skip
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return _launch(x, gate, None, 0.0, False)


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool = True) -> Tensor:
    return _launch(x, gate, weight, eps, silu)


@triton.jit
def _add_gated(y, x, weight, residual, out, SIZE: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr):
    channel = tl.arange(0, BLOCK)
    offs, in_bounds = tl.program_id(0).to(tl.int64) * SIZE + channel, channel < SIZE
    row = tl.load(weight + channel, in_bounds, 0.0).to(tl.float32)
    pdl_wait(PDL, SHORT_KERNEL=True)
    values = tl.load(y + offs, in_bounds).to(tl.float32)
    values *= tl.sigmoid(tl.sum(tl.load(x + offs, in_bounds, 0.0).to(tl.float32) * row))
    if residual is not None:
        values += tl.load(residual + offs, in_bounds).to(tl.float32)
    tl.store(out + offs, values, in_bounds)


def add_gated(y: Tensor, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    (tokens, size), out = y.shape, y.new_empty(y.shape)
    residual = None if residual is None else residual.contiguous()
    _add_gated[(tokens,)](y.contiguous(), x.contiguous(), weight, residual, out, size, pow2(size), **pdl(y.device))
    return out
