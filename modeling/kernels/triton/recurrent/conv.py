"""The causal depthwise convolution of LFM2 and Mamba-2, and the work items of all recurrent kernels."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major

ITEM_SIZE = 8
"""A work list has int32 rows of (request, token, offset, length, resumes), padded so that each is aligned.

The request adds `length` tokens from `token` on, and the item starts `offset` tokens into them. `has_initial_state` is
0 for a request that starts here, whose row may hold anything. A length of 0 is padding.
"""


@triton.jit
def load_item(items, rows, index):
    item = items + index * 8
    row, token = tl.load(rows + tl.load(item)).to(tl.int64), tl.load(item + 1).to(tl.int64)
    return row, token, tl.load(item + 2), tl.load(item + 3), tl.load(item + 4) != 0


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
def _convolve(
    x, input_gate, output_gate, conv_weight, bias, history, out, items, rows, stride, input_stride, output_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, TOKENS: tl.constexpr, PART: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK_KEPT: tl.constexpr, PDL: tl.constexpr,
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

    if offset == 0:  # Only a request's first item reads the history, so only that one may replace it.
        history_offs = tl.arange(0, BLOCK_KEPT)[:, None]
        kept, end = in_bounds & (history_offs < KEPT), length - KEPT + history_offs
        last = input_at(x, input_gate, history, end, stride, input_stride, kept, has_initial_state, CHANNELS, KEPT)
        tl.debug_barrier()
        tl.store(history + history_offs * CHANNELS, last, kept)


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
) -> None:
    """Fill `out` for items of up to `tokens` tokens, and advance `history`.

    `gates` multiply the inputs and the outputs. Without them, the outputs go through silu.
    """
    x = row_major(x)
    channels, conv_kernel = conv_weight.shape
    factors = [row_major(gate) for gate in gates] if gates else [None, None]
    strides = [0 if gate is None else gate.stride(0) for gate in factors]
    width = min(pow2(channels), 256)
    _convolve[len(items), triton.cdiv(channels, width)](
        x, *factors, conv_weight.contiguous(), bias, history, out, items, rows, x.stride(0), *strides,
        channels, conv_kernel - 1, tokens, min(tokens, 16), width, pow2(conv_kernel - 1),
        num_warps=2 if tokens == 1 else 4, **pdl(x.device),
    )  # fmt: skip
