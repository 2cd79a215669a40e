"""HiP's sparse attention in Triton. The rows of a tile are (query, head of one KV head), so a key loads once.

A generated token's keys are cut into splits, whose size depends only on the config, and `_join_splits` adds them up.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.hip.config import Config
from modeling.hip.inputs import Cache, Scoring
from modeling.hip.kernels.reading import COLUMNS, bank_arguments, has_large_tiles, locate, padded, read, soft_capped
from modeling.hip.offload import Bank

LOG2E = tl.constexpr(1.4426950408889634)
SPLIT_KEYS = 256
MAX_SPLITS = 32


@triton.jit
def _attend_pruned(
    q, out, lse, keys, values, pages, bank_keys, bank_values, table, owners, blocks, masks,
    slopes, sinks, cos, sin, partner,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE: tl.constexpr,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, V_SIZE: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, SINK: tl.constexpr, CHUNK: tl.constexpr, KEEP: tl.constexpr,
    MASK: tl.constexpr, PARTS: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, WIDTH: tl.constexpr, V_WIDTH: tl.constexpr,
):  # fmt: skip
    """A key's `index` is its place among those that the block attends to."""
    block, kv_head, split = blocks + tl.program_id(0) // PARTS * COLUMNS, tl.program_id(1), tl.program_id(2)
    count, first_position, middle = tl.load(block + 1), tl.load(block + 2), tl.load(block + 5)
    first_row = tl.program_id(0) % PARTS * ROWS
    if first_row >= count * GROUP:
        return
    pages += tl.load(block + 3)
    masks += tl.load(block + 4).to(tl.int64) * MASK
    kept = tl.minimum(middle, KEEP)
    row, channel = first_row + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    number, head = tl.minimum(row // GROUP, count - 1), kv_head * GROUP + row % GROUP
    q_index = first_position - middle + kept + number
    total = first_position - middle + kept + tl.minimum((first_row + ROWS - 1) // GROUP + 1, count)
    out_row = (tl.load(block).to(tl.int64) + number) * (KV_HEADS * GROUP) + head

    query = tl.load(q + out_row[:, None] * SIZE + channel, channel < SIZE, 0.0)
    if cos is not None:  # rope(k).query = (k * cos).query - (k * sin).query[partner], so keys need no shuffle.
        partner_channel = tl.load(partner + channel, channel < SIZE, 0)
        other = tl.load(q + out_row[:, None] * SIZE + partner_channel, channel < SIZE, 0.0)
        q_cos = tl.load(cos + q_index[:, None] * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
        q_sin = tl.load(sin + q_index[:, None] * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
        crossed = (query * q_sin - other * q_cos).to(query.dtype)
        query = (query * q_cos + other * q_sin).to(query.dtype)
    acc = tl.zeros((ROWS, V_WIDTH), tl.float32)
    running_max, exp_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    if sinks is not None:
        logit = tl.maximum(tl.load(sinks + head).to(tl.float32) * LOG2E, running_max)
        running_max, exp_sum = tl.where(split == 0, logit, running_max), tl.where(split == 0, 1.0, exp_sum)

    for first in range(split * STEP, tl.minimum(split * STEP + STEP, total), KEYS):
        index = first + tl.arange(0, KEYS)
        stored = tl.minimum(index, total - 1)
        within = (stored - SINK).to(tl.uint32)
        selected = (stored >= SINK) & (stored < SINK + kept)
        position = tl.load(masks + within // CHUNK, selected, 0) + (within % CHUNK).to(tl.int32)
        position = tl.where(selected, position, tl.where(stored < SINK, stored, stored + middle - kept))
        page, offs, banked = locate(pages, position, table, owners, PAGE)
        k = read(keys, bank_keys, page, offs, banked, kv_head, K_STRIDES, KV_HEADS, SIZE, WIDTH).to(query.dtype)
        if cos is None:
            scores = tl.dot(query, tl.trans(k), input_precision="ieee")
        else:
            table_row = stored[:, None] * SIZE + channel
            scores = tl.dot(query, tl.trans(k * tl.load(cos + table_row, channel < SIZE, 0.0)), input_precision="ieee")
            k *= tl.load(sin + table_row, channel < SIZE, 0.0)
            scores = tl.dot(crossed, tl.trans(k), scores, input_precision="ieee")
        scores = scores * (SCALE * LOG2E) if CAP is None else soft_capped(scores * SCALE, CAP) * LOG2E
        if slopes is not None:
            distance = position[None, :] - (first_position + number)[:, None]
            scores += (tl.load(slopes + head) * LOG2E)[:, None] * distance
        scores = tl.where(index[None, :] <= q_index[:, None], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        v = read(values, bank_values, page, offs, banked, kv_head, V_STRIDES, KV_HEADS, V_SIZE, V_WIDTH)
        acc = tl.dot(weights.to(query.dtype), v.to(query.dtype), acc * rescale[:, None], input_precision="ieee")
        running_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)

    valid, v_channel, exp_sum = row < count * GROUP, tl.arange(0, V_WIDTH)[None, :], tl.maximum(exp_sum, 1e-30)
    if lse is not None:
        out_row = (tl.program_id(0).to(tl.int64) // PARTS * (KV_HEADS * GROUP) + head) * tl.num_programs(2) + split
        tl.store(lse + out_row, running_max + tl.log2(exp_sum), valid)
    written = valid[:, None] & (v_channel < V_SIZE)
    tl.store(out + out_row[:, None] * V_SIZE + v_channel, acc * (1 / exp_sum)[:, None], written)


@triton.jit
def _join_splits(
    parts, lse, out, blocks, SPLITS: tl.constexpr, SIZE: tl.constexpr, LANES: tl.constexpr, WIDTH: tl.constexpr
):
    block, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    split, channel = tl.arange(0, LANES), tl.arange(0, WIDTH)
    part_row = (block * heads + head) * SPLITS + split
    logs = tl.load(lse + part_row, split < SPLITS, float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    outputs = tl.load(parts + part_row[:, None] * SIZE + channel, (split < SPLITS)[:, None] & (channel < SIZE), 0.0)
    out += (tl.load(blocks + block * COLUMNS).to(tl.int64) * heads + head) * SIZE
    tl.store(out + channel, tl.sum(outputs * weights[:, None], 0) / tl.sum(weights), channel < SIZE)


def _tile(q: Tensor, rows: int, sizes: tuple[int, int], rotated: bool) -> tuple[int, int, int, int]:
    """The rows and keys of a tile, warps and stages. Narrow heads avoid Hopper's wgmma."""
    width, narrow = padded(max(sizes)), min(sizes) < 64
    if not has_large_tiles(q.device) or q.dtype.itemsize > 2:
        return 16, 32 if width * q.dtype.itemsize <= 256 else 16, 4, 1
    if rows <= 16 or narrow:
        return (16, 32, 2, 3) if narrow else (16, 64 if width <= 128 else 32, 4, 3)
    if width > 128:
        return min(padded(rows), 64), 32, 4, 2
    return min(padded(rows), 128), 64, 8 if rows > 64 else 4, 2 if rotated else 4


def attend(
    q: Tensor,
    cache: Cache,
    bank: Bank | None,
    blocks: Tensor,
    masks: Tensor,
    config: Config,
    scoring: Scoring,
    queries: int,
    out: Tensor,
) -> None:
    (_, page, kv_heads, size), (_, heads, v_size) = cache.keys.shape, out.shape
    group, max_keys = heads // kv_heads, config.most_attended
    chunk, keep, _ = config.stages[-1]
    rows, keys, warps, stages = _tile(q, queries * group, (size, v_size), bool(scoring.rope))
    step = max_keys if queries > 1 else triton.cdiv(max_keys, MAX_SPLITS * SPLIT_KEYS) * SPLIT_KEYS
    parts, splits = triton.cdiv(queries * group, rows), triton.cdiv(max_keys, step)
    results, lse = out, None
    if splits > 1:
        results = q.new_empty(len(blocks), heads, splits, v_size, dtype=torch.float32)
        lse = results.new_empty(len(blocks), heads, splits)
    _attend_pruned[len(blocks) * parts, kv_heads, splits](
        q, results, lse, *cache, *bank_arguments(bank), blocks, masks[:, config.mask_offsets[-2] :],
        scoring.slopes, scoring.sinks, *(scoring.rope or (None,) * 3),
        cache.keys.stride()[:3], cache.values.stride()[:3], page, kv_heads, group, size, v_size,
        scoring.scale, scoring.soft_cap, config.sink_tokens, chunk, keep, masks.stride(0), parts, step,
        rows, keys, padded(size), padded(v_size), num_warps=warps, num_stages=stages,
    )  # fmt: skip
    if splits > 1:
        _join_splits[len(blocks), heads](results, lse, out, blocks, splits, v_size, padded(splits), padded(v_size))
