"""LoRA for a batch of tokens, each with its own adapter.

In a CUDA graph the product with A runs beside the base layer's, on another stream. One kernel then multiplies by B, and
applies the layer's activation and residual.
"""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.lora import SPAN_OUTPUTS, LoRAWeights, TokenAdapters
from modeling.kernels.triton.activation import NO_ACTIVATION, apply, apply_gated
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2

FEW_TOKENS = 256
"""Up to so many tokens, a kernel takes the time of its latency, and leaves room for another beside it."""
BLOCK_OUTPUTS = SPAN_OUTPUTS


@triton.jit
def _changed(y, product, dora_scale, shift, at, table_at, in_bounds):
    out = tl.load(y + at, in_bounds, 0.0).to(tl.float32) + product
    if dora_scale is not None:
        out = out * tl.load(dora_scale + table_at, in_bounds, 0.0) + tl.load(shift + table_at, in_bounds, 0.0)
    return out


@triton.jit
def _store(
    y, product, second, dora_scale, shift, residual, out, token, adapter, output, in_bounds, N: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = 2 * N if GATED else N
    at, table_at = token * WIDTH + output, token * 0 + adapter * WIDTH + output
    result = _changed(y, product, dora_scale, shift, at, table_at, in_bounds)
    if GATED:
        second = _changed(y, second, dora_scale, shift, at + N, table_at + N, in_bounds)
        result = apply_gated(result, second, ACTIVATION, CLAMP, UP_BIAS)
    else:
        result = apply(result, ACTIVATION)
    if residual is not None:
        result += tl.load(residual + token * N + output, in_bounds).to(tl.float32)
    tl.store(out + token * N + output, result, in_bounds)


@triton.jit(do_not_specialize=["tokens", "rank_eighths"])
def _expand_by_adapter(
    y, shrunk, up, dora_scale, shift, indices, starts, residual, out, tokens, rank_eighths, N: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr, spans,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program serves one adapter's tokens among TOKENS, 16 at a time. It loads its B before the base is done."""
    total_rank, adapter = 8 * rank_eighths, tl.program_id(2)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    candidate = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)
    if indices is None:
        matches, first, end = (candidate < tokens).to(tl.int32), 0, total_rank
    else:
        matches = (tl.load(indices + candidate, candidate < tokens, -1) == adapter).to(tl.int32)
        first, end = tl.load(starts + adapter) // 8 * 8, tl.load(starts + adapter + 1) // 8 * 8
    second_first, second_end = first, end
    if spans is not None:
        spans += 2 * (adapter * tl.num_programs(0) * (1 + GATED) + tl.program_id(0))
        first, end = tl.load(spans) // 8 * 8, tl.load(spans + 1) // 8 * 8
        if GATED:
            spans += 2 * tl.num_programs(0)
            second_first, second_end = tl.load(spans) // 8 * 8, tl.load(spans + 1) // 8 * 8
    count, so_far = tl.sum(matches), tl.cumsum(matches, 0)
    rank, second_rank = first + tl.arange(0, RANKS), second_first + tl.arange(0, RANKS)
    rows, present = up + output.to(tl.int64) * total_rank, (output < N) & (count > 0)
    tile = tl.load(rows + rank[:, None], present & (rank[:, None] < end), 0.0)
    if GATED:
        second_tile = tl.load(
            rows + N * total_rank + second_rank[:, None], present & (second_rank[:, None] < second_end), 0.0
        )
    pdl_wait(PDL, SHORT_KERNEL=True)

    for start in tl.range(0, count, 16, num_stages=1):
        nth = start + tl.arange(0, 16)[:, None]
        if indices is None:
            token = tl.program_id(1) * TOKENS + nth
        else:
            token = tl.program_id(1) * TOKENS + tl.sum((so_far[None, :] <= nth).to(tl.int32), 1)[:, None]
        of_token = shrunk + token * total_rank
        values = tl.load(of_token + rank[None, :], (nth < count) & (rank[None, :] < end), 0.0)
        product = tl.dot(values, tile, input_precision="ieee")
        if GATED:
            values = tl.load(of_token + second_rank[None, :], (nth < count) & (second_rank[None, :] < second_end), 0.0)
        second = tl.dot(values, second_tile, input_precision="ieee") if GATED else 0.0
        _store(
            y, product, second, dora_scale, shift, residual, out, token, adapter, output, (nth < count) & (output < N),
            N, ACTIVATION, GATED, CLAMP, UP_BIAS,
        )  # fmt: skip


@triton.jit(do_not_specialize=["tokens", "rank_eighths"])
def _expand_by_tokens(
    y, shrunk, up, dora_scale, shift, indices, starts, residual, out, tokens, rank_eighths, N: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    TOKENS: tl.constexpr, OUTPUTS: tl.constexpr, RANKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A program goes through the ranks of all the adapters that its tokens have. In a prefill that is mostly one."""
    total_rank = 8 * rank_eighths
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    token = (tl.program_id(1) * TOKENS + tl.arange(0, TOKENS)[:, None]).to(tl.int64)
    if indices is None:
        adapter, first, end, least, most = 0, 0, total_rank, 0, total_rank
    else:
        adapter = tl.load(indices + token, token < tokens, 0)
        first, end = tl.load(starts + adapter) // 8 * 8, tl.load(starts + adapter + 1) // 8 * 8
        least = tl.min(tl.where(end > first, first, total_rank)) // 8 * 8
        most = tl.max(tl.where(end > first, end, 0)) // 8 * 8
    pdl_wait(PDL)

    product, second = tl.zeros((TOKENS, OUTPUTS), tl.float32), tl.zeros((TOKENS, OUTPUTS), tl.float32)
    for start in range(least, most, RANKS):
        rank = tl.multiple_of(start, 8) + tl.arange(0, RANKS)
        own = (token < tokens) & (rank[None, :] >= first) & (rank[None, :] < end)
        values = tl.load(shrunk + token * total_rank + rank[None, :], own, 0.0)
        rows, present = up + output.to(tl.int64) * total_rank + rank[:, None], (output < N) & (rank[:, None] < most)
        product = tl.dot(values, tl.load(rows, present, 0.0), product, input_precision="ieee")
        if GATED:
            second = tl.dot(values, tl.load(rows + N * total_rank, present, 0.0), second, input_precision="ieee")
    _store(
        y, product, second, dora_scale, shift, residual, out, token, adapter, output, (token < tokens) & (output < N),
        N, ACTIVATION, GATED, CLAMP, UP_BIAS,
    )  # fmt: skip


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """A step runs once before it is captured, so cuBLAS gets this stream's workspace outside any graph."""
    with torch.cuda.stream(stream := torch.cuda.Stream(device)):
        square = torch.ones(16, 16, dtype=torch.float16, device=device)
        F.linear(square, square)
    return stream


def _both_products(base: Callable[[Tensor], Tensor], x: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
    side = _side_stream(x.device) if x.is_cuda and len(x) <= FEW_TOKENS else None
    if not (side and torch.cuda.is_current_stream_capturing()):
        shrunk = F.linear(x, down)
        return base(x), shrunk
    shrunk, main = x.new_empty(len(x), len(down)), torch.cuda.current_stream()
    side.wait_stream(main)
    try:
        with torch.cuda.stream(side):
            torch.mm(x, down.T, out=shrunk)
        return base(x), shrunk
    finally:  # A capture cannot end while a stream is forked.
        main.wait_stream(side)


def lora_linear(
    base: Callable[[Tensor], Tensor],
    x: Tensor,
    change: LoRAWeights,
    adapters: TokenAdapters | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    y, shrunk = _both_products(base, x, change.down)
    tokens, outputs = len(x), y.shape[1] // (2 if activation is not None and activation.gated else 1)
    indices, starts, max_rank, spans = adapters or (None, None, len(change.down), None)
    out, ranks = y.new_empty(tokens, outputs), pow2(max_rank, 16)
    arguments = (
        y.contiguous(), shrunk, change.up, change.dora_scale, change.shift, indices, starts,
        None if residual is None else residual.contiguous(), out, tokens, len(change.down) // 8, outputs,
        *(activation or NO_ACTIVATION),
    )  # fmt: skip
    blocks, launch = triton.cdiv(outputs, BLOCK_OUTPUTS), pdl(x.device)
    aligned = outputs == y.shape[1] or outputs % BLOCK_OUTPUTS == 0
    bounds, widest = (spans.bounds, pow2(spans.widest, 16)) if spans and aligned else (None, ranks)
    if tokens <= FEW_TOKENS and widest * x.itemsize <= 256:
        size, count = (64, len(adapters.starts) - 1) if adapters else (16, 1)
        _expand_by_adapter[blocks, triton.cdiv(tokens, size), count](
            *arguments, bounds, size, BLOCK_OUTPUTS, widest, **launch
        )
    else:
        ranks = min(ranks, 128 // x.itemsize)
        _expand_by_tokens[blocks, triton.cdiv(tokens, 64)](*arguments, 64, BLOCK_OUTPUTS, ranks, num_stages=2, **launch)
    return out
