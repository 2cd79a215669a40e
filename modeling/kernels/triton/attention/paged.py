"""Paged attention over a list of work items. One kernel serves prefill, split-KV decode and shared prefixes.

An item is a run of query tokens against a range of one request's keys. The rows of its tile are (token, query head of
one KV head), so each key is loaded once for the whole group. An item either finishes its tokens or leaves a partial
result with its log-sum-exp, which `merge` joins.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.qkv_norm import QKNorm
from modeling.kernels.triton.attention.rotary import (
    Rotary,
    cos_sin,
    has_fast_cos_sin,
    join_pairs,
    load_gains,
    load_rotated,
)
from modeling.kernels.triton.fp8 import query_for_cache, widen, widen_pairs
from modeling.kernels.triton.launch import (
    INTERPRETED,
    LOG2E,
    gpu_info,
    pdl,
    pdl_beside,
    pdl_wait,
    pow2,
    row_major,
    tanh,
)

ITEM_FIELDS = ("token", "count", "position", "page_start", "key_start", "key_end", "split", "last")
"""The int32 columns of a work list. `split` is -1 for an item that finishes its tokens. A count of 0 is padding.

`last` is 1 for the decode item that holds the newest key of its tokens. It is BIDIRECTIONAL for an item whose tokens
see all keys up to `key_end`, though their sliding windows still start by their positions.
"""
BIDIRECTIONAL = 2
_BIDIRECTIONAL = tl.constexpr(BIDIRECTIONAL)
FIELDS = tl.constexpr(len(ITEM_FIELDS))
REQUEST_BOUNDS = (8, 16, 32, 192)
"""The batch sizes at which the decode tile changes."""


class Tile(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int
    invariant: bool = False
    """Whether a token's result must not depend on the item that holds it."""
    max_resident: int = 8

    @property
    def resident(self) -> int:
        """How many decode programs keep an SM busy."""
        return min(8 if self.warps < 4 or self.keys > 64 else 4, self.max_resident)


def choose_tile(
    group: int, head_dim: int, dtype: torch.dtype, device: torch.device, one_token: bool, requests: int = 1
) -> Tile:
    """Kernel settings by shape. Tiles shrink with the bytes of a key, to fit shared memory.

    Many requests are read fastest by many small programs. Few requests wait least for few wide ones. In between, all
    small programs would start at once and the longest finish alone, so wide ones run in turns, the longest first.

    Time any change in a whole step. Programs that fill an SM's shared memory shrink its L1 cache for all the
    kernels that PDL chains to them, and the GEMMs for up to 16 tokens are then a quarter slower.
    """
    key_bytes = pow2(head_dim, 16) * dtype.itemsize
    gpu = gpu_info(device)
    if dtype.itemsize > 2 or not (gpu.hopper or (gpu.ampere and key_bytes <= 256)):
        return Tile(pow2(group, 16 if one_token or key_bytes > 512 else 32), 32 if key_bytes <= 512 else 16, 4, 2)
    if key_bytes > 512:
        return Tile(pow2(group, 16), 32 if requests == 1 else 16, 4, 3) if one_token else Tile(64, 32, 8, 2)
    if not one_token:
        stages = min(gpu.shared_memory // (44 << 10), 5)  # Each has 32 KB of keys and values, beside the queries.
        return Tile(128, 64 if key_bytes <= 256 else 32, 8, stages)
    if requests == 1:
        return Tile(pow2(group, 16), 64, 4, 2)
    if group > 16 or key_bytes > 256:
        return Tile(pow2(group, 16), 64 if key_bytes <= 256 else 32, 4, 3)
    tiny, small, medium, large = REQUEST_BOUNDS
    if key_bytes < 256 or requests <= tiny:
        return Tile(16, 64, 2, 3)
    if requests <= small:
        return Tile(16, 32, 4, 3)
    return Tile(16, 128, 4, 3) if gpu.hopper and medium < requests <= large else Tile(16, 32, 1, 3)


def new_tokens_tile(requests: int) -> Tile:
    """The decode tile with `NewTokens`, on Hopper. It holds a block of keys in registers, so fewer programs fit."""
    return Tile(16, 64, 8, 1, max_resident=2) if requests == 1 else Tile(16, 64, 4, 2, max_resident=3)


def fp8_tile(tile: Tile, head_dim: int, dtype: torch.dtype, device: torch.device, requests: int) -> Tile:
    """The decode tile for an FP8 KV cache: smaller keys need more loads in flight."""
    if not gpu_info(device).hopper or head_dim != 128 or tile.rows > 16 or dtype.itemsize > 2:
        return tile
    return Tile(16, 64, 4, 3) if requests <= REQUEST_BOUNDS[2] else Tile(16, 32, 1, 5)


def invariant_tile(group: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> Tile:
    """One tile for prefill and decoding, so that both run the very same code."""
    if gpu_info(device).hopper and dtype.itemsize == 2 and head_dim in (64, 128) and group <= 64:
        return Tile(64, 64, 4, 3, True)
    return choose_tile(group, head_dim, torch.float32, device, one_token=False)._replace(invariant=True)


class BlockMask(NamedTuple):
    """The mask of a step in which every request has `size` tokens, for items that follow `positions`."""

    size: int
    causal: bool
    anchored: bool
    """Whether all tokens of a block have the window of its first."""


class Scoring(NamedTuple):
    """How dot products become weights. `slopes` and `sinks` are [heads]."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    block: BlockMask | None = None


class Partials(NamedTuple):
    """Split-KV results. Split s of token t is row spans[t, 0] + s, and spans[t, 1] counts the token's splits."""

    spans: Tensor
    outputs: Tensor
    lse: Tensor


class NewTokens(NamedTuple):
    """A decode step's keys and values before RoPE, for `attend` to do the work of `apply_rope_and_store` too.

    That saves a kernel. It takes heads of 32, 64 or 128 that RoPE covers, in the cache's dtype, and plain scores.
    """

    k: Tensor
    v: Tensor
    slots: Tensor
    rotary: Rotary
    norm: QKNorm | None


def new_partials(spans: Tensor, rows: int, heads: int, size: int) -> Partials:
    outputs = torch.empty(rows, heads, size, dtype=torch.float32, device=spans.device)
    return Partials(spans, outputs, outputs.new_empty(rows, heads))


@triton.jit
def inverse_or_zero(exp_sum):
    """One of an item's tokens may see no key of its split."""
    return tl.where(exp_sum == 0, 0.0, 1 / exp_sum)


@triton.jit
def _scan(
    acc, running_max, exp_sum, q, keys, values, pages, position, last_key, slope, start, end, key_end,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr, ALIBI: tl.constexpr,
    KEYS: tl.constexpr, MASKED: tl.constexpr, ALIGNED: tl.constexpr = False,
):  # fmt: skip
    """Fold keys [start, end) into an online softmax in base 2. Unless MASKED, every row sees every one of them.

    `running_max` is each row's largest score so far, and `exp_sum` the sum of its weights. ALIGNED blocks begin at
    multiples of KEYS, so a row meets the same blocks in whichever item it lies.
    """
    PAIRED: tl.constexpr = values.dtype.element_ty == tl.int16
    if PAIRED:
        acc, odd = tl.split(tl.reshape(acc, (acc.shape[0], acc.shape[1] // 2, 2)))
    channel, v_channel = tl.arange(0, q.shape[1])[None, :], tl.arange(0, acc.shape[1])[None, :]
    for first in range(start // KEYS * KEYS if ALIGNED else start, end, KEYS):
        key = first + tl.arange(0, KEYS)
        stored = key < key_end if MASKED else tl.full((KEYS,), True, tl.int1)
        if ALIGNED and WINDOW is not None:
            stored &= key >= start
        page, offs = tl.load(pages + key.to(tl.uint32) // PAGE, stored, 0).to(tl.int64), key.to(tl.uint32) % PAGE
        k_rows = (keys + page * K_STRIDES[0] + offs * K_STRIDES[1])[:, None]
        v_rows = (values + page * V_STRIDES[0] + offs * V_STRIDES[1])[:, None]
        k = widen(tl.load(k_rows + channel, stored[:, None] & (channel < DIM), 0.0), q.dtype)
        scores = tl.dot(q, tl.trans(k), input_precision="ieee")

        factor: tl.constexpr = LOG2E if CAP is not None or ALIBI else SCALE * LOG2E
        if CAP is not None:
            scores = CAP * tanh(scores * (SCALE / CAP))
        elif ALIBI:
            scores *= SCALE
        if ALIBI:
            scores += slope[:, None] * (key[None, :] - position[:, None]).to(tl.float32)
        if MASKED:
            visible = key[None, :] <= last_key[:, None]
            if WINDOW is not None:
                visible &= key[None, :] > position[:, None] - WINDOW
            scores = tl.where(visible, scores, float("-inf"))

        new_max = tl.maximum(running_max, tl.max(scores, 1) * factor)
        weights, rescale = tl.exp2(scores * factor - new_max[:, None]), tl.exp2(running_max - new_max)
        running_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)
        v = tl.load(v_rows + v_channel, stored[:, None] & (v_channel < V_DIM // (1 + PAIRED)), 0.0)
        if PAIRED:
            v, odd_v = widen_pairs(v, keys.dtype.element_ty)
            odd = tl.dot(weights.to(q.dtype), odd_v, odd * rescale[:, None])
        acc = tl.dot(weights.to(q.dtype), widen(v, q.dtype), acc * rescale[:, None], input_precision="ieee")
    if PAIRED:
        acc = tl.interleave(acc, odd)
    return acc, running_max, exp_sum


@triton.jit(do_not_specialize=["beside"])
def _attend(
    q, keys, values, out, items, pages, positions, slopes, sinks, spans, partial_outputs, partial_lse, q_stride,
    beside, k, v, slots, frequencies, q_weight, k_weight, k_stride, v_stride,
    MSCALE: tl.constexpr, ADJACENT: tl.constexpr, EPS: tl.constexpr, FAST: tl.constexpr,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    SCALE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    BLOCK: tl.constexpr, CAUSAL: tl.constexpr, ANCHORED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, EDGES: tl.constexpr,
    ALIGNED: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    item, kv_head = items + tl.program_id(0) // KV_HEADS * FIELDS, tl.program_id(0) % KV_HEADS
    first_token, count, first_position = tl.load(item), tl.load(item + 1), tl.load(item + 2)
    pages += tl.load(item + 3)
    key_start, key_end, split = tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)
    if positions is not None:
        first_position = tl.load(positions + first_token)
        anchor = first_position - first_token % BLOCK
        key_end = tl.where(tl.load(item + 7) == 1, first_position + count if CAUSAL else anchor + BLOCK, key_end)
        if WINDOW is not None:
            key_start = tl.maximum(key_start, (anchor if ANCHORED else first_position) + 1 - WINDOW)
    keys += kv_head.to(tl.int64) * K_STRIDES[2]
    values += kv_head.to(tl.int64) * V_STRIDES[2]
    if (count == 0) & (tl.program_id(0) > 0):  # One program's wait is enough, and the next kernel needs the room.
        return
    channel, v_channel = tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    if k is not None:  # Earlier steps stored the other keys, so their first block is loaded before the wait.
        first_split = tl.load(spans + 2 * first_token)
        has_new_key, slot = tl.load(item + 7) == 1, tl.load(slots + first_token).to(tl.int64)
        key_end -= has_new_key.to(tl.int32)
        first_keys = key_start + tl.arange(0, KEYS)
        stored = (first_keys < key_end) & (count > 0)
        page, in_page = tl.load(pages + first_keys // PAGE, stored, 0).to(tl.int64), first_keys % PAGE
        first_k = tl.load(
            (keys + page * K_STRIDES[0] + in_page * K_STRIDES[1])[:, None] + channel, stored[:, None], 0.0
        )
        first_v = tl.load(
            (values + page * V_STRIDES[0] + in_page * V_STRIDES[1])[:, None] + channel, stored[:, None], 0.0
        )
        cos, sin = cos_sin(first_token, positions, frequencies, None, None, DIM // 2, MSCALE, DIM // 2, FAST)
        q_gains = load_gains(q_weight, DIM // 2, ADJACENT, DIM // 2)
        k_gains = load_gains(k_weight, DIM // 2, ADJACENT, DIM // 2)
    pdl_beside(PDL, beside)
    if count == 0:
        return

    row = tl.arange(0, ROWS)
    token = (first_token + row // GROUP).to(tl.int64)
    head = kv_head * GROUP + row % GROUP
    position = first_position + row // GROUP
    valid, last_key = row // GROUP < count, tl.minimum(position, key_end - 1)
    if WINDOW is not None and positions is None:
        last_key = tl.where(tl.load(item + 7) == _BIDIRECTIONAL, key_end - 1, last_key)
    if not CAUSAL:
        last_key = tl.zeros_like(position) + key_end - 1
    if ANCHORED:
        position = tl.zeros_like(position) + anchor
    q += (token * q_stride + head * DIM)[:, None]
    ALIBI: tl.constexpr = slopes is not None
    slope = tl.load(slopes + head) if ALIBI else 0.0

    acc = tl.zeros((ROWS, BLOCK_V), tl.float32)
    running_max, exp_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if k is None:
        query = query_for_cache(tl.load(q + channel, valid[:, None] & (channel < DIM), 0.0), keys)
    else:  # The new key never leaves the registers. The softmax starts with it.
        one = tl.zeros((1, 1), tl.int64)
        k += one + first_token * k_stride + kv_head * DIM
        value = tl.load(v + first_token * v_stride + kv_head * DIM + channel)
        qa, qb = load_rotated(q, valid[:, None], cos, sin, DIM // 2, ADJACENT, DIM // 2, q_gains, EPS)
        ka, kb = load_rotated(k, one == 0, cos, sin, DIM // 2, ADJACENT, DIM // 2, k_gains, EPS)
        query, key = join_pairs(qa, qb, ADJACENT).to(value.dtype), join_pairs(ka, kb, ADJACENT).to(value.dtype)
        tl.store(keys + slot // PAGE * K_STRIDES[0] + slot % PAGE * K_STRIDES[1] + channel, key, has_new_key)
        tl.store(values + slot // PAGE * V_STRIDES[0] + slot % PAGE * V_STRIDES[1] + channel, value, has_new_key)
        score = tl.sum(query.to(tl.float32) * key.to(tl.float32), 1)
        score = tl.where(has_new_key, score * (SCALE * LOG2E), float("-inf"))
        scores = tl.dot(query, tl.trans(first_k), input_precision="ieee")
        scores = tl.where(stored[None, :], scores * (SCALE * LOG2E), float("-inf"))
        running_max = tl.maximum(running_max, tl.maximum(tl.max(scores, 1), score))
        weight, weights = tl.exp2(score - running_max), tl.exp2(scores - running_max[:, None])
        exp_sum = weight + tl.sum(weights, 1)
        acc = tl.dot(weights.to(value.dtype), first_v, weight[:, None] * value.to(tl.float32), input_precision="ieee")
        key_start += KEYS
    if EDGES:  # Mask only the blocks at the window's edge and on the diagonal.
        if WINDOW is not None:
            edge = tl.cdiv(tl.maximum(first_position + count - WINDOW - key_start, 0), KEYS) * KEYS + key_start
            acc, running_max, exp_sum = _scan(
                acc, running_max, exp_sum, query, keys, values, pages, position, last_key, slope, key_start, edge,
                key_end, K_STRIDES, V_STRIDES, PAGE, DIM, V_DIM, SCALE, WINDOW, CAP, ALIBI, KEYS, True,
            )  # fmt: skip
            key_start = edge
        diagonal = tl.maximum(tl.minimum(first_position + 1, key_end) - key_start, 0) // KEYS * KEYS + key_start
        acc, running_max, exp_sum = _scan(
            acc, running_max, exp_sum, query, keys, values, pages, position, last_key, slope, key_start, diagonal,
            key_end, K_STRIDES, V_STRIDES, PAGE, DIM, V_DIM, SCALE, WINDOW, CAP, ALIBI, KEYS, False,
        )  # fmt: skip
        key_start = diagonal
    acc, running_max, exp_sum = _scan(
        acc, running_max, exp_sum, query, keys, values, pages, position, last_key, slope, key_start, key_end, key_end,
        K_STRIDES, V_STRIDES, PAGE, DIM, V_DIM, SCALE, WINDOW, CAP, ALIBI, KEYS, True, ALIGNED,
    )  # fmt: skip

    written = valid[:, None] & (v_channel < V_DIM)
    if split >= 0:
        first_splits = tl.load(spans + 2 * token, valid, 0) if k is None else first_split
        offs = (first_splits + split).to(tl.int64) * (KV_HEADS * GROUP) + head
        tl.store(partial_outputs + offs[:, None] * V_DIM + v_channel, acc * inverse_or_zero(exp_sum)[:, None], written)
        tl.store(partial_lse + offs, running_max + tl.log2(exp_sum), valid)
        return
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2E - running_max)
    out += ((token * (KV_HEADS * GROUP) + head) * V_DIM)[:, None] + v_channel
    tl.store(out, acc * (1 / exp_sum)[:, None], written)


def _in_pairs(values: Tensor, q: Tensor, tile: Tile) -> Tensor:
    """FP8 values as int16, where that pays. The GPU transposes 16-bit tiles as it reads them, but bytes one by one."""
    if not (
        values.itemsize == 1 and q.itemsize == 2 and tile.rows == 16 and (INTERPRETED or gpu_info(q.device).hopper)
    ):
        return values
    even = all(n % 2 == 0 for n in (values.shape[-1], values.data_ptr(), *values.stride()[:3]))
    return values.view(torch.int16) if even and values.shape[-1] >= 32 else values


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    out: Tensor,
    items: Tensor,
    pages: Tensor,
    scoring: Scoring,
    tile: Tile,
    partials: Partials,
    positions: Tensor | None = None,
    new: NewTokens | None = None,
    beside: bool = False,
) -> None:
    """q, out: [tokens, heads, size]. keys, values: [pages, page size, KV heads, size], contiguous in the last axis.

    Decode items follow `positions`, so a list stays right while its requests grow. `beside` is as for `pdl_beside`.
    """
    q = row_major(q)
    (_, page, kv_heads, dim), v_dim = keys.shape, values.shape[-1]
    values = _in_pairs(values, q, tile)
    rope_and_store: tuple[Any, ...] = (None,) * 6 + (0, 0, None, None, None, None)
    if new:
        (q_weight, k_weight, eps), k, v = new.norm or (None,) * 3, row_major(new.k), row_major(new.v)
        rope_and_store = (
            k, v, new.slots, new.rotary.frequencies, q_weight, k_weight, k.stride(0), v.stride(0),
            new.rotary.mscale, new.rotary.adjacent, eps, has_fast_cos_sin(q),
        )  # fmt: skip
    _attend[(len(items) * kv_heads,)](
        q, keys, values, out, items, pages, positions, scoring.slopes, scoring.sinks, *partials, q.stride(0),
        int(beside), *rope_and_store,
        keys.stride()[:3], values.stride()[:3], page, kv_heads, q.shape[1] // kv_heads, dim, v_dim,
        scoring.scale, scoring.window, scoring.soft_cap, *(scoring.block or (1, True, False)),
        tile.rows, tile.keys, pow2(dim, 16), pow2(v_dim, 16), tile.rows > 16 and not tile.invariant, tile.invariant,
        num_warps=tile.warps, num_stages=tile.stages, **pdl(q.device),
    )  # fmt: skip


@triton.jit
def _merge(
    out, sinks, spans, outputs, lse,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0), tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    first, count = tl.load(spans + 2 * token), tl.load(spans + 2 * token + 1)
    pdl_wait(PDL, SHORT_KERNEL=True)
    if count == 0:
        return
    channel = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)
    acc = tl.zeros((BLOCK_HEADS, BLOCK), tl.float32)
    running_max, exp_sum = tl.full((BLOCK_HEADS,), -1e30, tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    for start in range(0, count, SPLITS):
        split = start + tl.arange(0, SPLITS)[None, :]
        offs, in_bounds = (first + split).to(tl.int64) * HEADS + head[:, None], split < count
        split_lse = tl.load(lse + offs, in_bounds, float("-inf"))
        output = tl.load(outputs + offs[:, :, None] * SIZE + channel, in_bounds[:, :, None] & (channel < SIZE), 0.0)
        new_max = tl.maximum(running_max, tl.max(split_lse, 1))
        weights, rescale = tl.exp2(split_lse - new_max[:, None]), tl.exp2(running_max - new_max)
        acc = acc * rescale[:, None] + tl.sum(output * weights[:, :, None], 1)
        running_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)
    if sinks is not None:
        exp_sum += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2E - running_max)
    rows = out + (token.to(tl.int64) * HEADS + head)[:, None] * SIZE
    tl.store(rows + channel, acc / exp_sum[:, None], (channel < SIZE)[None, :])


def merge(out: Tensor, partials: Partials, sinks: Tensor | None = None) -> None:
    """Combine the splits of each token by their log-sum-exps, which are in base 2."""
    _, heads, size = out.shape
    # A lone token has the most splits, which narrow programs read all at once.
    block_heads, channels = (1, 32) if len(partials.spans) == 1 else (math.gcd(heads, 4), pow2(size))
    splits = max(2048 // channels, 4) if len(partials.spans) <= REQUEST_BOUNDS[0] else 4  # Many have few each.
    _merge[len(partials.spans), heads // block_heads, triton.cdiv(size, channels)](
        out, sinks, *partials, heads, size, block_heads, splits, channels,
        num_warps=block_heads, **pdl(out.device),
    )  # fmt: skip
