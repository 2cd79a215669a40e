"""Activation functions in Triton: as a kernel, and as pieces that the GEMM kernels fuse."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.triton.launch import await_inputs, pdl

BLOCK = 2048
NO_ACTIVATION = (None, False, None, 0.0)
"""A kernel's arguments in place of an `Activation`."""


@triton.jit
def softplus(x):
    """log(1 + e) loses a small e, so its series takes over there."""
    e = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(e < 0.03, e * (1 - e * (1 / 2 - e * (1 / 3 - e / 4))), tl.log(1 + e))


@triton.jit
def apply(x, FUNCTION: tl.constexpr):
    """An activation function of float32 values, by name. None is the identity."""
    if FUNCTION == "silu":
        x = x * tl.sigmoid(x)
    elif FUNCTION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif FUNCTION == "gelu_tanh":
        x = x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))
    elif FUNCTION == "quick_gelu":
        x = x * tl.sigmoid(1.702 * x)
    elif FUNCTION == "relu":
        x = tl.where(x < 0, 0.0, x)
    elif FUNCTION == "relu2":
        x = tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(FUNCTION is None)
    return x


@triton.jit
def apply_gated(gate, up, FUNCTION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr):
    if LIMIT is not None:
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up))
    return apply(gate, FUNCTION) * (up + SHIFT)


@triton.jit
def _activate(
    x, out, WIDTH: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    token = (tl.program_id(0) // blocks).to(tl.int64)
    channel = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    inside = channel < WIDTH
    await_inputs(PDL)
    if GATED:
        gate = x + token * (2 * WIDTH) + channel
        up = tl.load(gate + WIDTH, inside).to(tl.float32)
        y = apply_gated(tl.load(gate, inside).to(tl.float32), up, FUNCTION, LIMIT, SHIFT)
    else:
        y = apply(tl.load(x + token * WIDTH + channel, inside).to(tl.float32), FUNCTION)
    tl.store(out + token * WIDTH + channel, y, inside)


def activate(x: Tensor, activation: Activation) -> Tensor:
    tokens, width = x.shape[0], x.shape[1] // (2 if activation.gated else 1)
    out = x.new_empty(tokens, width)
    _activate[(tokens * triton.cdiv(width, BLOCK),)](x.contiguous(), out, width, *activation, BLOCK, **pdl(x.device))
    return out
