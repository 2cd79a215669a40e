"""Double Sparsity in Triton: the label cache, top-k selection, and attention over the selected tokens.

Labels are narrow, so a program reads those of several KV heads as one row and multiplies them by a block-diagonal
matrix of queries.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.double_sparsity import ANCHORS, Queries
from modeling.kernels.triton.attention.paged import merge, new_partials
from modeling.kernels.triton.fp8 import narrow, query_for_cache, widen
from modeling.kernels.triton.launch import LOG2E, gpu_info, pdl, pdl_wait, pow2, row_major, tanh
from modeling.kernels.triton.sparse.indexer import as_rank
from modeling.kernels.triton.sparse.top_k import top_k_indices


@triton.jit
def _store_labels(
    keys, labels, channels, slots,
    K_STRIDES: tl.constexpr, L_STRIDES: tl.constexpr, PAGE: tl.constexpr, COUNT: tl.constexpr,
    LABEL_CHANNELS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    slot, entry = tl.load(slots + tl.program_id(0)).to(tl.int64), tl.arange(0, BLOCK)
    channel, kv_head = tl.load(channels + entry, entry < COUNT, 0), (entry // LABEL_CHANNELS).to(tl.int64)
    keys += slot // PAGE * K_STRIDES[0] + slot % PAGE * K_STRIDES[1]
    labels += slot // PAGE * L_STRIDES[0] + slot % PAGE * L_STRIDES[1]
    pdl_wait(PDL)
    label = narrow(tl.load(keys + kv_head * K_STRIDES[2] + channel, entry < COUNT), labels.dtype.element_ty)
    tl.store(labels + kv_head * L_STRIDES[2] + entry % LABEL_CHANNELS, label, entry < COUNT)


def store_labels(keys: Tensor, labels: Tensor, channels: Tensor, slots: Tensor) -> None:
    _store_labels[(len(slots),)](
        keys, labels, channels, slots, keys.stride()[:3], labels.stride()[:3], keys.shape[1],
        channels.numel(), channels.shape[1], pow2(channels.numel()), **pdl(keys.device),
    )  # fmt: skip


@triton.jit
def _scored(dots, slope, distance, SCALE: tl.constexpr, CAP: tl.constexpr):
    scores = dots * SCALE if CAP is None else CAP * tanh(dots * (SCALE / CAP))
    if slope is not None:
        scores -= slope * distance
    return scores


@triton.jit
def _label_scores(
    labels, in_bounds, query, slope, pages, position, length,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    page, offs = tl.load(pages + position.to(tl.uint32) // PAGE).to(tl.int64), position.to(tl.uint32) % PAGE
    seen = widen(tl.load(labels + (page * STRIDES[0] + offs * STRIDES[1])[:, None], in_bounds, 0.0), query.dtype)
    return _scored(tl.dot(seen, query, input_precision="ieee"), slope, (length - 1 - position)[:, None], SCALE, CAP)


@triton.jit
def _rank_tokens(
    q, labels, channels, listed, pages, slopes, ranks, q_stride, width,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr,
    LABEL_CHANNELS: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr, TOP_K: tl.constexpr, ANCHORS: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_G: tl.constexpr, BLOCK_R: tl.constexpr, KEYS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With ANCHORS, the heads of a group share one row of ranks."""
    request, first_head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_HEADS
    token, length = tl.load(listed + 3 * request).to(tl.int64), tl.load(listed + 3 * request + 1)
    pages += tl.load(listed + 3 * request + 2)
    pdl_wait(PDL)
    if (length <= TOP_K) | (tl.program_id(2) * KEYS >= length):
        return
    entry, column = tl.arange(0, BLOCK_HEADS * BLOCK_R), tl.arange(0, BLOCK_HEADS * BLOCK_G)
    kv_head, owner = first_head + entry // BLOCK_R, first_head + column // BLOCK_G
    in_bounds = (kv_head < KV_HEADS) & (entry % BLOCK_R < LABEL_CHANNELS)
    head = tl.minimum(owner, KV_HEADS - 1) * GROUP + tl.minimum(column % BLOCK_G, GROUP - 1)
    channel = tl.load(channels + kv_head * LABEL_CHANNELS + entry % BLOCK_R, in_bounds, 0)
    on_diagonal = in_bounds[:, None] & (kv_head[:, None] == owner[None, :])
    query = tl.load(q + token * q_stride + head[None, :] * DIM + channel[:, None], on_diagonal, 0.0)
    query = query_for_cache(query, labels)
    slope = None if slopes is None else tl.load(slopes + head)[None, :]
    labels += (kv_head.to(tl.int64) * STRIDES[2] + entry % BLOCK_R)[None, :]

    if ANCHORS is None:
        row, written = request * (KV_HEADS * GROUP) + head, (owner < KV_HEADS) & (column % BLOCK_G < GROUP)
    else:
        end = tl.arange(0, 2 * ANCHORS)
        ends = tl.minimum(tl.maximum(tl.where(end < ANCHORS, end, length - 2 * ANCHORS + end), 0), length - 1)
        at_ends = _label_scores(
            labels, in_bounds[None, :], query, slope, pages, ends, length, STRIDES, PAGE, SCALE, CAP
        )
        anchor, selection_row = tl.max(at_ends, 0)[None, :], first_head + tl.arange(0, BLOCK_HEADS)
        row, written = request * KV_HEADS + selection_row, selection_row < KV_HEADS
    for first in range(tl.program_id(2) * KEYS, length, tl.num_programs(2) * KEYS):
        position = first + tl.arange(0, KEYS)
        stored = tl.minimum(position, length - 1)
        score = _label_scores(
            labels, in_bounds[None, :], query, slope, pages, stored, length, STRIDES, PAGE, SCALE, CAP
        )
        if ANCHORS is not None:
            score = tl.max(tl.reshape(score - anchor, (KEYS, BLOCK_HEADS, BLOCK_G)), 2)
        rank = as_rank(score)
        tl.store(ranks + row[None, :] * width + position[:, None], rank, written[None, :] & (position < width)[:, None])


def _rank_tile(q: Tensor, labels: Tensor, shared: bool) -> tuple[int, int, int, int]:
    """The most label channels and the tokens of a tile, warps and stages.

    Two warps avoid Hopper's wgmma, which Triton 3.6 can miscompile for narrow operands.
    """
    stages = 5 if shared and labels.shape[3] * labels.itemsize == 64 else 3
    return (128, 64, 2, stages) if gpu_info(q.device).hopper and q.dtype.itemsize == 2 else (64, 32, 4, 1)


def select_top_k(queries: Queries, labels: Tensor, channels: Tensor, count: int, shared: bool) -> Tensor:
    q = row_major(queries.q)
    (_, heads, dim), (_, page, kv_heads, heavy) = q.shape, labels.shape
    widest, keys, warps, stages = _rank_tile(q, labels, shared)
    group, lists = heads // kv_heads, kv_heads if shared else heads
    longest = min(len(labels), len(queries.pages)) * page
    block_heads = max(min(pow2(kv_heads), widest // pow2(heavy), 64 // pow2(group)), 1)
    min_side = max(16 // block_heads, 1)
    count, width = min(count, longest), triton.cdiv(longest, 16) * 16
    selected = queries.listed.new_empty(len(queries.listed), lists, count)

    # Requests are taken in slices, so that each buffer of ranks is no larger than the keys of one layer.
    slice_size = min(max(kv_heads * dim * q.dtype.itemsize // (4 * lists), 1), len(selected))
    ranks, programs = selected.new_empty(slice_size * lists, width), triton.cdiv(kv_heads, block_heads)
    for listed, selection in zip(queries.listed.split(slice_size), selected.split(slice_size), strict=True):
        splits = min(triton.cdiv(width, keys), triton.cdiv(16 * gpu_info(q.device).sms, len(listed) * programs))
        _rank_tokens[len(listed), programs, splits](
            q, labels, channels, listed, queries.pages, queries.slopes, ranks, q.stride(0), width,
            labels.stride()[:3], page, kv_heads, group, dim, heavy, queries.scale, queries.soft_cap, count,
            ANCHORS if shared else None, block_heads, pow2(group, min_side), pow2(heavy, min_side), keys,
            num_warps=warps, num_stages=stages, **pdl(q.device),
        )  # fmt: skip
        top_k_indices(ranks[: len(listed) * lists], listed[:, 1], selection)
    return selected


@triton.jit
def _attend_selected(
    q, keys, values, selected, listed, pages, slopes, outputs, lse, q_stride,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    SHARING: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr, SCALE: tl.constexpr, CAP: tl.constexpr,
    TOP_K: tl.constexpr, STEP: tl.constexpr, ROWS: tl.constexpr, KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The rows of a tile are the SHARING heads that have one list of selected tokens."""
    selection_row, split, request = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    token, length = tl.load(listed + 3 * request).to(tl.int64), tl.load(listed + 3 * request + 1)
    pages += tl.load(listed + 3 * request + 2)
    pdl_wait(PDL)
    if length == 0:
        return
    row, channel, v_channel = tl.arange(0, ROWS), tl.arange(0, BLOCK_D)[None, :], tl.arange(0, BLOCK_V)[None, :]
    head, count = selection_row * SHARING + tl.minimum(row, SHARING - 1), tl.minimum(length, TOP_K)
    query = tl.load(q + token * q_stride + head[:, None] * DIM + channel, channel < DIM, 0.0)
    slope = None if slopes is None else tl.load(slopes + head)[:, None]
    keys += (selection_row * SHARING // GROUP).to(tl.int64) * K_STRIDES[2]
    values += (selection_row * SHARING // GROUP).to(tl.int64) * V_STRIDES[2]
    selected += (request * (HEADS // SHARING) + selection_row) * TOP_K

    acc = tl.zeros((ROWS, BLOCK_V), tl.float32)
    running_max, exp_sum = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(split * STEP, tl.minimum(split * STEP + STEP, count), KEYS):
        index = first + tl.arange(0, KEYS)
        position = tl.load(selected + tl.minimum(index, count - 1))
        page, offs = tl.load(pages + position.to(tl.uint32) // PAGE).to(tl.int64), position.to(tl.uint32) % PAGE
        k = tl.load((keys + page * K_STRIDES[0] + offs * K_STRIDES[1])[:, None] + channel, channel < DIM, 0.0)
        v = tl.load((values + page * V_STRIDES[0] + offs * V_STRIDES[1])[:, None] + v_channel, v_channel < V_DIM, 0.0)
        dots = tl.dot(query, tl.trans(k.to(query.dtype)), input_precision="ieee")
        scores = _scored(dots, slope, (length - 1 - position)[None, :], SCALE, CAP) * LOG2E
        scores = tl.where((index < count)[None, :], scores, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_max[:, None]), tl.exp2(running_max - new_max)
        acc = tl.dot(weights.to(query.dtype), v.to(query.dtype), acc * rescale[:, None], input_precision="ieee")
        running_max, exp_sum = new_max, exp_sum * rescale + tl.sum(weights, 1)

    partial_row = (request * tl.num_programs(1) + split) * HEADS + head
    exp_sum = tl.maximum(exp_sum, 1e-30)
    written = (row < SHARING)[:, None] & (v_channel < V_DIM)
    tl.store(outputs + partial_row[:, None] * V_DIM + v_channel, acc * (1 / exp_sum)[:, None], written)
    tl.store(lse + partial_row, running_max + tl.log2(exp_sum), row < SHARING)


def _attend_tile(q: Tensor, size: int) -> tuple[int, int, int]:
    """The keys of a tile, warps and stages."""
    if gpu_info(q.device).hopper and q.dtype.itemsize == 2:
        return (32, 2, 4) if size <= 128 else (32, 4, 4)
    return 32 if size * q.dtype.itemsize <= 256 else 16, 4, 1


def attend_selected(
    queries: Queries, keys: Tensor, values: Tensor, selected: Tensor, sinks: Tensor | None, out: Tensor
) -> None:
    q, splits = row_major(queries.q), queries.splits
    (requests, lists, count), (_, page, kv_heads, dim), (_, heads, v_dim) = selected.shape, keys.shape, out.shape
    tile, warps, stages = _attend_tile(q, max(dim, v_dim))
    partials = new_partials(queries.spans, requests * splits, heads, v_dim)
    _attend_selected[lists, splits, requests](
        q, keys, values, selected, queries.listed, queries.pages, queries.slopes, *partials[1:], q.stride(0),
        keys.stride()[:3], values.stride()[:3], page, heads, heads // kv_heads, heads // lists, dim, v_dim,
        queries.scale, queries.soft_cap, count, triton.cdiv(count, splits * tile) * tile,
        pow2(heads // lists, 16), tile, pow2(dim, 16), pow2(v_dim, 16),
        num_warps=warps, num_stages=stages, **pdl(q.device),
    )  # fmt: skip
    merge(out, partials, sinks)
