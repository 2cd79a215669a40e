"""Hyper-connections in Triton: the kernels that read a block's input from the residual streams, and write it back."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.hyper_connections import HCWeights
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2

FEW_TOKENS = 256
"""Up to this many tokens, the projection is cut into many short parts, to fill the GPU."""


@triton.jit(do_not_specialize=["tokens"])
def _project(
    streams, weight, products, squares, tokens,
    WIDTH: tl.constexpr, LOGITS: tl.constexpr, PART: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, BLOCK_L: tl.constexpr, PRECISION: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """One part of each token's products with the weight, and of its sum of squares."""
    token, logit = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK_L)
    product, square = tl.zeros((ROWS, BLOCK_L), tl.float32), tl.zeros((ROWS, COLUMNS), tl.float32)
    pdl_wait(PDL)
    for start in range(0, PART, COLUMNS):
        column = tl.program_id(1) * PART + start + tl.arange(0, COLUMNS)[None, :]
        x = tl.load(streams + token[:, None] * WIDTH + column, (token < tokens)[:, None] & (column < WIDTH), 0.0)
        w = tl.load(weight + logit[:, None] * WIDTH + column, (logit < LOGITS)[:, None] & (column < WIDTH), 0.0)
        x = x.to(tl.float32)
        product = tl.dot(x, tl.trans(w), product, input_precision=PRECISION)
        square += x * x
    offs = token * tl.num_programs(1) + tl.program_id(1)
    tl.store(products + offs[:, None] * BLOCK_L + logit, product, (token < tokens)[:, None])
    tl.store(squares + offs, tl.sum(square, 1), token < tokens)


@triton.jit
def _logits(
    products, base, scale, rms, index, valid, PARTS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_L: tl.constexpr
):
    part = tl.arange(0, BLOCK_P)[:, None]
    total = tl.sum(tl.load(products + part * BLOCK_L + index[None, :], (part < PARTS) & valid[None, :], 0.0), 0)
    return total * (tl.load(scale) / rms) + tl.load(base + index, valid, 0.0)


@triton.jit
def _read(
    streams, products, squares, base, scale, out, weights,
    NUM_STREAMS: tl.constexpr, HIDDEN: tl.constexpr, NORM_EPS: tl.constexpr, EPS: tl.constexpr,
    SINKHORN_ITERS: tl.constexpr, PARTS: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_L: tl.constexpr,
    BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The programs of a token each read some channels, and one more works out the weights to write with."""
    token, part = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_P)
    stream, pair = tl.arange(0, BLOCK_S), tl.arange(0, BLOCK_S * BLOCK_S)
    i, j = stream[:, None], stream[None, :]
    products += token * (PARTS * BLOCK_L)
    pdl_wait(PDL)
    rms = tl.sqrt(
        tl.sum(tl.load(squares + token * PARTS + part, part < PARTS, 0.0)) / (NUM_STREAMS * HIDDEN) + NORM_EPS
    )
    if tl.program_id(1) * BLOCK < HIDDEN:
        channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
        x = tl.load(streams + (token * NUM_STREAMS + i) * HIDDEN + channel, (i < NUM_STREAMS) & (channel < HIDDEN), 0.0)
        logits = _logits(products, base, scale, rms, stream, stream < NUM_STREAMS, PARTS, BLOCK_P, BLOCK_L)
        read_weights = tl.sigmoid(logits) + EPS
        tl.store(out + token * HIDDEN + channel, tl.sum(read_weights[:, None] * x.to(tl.float32), 0), channel < HIDDEN)
    elif SINKHORN_ITERS > 0:
        token_weights = weights + token * (NUM_STREAMS + NUM_STREAMS * NUM_STREAMS)
        valid = (i < NUM_STREAMS) & (j < NUM_STREAMS)
        gains = _logits(
            products, base, scale + 1, rms, NUM_STREAMS + stream, stream < NUM_STREAMS, PARTS, BLOCK_P, BLOCK_L
        )
        tl.store(token_weights + stream, 2 * tl.sigmoid(gains), stream < NUM_STREAMS)
        cell = (2 + pair // BLOCK_S) * NUM_STREAMS + pair % BLOCK_S
        mix = _logits(
            products, base, scale + 2, rms, cell, cell < (2 + NUM_STREAMS) * NUM_STREAMS, PARTS, BLOCK_P, BLOCK_L
        )
        mix = tl.where(j < NUM_STREAMS, tl.reshape(mix, (BLOCK_S, BLOCK_S)), float("-inf"))
        mix = tl.exp(mix - tl.max(mix, 1)[:, None])
        mix = tl.where(valid, mix / tl.sum(mix, 1)[:, None] + EPS, 0.0)
        mix /= tl.sum(mix, 0)[None, :] + EPS
        for _ in range(SINKHORN_ITERS - 1):
            mix /= tl.sum(mix, 1)[:, None] + EPS
            mix /= tl.sum(mix, 0)[None, :] + EPS
        tl.store(token_weights + (1 + i) * NUM_STREAMS + j, mix, valid)


def hc_pre(streams: Tensor, mixer: HCWeights) -> tuple[Tensor, Tensor | None]:
    streams = streams.contiguous()
    (tokens, count, hidden), (logits, width) = streams.shape, mixer.weight.shape
    rows, columns, max_parts = (16, 128, 32) if tokens <= FEW_TOKENS else (64, 64, 4)
    part = triton.cdiv(width, max_parts * columns) * columns
    parts, padded, channels = triton.cdiv(width, part), pow2(logits, 16), min(pow2(hidden), 512)
    products, squares = mixer.weight.new_empty(tokens, parts, padded), mixer.weight.new_empty(tokens, parts)
    _project[triton.cdiv(tokens, rows), parts](
        streams, mixer.weight, products, squares, tokens, width, logits, part, rows, columns, padded,
        "ieee" if streams.dtype == torch.float32 else None, **pdl(streams.device),
    )  # fmt: skip
    out = streams.new_empty(tokens, hidden)
    weights = products.new_empty(tokens, 1 + count, count) if mixer.rounds else None
    _read[tokens, triton.cdiv(hidden, channels) + bool(mixer.rounds)](
        streams, products, squares, mixer.base, mixer.scale, out, weights, count, hidden, *mixer[3:],
        parts, pow2(parts), padded, pow2(count), channels, num_warps=1, **pdl(streams.device),
    )  # fmt: skip
    return out, weights


@triton.jit
def _write(
    streams, y, weights, out,
    NUM_STREAMS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK_S: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, j = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_S)[:, None]
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights += token * (NUM_STREAMS + NUM_STREAMS * NUM_STREAMS) + j
    pdl_wait(PDL)
    new = tl.load(weights, j < NUM_STREAMS) * tl.load(y + token * HIDDEN + channel, channel < HIDDEN).to(tl.float32)
    for i in tl.static_range(NUM_STREAMS):
        old = tl.load(streams + (token * NUM_STREAMS + i) * HIDDEN + channel, channel < HIDDEN).to(tl.float32)
        new += tl.load(weights + (1 + i) * NUM_STREAMS, j < NUM_STREAMS) * old
    tl.store(out + (token * NUM_STREAMS + j) * HIDDEN + channel, new, (j < NUM_STREAMS) & (channel < HIDDEN))


def hc_post(streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    (tokens, count, hidden), out = streams.shape, streams.new_empty(streams.shape)
    channels = min(pow2(hidden), 1024)
    _write[tokens, triton.cdiv(hidden, channels)](
        streams.contiguous(), y.contiguous(), weights, out, count, hidden, pow2(count), channels, **pdl(y.device)
    )
    return out
