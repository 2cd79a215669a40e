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
def _new_input(x, gate, offs, stride, gate_stride, valid):
    offs = tl.cast(offs, tl.int64)
    new = tl.load(x + offs * stride, valid, 0.0)
    if gate is not None:
        factor = tl.load(gate + offs * gate_stride, valid, 0.0)
        new = (new.to(tl.float32) * factor.to(tl.float32)).to(new.dtype)
    return new


@triton.jit
def input_at(
    x, gate, history, offs, stride, gate_stride, valid, has_initial_state, CHANNELS: tl.constexpr, KEPT: tl.constexpr
):
    """The inputs at `offs` among the request's new tokens. Negative places lie in its history."""
    new = _new_input(x, gate, offs, stride, gate_stride, valid & (offs >= 0))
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
    """A program walks its item, PART tokens at a time. The last inputs stay in registers, so each is loaded once."""
    row, token, offset, length, has_initial_state = load_item(items, rows, tl.program_id(0))
    channel = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    in_bounds = (channel < CHANNELS) & (length > 0)
    x += token * stride + channel
    history += row * (KEPT * CHANNELS) + channel
    if input_gate is not None:
        input_gate += token * input_stride + channel
    taps, seen = (), ()
    for tap in tl.static_range(KEPT + 1):
        taps += (tl.load(conv_weight + channel * (KEPT + 1) + tap, in_bounds, 0.0).to(tl.float32),)
    shift = tl.zeros((WIDTH,), tl.float32) if bias is None else tl.load(bias + channel, in_bounds, 0.0).to(tl.float32)
    if TOKENS == 1:  # An earlier step wrote the history, so it need not wait.
        for age in tl.static_range(KEPT):
            seen += (tl.load(history + age * CHANNELS, in_bounds & has_initial_state, 0.0).to(tl.float32),)
    pdl_wait(PDL, SHORT_KERNEL=True)
    if length == 0:
        return
    if TOKENS > 1:
        for age in tl.static_range(KEPT):
            before = offset + (age - KEPT)
            old = input_at(
                x, input_gate, history, before, stride, input_stride, in_bounds, has_initial_state, CHANNELS, KEPT
            )
            seen += (old.to(tl.float32),)

    for first in range(offset, offset + 1 if TOKENS == 1 else tl.minimum(offset + TOKENS, length), PART):
        inputs, factors = seen, ()
        for i in tl.static_range(PART):
            valid = in_bounds & (first + i < length)
            inputs += (_new_input(x, input_gate, first + i, stride, input_stride, valid).to(tl.float32),)
            if output_gate is not None:
                factors += (tl.load(output_gate + (token + first + i) * output_stride + channel, valid, 0.0),)
        for i in tl.static_range(PART):
            y = shift
            for tap in tl.static_range(KEPT + 1):
                y += inputs[i + tap] * taps[tap]
            y *= tl.sigmoid(y) if output_gate is None else factors[i].to(tl.float32)
            tl.store(out + (token + first + i) * CHANNELS + channel, y, in_bounds & (first + i < length))
        seen = inputs[PART:]

    if ADVANCE and TOKENS == 1:
        tl.debug_barrier()
        for age in tl.static_range(KEPT):
            tl.store(history + age * CHANNELS, seen[age], in_bounds)
    elif ADVANCE and offset == 0:  # Only a request's first item reads the history, so only that one may replace it.
        replace_history(
            x, input_gate, history, length, stride, input_stride, in_bounds, has_initial_state,
            CHANNELS, KEPT, BLOCK_KEPT,
        )  # fmt: skip


def _tile(tokens: int) -> tuple[int, int, int]:
    """The tokens that are loaded at a time, the channels of a program, and warps."""
    return (1, 128, 4) if tokens == 1 else (4, 256, 4)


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
    part, width, warps = _tile(tokens)
    _convolve[len(items), triton.cdiv(channels, width)](
        x, *factors, conv_weight.contiguous(), bias, history, out, items, rows, x.stride(0), *strides,
        channels, conv_kernel - 1, tokens, part, width, pow2(conv_kernel - 1), advance,
        num_warps=warps, num_stages=1, **pdl(x.device),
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
