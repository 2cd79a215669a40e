"""Qwen4's gated residual streams in Triton. See `reference.gated_residual`.

One token takes two kernels, which load their weights while the kernels before them still run. More tokens take the
linear layers' own GEMMs, with a kernel before them and one after.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.gated_residual import Mixer, Streams
from modeling.kernels.triton.launch import INTERPRETED, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear import linear

DOWN_TILE, UP_TILE = ((32, 4), (32, 4)) if INTERPRETED else ((4, 4), (4, 4))
"""The rows of a program for each stream, and its warps."""


@triton.jit
def _written(values, output, logits, token, stream, channel, STREAMS: tl.constexpr, SIZE: tl.constexpr):
    """One stream of a token with the last output added, rounded as it is stored, in float32."""
    x = tl.load(values + (token * STREAMS + stream) * SIZE + channel, channel < SIZE, 0.0)
    if output is not None:
        share = 2 * tl.sigmoid(tl.load(logits + token * STREAMS + stream).to(tl.float32) / STREAMS)
        added = share * tl.load(output + token * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + added).to(x.dtype)
    return x.to(tl.float32)


@triton.jit
def _sum_logits(parts, logits, STRIDE: tl.constexpr, STREAMS: tl.constexpr, BLOCK_S: tl.constexpr):
    """Each stream has left its part of a token's logits, STRIDE apart."""
    each = tl.arange(0, BLOCK_S)
    values = tl.load(parts + each[:, None] * STRIDE + each, (each < STREAMS)[:, None] & (each < STREAMS), 0.0)
    tl.store(logits + each, tl.sum(values, 0), each < STREAMS)


@triton.jit
def _write_and_norm(
    values, output, logits, norm_weight, inject, written, normed, parts,
    STREAMS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    SCALE: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One stream of one token. `normed` is multiplied by SCALE."""
    row, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = row % STREAMS * SIZE + channel, channel < SIZE
    gain = tl.load(norm_weight + offs, in_bounds, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
    pdl_wait(PDL, SHORT_KERNEL=True)
    x = _written(values, output, logits, row // STREAMS, row % STREAMS, channel, STREAMS, SIZE)
    if output is not None:
        tl.store(written + row * SIZE + channel, x, in_bounds)
    x *= tl.rsqrt(tl.sum(x * x) / SIZE + EPS) * gain
    tl.store(normed + row * SIZE + channel, x * SCALE, in_bounds)
    if inject is not None:
        each = tl.arange(0, BLOCK_S)
        tile = tl.load(inject + each[:, None] * (STREAMS * SIZE) + offs, (each < STREAMS)[:, None] & in_bounds, 0.0)
        tl.store(parts + row * STREAMS + each, tl.sum(tile.to(tl.float32) * x, 1), each < STREAMS)


@triton.jit
def _gated_sum(
    gates, normed, parts, out, logits, STREAMS: tl.constexpr, SIZE: tl.constexpr, SCALE: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL, SHORT_KERNEL=True)
    total = tl.zeros((BLOCK,), tl.float32)
    for stream in tl.static_range(STREAMS):
        offs = (token * STREAMS + stream) * SIZE + channel
        gate = tl.sigmoid(tl.load(gates + offs, channel < SIZE).to(tl.float32))
        total += gate * tl.load(normed + offs, channel < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + channel, total * SCALE, channel < SIZE)
    if parts is not None and tl.program_id(1) == 0:
        _sum_logits(parts + token * (STREAMS * STREAMS), logits + token * STREAMS, STREAMS, STREAMS, BLOCK_S)


@triton.jit
def _down(
    values, output, logits, norm_weight, down, inject, written, normed, partials,
    STREAMS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    RANK: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One stream's part of ROWS of the outputs [down | inject]. The first program also stores the stream."""
    stream, row = tl.program_id(1), tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    channel = tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = stream * SIZE + channel, channel < SIZE
    if tl.program_id(0) * ROWS < RANK:
        weight, index, count, first = down, row, RANK, 0
    else:
        weight, index, count, first = inject, row - tl.cdiv(RANK, ROWS) * ROWS, OUTPUTS - RANK, RANK
    rows = weight + index[:, None] * (STREAMS * SIZE) + offs
    tile = tl.load(rows, (index < count)[:, None] & in_bounds, 0.0, eviction_policy="evict_first")
    gain = tl.load(norm_weight + offs, in_bounds, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
    pdl_wait(PDL, SHORT_KERNEL=True)

    x = _written(values, output, logits, 0, stream, channel, STREAMS, SIZE)
    scale, total = tl.rsqrt(tl.sum(x * x) / SIZE + EPS), tl.sum(tile.to(tl.float32) * (x * gain), 1)
    tl.store(partials + stream * OUTPUTS + first + index, total * scale, index < count)
    if tl.program_id(0) == 0:
        tl.store(normed + offs, x * gain * scale, in_bounds)
        if output is not None:
            tl.store(written + offs, x, in_bounds)


@triton.jit
def _up(
    partials, up, normed, out, logits, STREAMS: tl.constexpr, SIZE: tl.constexpr,
    RANK: tl.constexpr, OUTPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK_R: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    """ROWS channels of the gated mean. The first program also sums the parts of the logits."""
    lane, rank = tl.arange(0, ROWS * BLOCK_S), tl.arange(0, BLOCK_R)[None, :]
    channel, stream = tl.program_id(0) * ROWS + lane // BLOCK_S, lane % BLOCK_S
    row, valid = stream * SIZE + channel, (channel < SIZE) & (stream < STREAMS)
    tile = tl.load(up + row[:, None] * RANK + rank, valid[:, None] & (rank < RANK), 0.0, eviction_policy="evict_first")
    pdl_wait(PDL, SHORT_KERNEL=True)

    x = tl.load(normed + row, valid, 0.0)
    low = tl.zeros((1, BLOCK_R), tl.float32)
    for part in tl.static_range(STREAMS):
        low += tl.load(partials + part * OUTPUTS + rank, rank < RANK, 0.0) / STREAMS
    gate = tl.sigmoid(tl.sum(tile.to(tl.float32) * (low * tl.sigmoid(low)), 1))
    channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(out + channel, tl.sum(tl.reshape(gate * x, (ROWS, BLOCK_S)), 1) / STREAMS, channel < SIZE)
    if logits is not None and tl.program_id(0) == 0:
        _sum_logits(partials + RANK, logits, OUTPUTS, STREAMS, BLOCK_S)


def _one_token(streams: Streams, mixer: Mixer, written: Tensor, mixed: Tensor, logits: Tensor | None) -> None:
    assert mixer.weights
    (_, count, size), (down, up, *inject), norm = written.shape, mixer.weights, mixer.norm
    rank, outputs, launch = len(down), len(down) + count * len(inject), pdl(written.device)
    normed, partials = (written.new_empty(count, width, dtype=torch.float32) for width in (size, outputs))
    rows, warps = DOWN_TILE
    _down[triton.cdiv(rank, rows) + triton.cdiv(outputs - rank, rows), count](
        *streams, norm.weight, down, *(inject or [down]), written, normed, partials, count, size, norm.eps, norm.offset,
        rank, outputs, rows, pow2(size), num_warps=warps * (1 + (size > 2048)), **launch,
    )  # fmt: skip
    rows, warps = UP_TILE
    _up[(triton.cdiv(size, rows),)](
        partials, up, normed, mixed, logits, count, size, rank, outputs, rows, pow2(count), pow2(rank),
        num_warps=warps, **launch,
    )  # fmt: skip


def read_streams(streams: Streams, mixer: Mixer) -> tuple[Tensor, Tensor, Tensor | None]:
    streams = Streams._make(None if x is None else x.contiguous() for x in streams)
    values, norm, weights = streams.values, mixer.norm, mixer.weights
    (tokens, count, size), launch = values.shape, pdl(values.device)
    written, mixed = values if streams.output is None else torch.empty_like(values), values.new_empty(tokens, size)
    inject = weights[2] if weights and mixer.inject else None
    logits = None if inject is None else values.new_empty(tokens, count, dtype=torch.float32)
    if tokens == 1 and weights:
        _one_token(streams, mixer, written, mixed, logits)
        return mixed, written, logits

    # With plain weights, dividing `normed` by the number of streams serves both the low-rank product and the mean.
    normed, scale = values.new_empty(tokens, count * size), 1 / count if weights else 1.0
    parts = None if logits is None else logits.new_empty(tokens, count, count)
    _write_and_norm[(tokens * count,)](
        *streams, norm.weight, inject, written, normed, parts, count, size, norm.eps, norm.offset, scale,
        pow2(count), pow2(size), **launch,
    )  # fmt: skip
    low = linear(normed, weights[0], activation=Activation("silu")) if weights else F.silu(mixer.down(normed) / count)
    _gated_sum[tokens, triton.cdiv(size, 1024)](
        mixer.up(low), normed, parts, mixed, logits, count, size, 1 / (count * scale), pow2(count),
        min(pow2(size), 1024), **launch,
    )  # fmt: skip
    return mixed, written, mixer.inject(normed) if mixer.inject and not weights else logits
