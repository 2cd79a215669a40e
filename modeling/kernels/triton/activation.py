"""Activation functions in Triton: as a kernel, and as pieces that the GEMM kernels fuse."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.triton.launch import pdl, pdl_wait

BLOCK = 2048
NO_ACTIVATION = (None, False, None, 0.0)
"""A kernel's arguments in place of an `Activation`."""


@triton.jit
def softplus(x):
    """log(1 + e) loses a small e, so its series takes over there."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))


@triton.jit
def apply(x, ACTIVATION: tl.constexpr):
    """An activation function of float32 values, by name. None is the identity."""
    if ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif ACTIVATION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif ACTIVATION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(ACTIVATION is None)
    return x


@triton.jit
def apply_gated(gate, up, ACTIVATION: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr):
    if CLAMP is not None:
        gate = tl.where(gate > CLAMP, CLAMP, gate)
        up = tl.where(up > CLAMP, CLAMP, tl.where(up < -CLAMP, -CLAMP, up))
    return apply(gate, ACTIVATION) * (up + UP_BIAS)


@triton.jit
def _activate(
    x, out, WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    in_bounds = channel < WIDTH
    pdl_wait(PDL)
    if GATED:
        gate = x + token * (2 * WIDTH) + channel
        up = tl.load(gate + WIDTH, in_bounds).to(tl.float32)
        y = apply_gated(tl.load(gate, in_bounds).to(tl.float32), up, ACTIVATION, CLAMP, UP_BIAS)
    else:
        y = apply(tl.load(x + token * WIDTH + channel, in_bounds).to(tl.float32), ACTIVATION)
    tl.store(out + token * WIDTH + channel, y, in_bounds)


def activate(x: Tensor, activation: Activation) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (2 if activation.gated else 1)
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, BLOCK),)](x.contiguous(), out, width, *activation, BLOCK, **pdl(x.device))
    return out
