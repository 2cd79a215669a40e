"""MLA in its absorbed form: the KV cache write, the products with the expansion, and the attention itself.

The attention takes the work items of `paged`. The rows of a tile are (token, head), and one load of a latent
serves all of them, as key and as value.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.attention.paged import FIELDS, Partials, inverse_or_zero
from modeling.kernels.triton.attention.prefill import gluon_works
from modeling.kernels.triton.attention.rotary import Rotary
from modeling.kernels.triton.fp8 import narrow, query_for_cache, widen
from modeling.kernels.triton.launch import LOG2E, gpu_info, pdl, pdl_wait, pow2, row_major

FEW_TOKENS = 16


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    resident: int
    """How many programs an SM runs at once."""


PIPELINED = Tile(64, 64, 8, 2, 1)
"""The tile of `hopper_mla`."""


def choose_tile(rank: int, rotary: int, dtype: torch.dtype, device: torch.device, fp8: bool = False) -> Tile:
    if dtype.itemsize > 2:
        return Tile(16, 16, 4, 1, 2)
    if not gpu_info(device).hopper:
        return Tile(16, 32, 4, 2, 2)
    if (rank, rotary, fp8) == (512, 64, False) and gluon_works(device):
        return PIPELINED
    return Tile(16, 64, 4, 3, 1)


@triton.jit
def _write(
    q, latent, key, q_rope, latents, positions, slots, frequencies, q_stride, latent_stride, key_stride,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, RANK: tl.constexpr,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, ADJACENT: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK_P: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H)[:, None]
    slot = tl.load(slots + token).to(tl.int64)
    entry = latents + slot // PAGE * STRIDES[0] + slot % PAGE * STRIDES[1]
    i = tl.arange(0, 2 * BLOCK_P)
    in_bounds = i < 2 * PAIRS
    if ADJACENT:
        pair, partner = i // 2, i ^ 1
    else:
        pair, partner = i % PAIRS, (i + PAIRS) % (2 * PAIRS)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pair, in_bounds, 0.0)
    cos, sin = tl.cos(angle) * MSCALE, tl.sin(angle) * tl.where(i < partner, -MSCALE, MSCALE)
    pdl_wait(PDL)

    channel, valid = tl.arange(0, BLOCK_R), (head < HEADS) & in_bounds[None, :]
    q += token * q_stride + head * DIM + (DIM - 2 * PAIRS)
    key += token * key_stride
    new_q = tl.load(q + i[None, :], valid) * cos[None, :] + tl.load(q + partner[None, :], valid) * sin[None, :]
    new_key = tl.load(key + i, in_bounds) * cos + tl.load(key + partner, in_bounds) * sin
    new_latent = tl.load(latent + token * latent_stride + channel, channel < RANK)
    tl.store(entry + channel, narrow(new_latent, latents.dtype.element_ty), channel < RANK)
    tl.store(entry + RANK + i, narrow(new_key, latents.dtype.element_ty), in_bounds)
    tl.store(q_rope + (token * HEADS + head) * (2 * PAIRS) + i[None, :], new_q, valid)


def write(
    q: Tensor, latent: Tensor, key: Tensor, latents: Tensor, positions: Tensor, slots: Tensor, rotary: Rotary
) -> Tensor:
    """Store [latent | rotated key] at `slots` of `latents`, and return the last channels of `q`, rotated."""
    q, latent, key = row_major(q), row_major(latent), row_major(key)
    tokens, heads, dim = q.shape
    rank, pairs = latent.shape[1], len(rotary.frequencies)
    q_rope = q.new_empty(tokens, heads, 2 * pairs)
    _write[(tokens,)](
        q, latent, key, q_rope, latents, positions, slots, rotary.frequencies,
        q.stride(0), latent.stride(0), key.stride(0), latents.stride()[:2], latents.shape[1], heads, dim, rank,
        pairs, rotary.mscale, rotary.adjacent, pow2(heads), pow2(rank), pow2(pairs), **pdl(q.device),
    )  # fmt: skip
    return q_rope


@triton.jit(do_not_specialize=["tokens"])
def _per_head(
    x, weight, out, tokens, X_STRIDES: tl.constexpr, W_STRIDES: tl.constexpr,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_I: tl.constexpr, BLOCK_O: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    head, output = tl.program_id(2), (tl.program_id(1) * BLOCK_O + tl.arange(0, BLOCK_O))[None, :]
    token, channel = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None], tl.arange(0, BLOCK_I)
    weight += head * W_STRIDES[0] + channel[:, None] * W_STRIDES[1] + output * W_STRIDES[2]
    tile = tl.load(weight, (channel < INPUTS)[:, None] & (output < OUTPUTS), 0.0)
    pdl_wait(PDL)
    x += token * X_STRIDES[0] + head * X_STRIDES[1] + channel[None, :] * X_STRIDES[2]
    y = tl.dot(tl.load(x, (token < tokens) & (channel < INPUTS)[None, :], 0.0), tile, input_precision="ieee")
    tl.store(out + (token * HEADS + head) * OUTPUTS + output, y, (token < tokens) & (output < OUTPUTS))


def per_head(x: Tensor, weight: Tensor, invariant: bool = False) -> Tensor:
    """x [tokens, heads, in] times weight [heads, in, out], each head by itself."""
    tokens, (heads, inputs, outputs) = len(x), weight.shape
    out = x.new_empty(tokens, heads, outputs)
    if tokens > FEW_TOKENS and not invariant:
        torch.bmm(x.transpose(0, 1), weight, out=out.transpose(0, 1))
        return out
    block_heads = max(min(8192 // pow2(inputs), pow2(outputs)), 16)
    _per_head[triton.cdiv(tokens, FEW_TOKENS), triton.cdiv(outputs, block_heads), heads](
        x, weight, out, tokens, x.stride(), weight.stride(), heads, inputs, outputs,
        FEW_TOKENS, pow2(inputs, 16), block_heads, **pdl(x.device),
    )  # fmt: skip
    return out


@triton.jit
def _attend(
    q, q_rope, latents, out, items, pages, positions, spans, partial_outputs, partial_lse,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    SCALE: tl.constexpr, PROGRAMS: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_R: tl.constexpr, BLOCK_T: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item = items + tl.program_id(0) // PROGRAMS * FIELDS
    first_token, count, first_position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    pages += tl.load(item + 3)
    key_start, key_end, split = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    if positions is not None:
        first_position = tl.load(positions + first_token)
        key_end = tl.where(tl.load(item + 7) == 1, first_position + count, key_end)
    pdl_wait(PDL)
    if count == 0:
        return

    row = tl.program_id(0) % PROGRAMS * ROWS + tl.arange(0, ROWS)
    valid, last_key = row < count * HEADS, tl.minimum(first_position + row // HEADS, key_end - 1)
    offs = first_token.to(tl.int64) * HEADS + row
    channel, rope_channel = tl.arange(0, BLOCK_R)[None, :], tl.arange(0, BLOCK_T)[None, :]
    in_latent, in_rotary = (channel < RANK) | (RANK == BLOCK_R), (rope_channel < ROTARY) | (ROTARY == BLOCK_T)
    query = tl.load(q + offs[:, None] * RANK + channel, valid[:, None] & in_latent, 0.0)
    rope_query = tl.load(q_rope + offs[:, None] * ROTARY + rope_channel, valid[:, None] & in_rotary, 0.0)
    query, rope_query = query_for_cache(query, latents), query_for_cache(rope_query, latents)

    acc = tl.zeros((ROWS, BLOCK_R), tl.float32)
    running_max, exp_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    # Keys past the end repeat the last one, so nothing unwritten is read. Page numbers are loaded a step ahead.
    step = tl.arange(0, KEYS)
    page = tl.load(pages + tl.minimum(key_start + step, key_end - 1) // PAGE)
    for first in range(key_start, key_end, KEYS):
        key = first + step
        entries = (latents + page.to(tl.int64) * STRIDES[0] + tl.minimum(key, key_end - 1) % PAGE * STRIDES[1])[:, None]
        latent = widen(tl.load(entries + channel, in_latent, 0.0), query.dtype)
        rotary_key = widen(tl.load(entries + RANK + rope_channel, in_rotary, 0.0), query.dtype)
        page = tl.load(pages + tl.minimum(key + KEYS, key_end - 1) // PAGE)

        scores = tl.dot(rope_query, tl.trans(rotary_key), input_precision="ieee")
        scores = tl.dot(query, tl.trans(latent), scores, input_precision="ieee")
        scores = tl.where(key[None, :] <= last_key[:, None], scores * (SCALE * LOG2E), float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)
        acc = tl.dot(weights.to(query.dtype), latent, acc * rescale[:, None], input_precision="ieee")

    acc *= inverse_or_zero(exp_sum)[:, None]
    if split >= 0:
        offs = (tl.load(spans + 2 * (first_token + row // HEADS), valid, 0) + split).to(tl.int64) * HEADS + row % HEADS
        tl.store(partial_outputs + offs[:, None] * RANK + channel, acc, valid[:, None] & in_latent)
        tl.store(partial_lse + offs, running_max + tl.log2(exp_sum), valid)
    else:
        tl.store(out + offs[:, None] * RANK + channel, acc, valid[:, None] & in_latent)


def attend(
    q: Tensor,
    q_rope: Tensor,
    latents: Tensor,
    out: Tensor,
    items: Tensor,
    pages: Tensor,
    scale: float,
    tile: Tile,
    partials: Partials,
    positions: Tensor | None = None,
) -> None:
    """q, out: [tokens, heads, rank]. q_rope: [tokens, heads, rope]. latents: [pages, page size, rank + rope].

    An item has one token, or at most as many as fit in the tile's rows. Decode items follow `positions`.
    """
    (_, heads, rank), rotary = q.shape, q_rope.shape[-1]
    programs = triton.cdiv(heads, tile.rows)
    grid = (len(items) * programs,)
    launch = {"num_warps": tile.warps, **pdl(q.device)}
    arguments = (
        q.contiguous(), q_rope.contiguous(), latents, out, items, pages, positions, *partials,
        latents.stride()[:2], latents.shape[1], heads, rank, rotary, scale, programs, tile.rows, tile.keys,
    )  # fmt: skip
    if tile == PIPELINED:
        from modeling.kernels.triton.attention.hopper_mla import attend_pipelined

        attend_pipelined[grid](*arguments, **launch)
    else:
        _attend[grid](*arguments, pow2(rank, 16), pow2(rotary, 16), num_stages=tile.stages, **launch)
