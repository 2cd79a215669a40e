"""The causal depthwise convolution of LFM2 and Mamba-2, and the work items of all recurrent kernels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major

ITEM_SIZE = 8
"""A work list has int32 rows of (request, token, offset, length, resumes), padded so that each is aligned.

The request adds `length` tokens from `token` on, and the item starts `offset` tokens into them. `has_initial_state` is
0 for a request that starts here, whose row may hold anything. A length of 0 is padding.
"""


class Walk(NamedTuple):
    """The work of a kernel that goes token by token."""

    items: Tensor
    rows: Tensor
    one_token: bool = False
    advance: bool = True
    """Whether the state is stored afterwards."""
    accepted: Tensor | None = None
    """[requests]: if given, only so many of each one's tokens count."""


@triton.jit
def load_item(items, rows, index, accepted=None):
    item = items + index * 8
    row, token = tl.load(rows + tl.load(item)).to(tl.int64), tl.load(item + 1).to(tl.int64)
    length = tl.load(item + 3)
    if accepted is not None:
        length = tl.minimum(length, tl.load(accepted + tl.load(item)))
    return row, token, tl.load(item + 2), length, tl.load(item + 4) != 0


@triton.jit
def input_at(
    x, gate, history, offs, stride, gate_stride, valid, has_initial_state, CHANNELS: tl.constexpr, KEPT: tl.constexpr
):
    """The inputs at `offs` among the request's new tokens. Negative places lie in its history."""
    new = tl.load(x + offs.to(tl.int64) * stride, valid & (offs >= 0), 0.0)
    if gate is not None:
        factor = tl.load(gate + offs.to(tl.int64) * gate_stride, valid & (offs >= 0), 0.0)
        new = (new.to(tl.float32) * factor.to(tl.float32)).to(new.dtype)
    return tl.where(
        offs < 0, tl.load(history + (offs + KEPT) * CHANNELS, valid & (offs < 0) & has_initial_state, 0.0), new
    )


@triton.jit
def replace_history(
    x, gate, history, length, stride, gate_stride, in_bounds, has_initial_state,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK_KEPT: tl.constexpr,
):  # fmt: skip
    """Leave in `history` the last inputs of a request that has added `length` tokens."""
    age = tl.arange(0, BLOCK_KEPT)[:, None]
    kept = in_bounds & (age < KEPT)
    last = input_at(x, gate, history, length - KEPT + age, stride, gate_stride, kept, has_initial_state, CHANNELS, KEPT)
    tl.debug_barrier()
    tl.store(history + age * CHANNELS, last, kept)


@triton.jit
def _convolve(
    x, input_gate, output_gate, conv_weight, bias, history, out, items, rows, stride, input_stride, output_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, TOKENS: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_KEPT: tl.constexpr, ADVANCE: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, token, offset, length, has_initial_state = load_item(items, rows, tl.program_id(0))
    pdl_wait(PDL, SHORT_KERNEL=True)
    if length == 0:
        return
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    in_bounds = channel < CHANNELS
    x += token * stride + channel
    history += row * (KEPT * CHANNELS) + channel
    if input_gate is not None:
        input_gate += token * input_stride + channel

    for first in range(offset, tl.minimum(offset + TOKENS, length), PART):
        offs = first + tl.arange(0, PART)[:, None]
        valid = in_bounds & (offs < length)
        y = tl.zeros((PART, WIDTH), tl.float32)
        for tap in tl.static_range(KEPT + 1):
            source = offs + (tap - KEPT)
            seen = input_at(
                x, input_gate, history, source, stride, input_stride, valid, has_initial_state, CHANNELS, KEPT
            )
            y += seen.to(tl.float32) * tl.load(conv_weight + channel * (KEPT + 1) + tap, in_bounds, 0.0).to(tl.float32)
        if bias is not None:
            y += tl.load(bias + channel, in_bounds, 0.0).to(tl.float32)
        if output_gate is None:
            y *= tl.sigmoid(y)
        else:
            y *= tl.load(output_gate + (token + offs) * output_stride + channel, valid, 0.0).to(tl.float32)
        tl.store(out + (token + offs) * CHANNELS + channel, y, valid)

    if ADVANCE and offset == 0:  # Only a request's first item reads the history, so only that one may replace it.
        replace_history(
            x, input_gate, history, length, stride, input_stride, in_bounds, has_initial_state,
            CHANNELS, KEPT, BLOCK_KEPT,
        )  # fmt: skip


def convolve(
    x: Tensor,
    conv_weight: Tensor,
    bias: Tensor | None,
    history: Tensor,
    out: Tensor,
    items: Tensor,
    rows: Tensor,
    tokens: int,
    gates: tuple[Tensor, Tensor] | None = None,
    advance: bool = True,
) -> None:
    """Fill `out` for items of up to `tokens` tokens, and if `advance`, move `history` on.

    `gates` multiply the inputs and the outputs. Without them, the outputs go through silu.
    """
    x = row_major(x)
    channels, conv_kernel = conv_weight.shape
    factors = [row_major(gate) for gate in gates] if gates else [None, None]
    strides = [0 if gate is None else gate.stride(0) for gate in factors]
    width = min(pow2(channels), 256)
    _convolve[len(items), triton.cdiv(channels, width)](
        x, *factors, conv_weight.contiguous(), bias, history, out, items, rows, x.stride(0), *strides,
        channels, conv_kernel - 1, tokens, min(tokens, 16), width, pow2(conv_kernel - 1), advance,
        num_warps=2 if tokens == 1 else 4, **pdl(x.device),
    )  # fmt: skip


@triton.jit
def _advance_history(
    x, gate, history, items, rows, accepted, stride, gate_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, WIDTH: tl.constexpr, BLOCK_KEPT: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    pdl_wait(PDL, SHORT_KERNEL=True)
    row, token, _, length, has_initial_state = load_item(items, rows, tl.program_id(0), accepted)
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)[None, :]
    if gate is not None:
        gate += token * gate_stride + channel
    replace_history(
        x + token * stride + channel, gate, history + row * (KEPT * CHANNELS) + channel, length, stride, gate_stride,
        channel < CHANNELS, has_initial_state, CHANNELS, KEPT, BLOCK_KEPT,
    )  # fmt: skip


def advance_history(
    x: Tensor, history: Tensor, items: Tensor, rows: Tensor, accepted: Tensor, gate: Tensor | None = None
) -> None:
    """Move `history` on by the first `accepted[request]` tokens of each request in `items`."""
    x, gate = row_major(x), None if gate is None else row_major(gate)
    _, kept, channels = history.shape
    width = min(pow2(channels), 256)
    _advance_history[len(items), triton.cdiv(channels, width)](
        x, gate, history, items, rows, accepted, x.stride(0), 0 if gate is None else gate.stride(0),
        channels, kept, width, pow2(kept), num_warps=2, **pdl(x.device),
    )  # fmt: skip
