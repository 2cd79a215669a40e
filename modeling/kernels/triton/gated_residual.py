"""Qwen4's gated residual streams in Triton. See `reference.gated_residual`.

One token takes two kernels, which load their weights while the kernels before them still run. More tokens take the
linear layers' own GEMMs, with a kernel before them and one after.
"""

import math

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.gated_residual import Mixer, Streams
from modeling.kernels.triton.launch import INTERPRETED, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear import linear

DOWN_WEIGHTS, DOWN_WARPS = 1 << 15, 8
"""The weights and the warps of a program of `_mixer_down`."""
UP_TILE = (32, 4) if INTERPRETED else (8, 4)
"""The channels and the warps of a program of `_mixer_up`."""


@triton.jit
def _written(values, output, logits, token, stream, channel, STREAMS: tl.constexpr, SIZE: tl.constexpr):
    """Streams of a token with the last output added, rounded as they are stored, in float32."""
    x = tl.load(values + (token * STREAMS + stream) * SIZE + channel, (stream < STREAMS) & (channel < SIZE), 0.0)
    if output is not None:
        share = 2 * tl.sigmoid(
            tl.load(logits + token * STREAMS + stream, stream < STREAMS, -1e4).to(tl.float32) / STREAMS
        )
        added = share * tl.load(output + token * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
        x = (x.to(tl.float32) + added).to(x.dtype)
    return x.to(tl.float32)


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
        each = tl.arange(0, BLOCK_S)
        is_part = (each < STREAMS)[:, None] & (each < STREAMS)
        by_stream = tl.load(parts + (token * STREAMS + each[:, None]) * STREAMS + each, is_part, 0.0)
        tl.store(logits + token * STREAMS + each, tl.sum(by_stream, 0), each < STREAMS)


@triton.jit
def _mixer_down(
    values, output, logits, norm_weight, down, inject, written, normed, low, new_logits,
    STREAMS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    RANK: tl.constexpr, ROWS: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """ROWS of the low-rank outputs, or in the last programs, of the logits. The first also stores the streams."""
    stream, channel = tl.arange(0, BLOCK_S)[:, None], tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = stream * SIZE + channel, (stream < STREAMS) & (channel < SIZE)
    first = tl.program_id(0) * ROWS
    is_low = first < RANK
    weight, row = (
        down if is_low else inject,
        tl.where(is_low, first, first - tl.cdiv(RANK, ROWS) * ROWS) + tl.arange(0, ROWS),
    )
    is_row = row < tl.where(is_low, RANK, STREAMS)
    rows = weight + row[:, None, None] * (STREAMS * SIZE) + offs[None]
    tile = tl.load(rows, is_row[:, None, None] & in_bounds[None], 0.0, eviction_policy="evict_first")
    gain = tl.load(norm_weight + offs, in_bounds, 0.0)
    pdl_wait(PDL, SHORT_KERNEL=True)

    x = _written(values, output, logits, 0, stream, channel, STREAMS, SIZE)
    if output is not None:
        tl.store(written + offs, x, in_bounds & (first == 0))
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None] * (gain.to(tl.float32) + NORM_WEIGHT_OFFSET)
    tl.store(normed + offs, x, in_bounds & (first == 0))
    total = tl.sum(tl.sum(tile.to(tl.float32) * x[None], 1), 1)
    tl.store(low + row, total / STREAMS * tl.sigmoid(total / STREAMS), is_row & is_low)
    if new_logits is not None:
        tl.store(new_logits + row, total, is_row & ~is_low)


@triton.jit
def _mixer_up(
    low, up, normed, out, STREAMS: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr,
    ROWS: tl.constexpr, BLOCK_S: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """ROWS channels of the gated mean. A row is read in short pieces, so that few threads have to sum it."""
    lane, column = tl.arange(0, ROWS * BLOCK_S), tl.arange(0, COLUMNS)[None, :]
    channel, stream = tl.program_id(0) * ROWS + lane // BLOCK_S, lane % BLOCK_S
    row, valid = stream * SIZE + channel, (channel < SIZE) & (stream < STREAMS)
    tiles = ()
    for start in tl.static_range(0, RANK, COLUMNS):
        at, in_bounds = up + row[:, None] * RANK + start + column, valid[:, None] & (start + column < RANK)
        tiles += (tl.load(at, in_bounds, 0.0, eviction_policy="evict_first"),)
    pdl_wait(PDL, SHORT_KERNEL=True)

    x, total = tl.load(normed + row, valid, 0.0).to(tl.float32), tl.zeros((ROWS * BLOCK_S, COLUMNS), tl.float32)
    for piece in tl.static_range(len(tiles)):
        at = piece * COLUMNS + column + 0 * lane[:, None]
        total += tiles[piece].to(tl.float32) * tl.load(low + at, at < RANK, 0.0).to(tl.float32)
    gated = tl.reshape(tl.sigmoid(tl.sum(total, 1)) * x, (ROWS, BLOCK_S))
    channel = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    tl.store(out + channel, tl.sum(gated, 1) / STREAMS, channel < SIZE)


def _one_token(streams: Streams, mixer: Mixer, written: Tensor, mixed: Tensor, logits: Tensor | None) -> None:
    assert mixer.weights
    (_, count, size), (down, up, *inject), norm = written.shape, mixer.weights, mixer.norm
    rank, launch, blocks = len(down), pdl(written.device), (pow2(count), pow2(size))
    normed, low = torch.empty_like(written), written.new_empty(rank)
    rows = min(max(DOWN_WEIGHTS // math.prod(blocks), 1), pow2(rank))
    _mixer_down[(triton.cdiv(rank, rows) + triton.cdiv(count * len(inject), rows),)](
        *streams, norm.weight, down, *(inject or [down]), written, normed, low, logits, count, size, norm.eps,
        norm.offset, rank, rows, *blocks, num_warps=DOWN_WARPS * (1 + (size > 2048)), **launch,
    )  # fmt: skip
    rows, warps = UP_TILE
    _mixer_up[(triton.cdiv(size, rows),)](
        low, up, normed, mixed, count, size, rank, rows, pow2(count), min(pow2(rank), 64), num_warps=warps, **launch
    )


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
