"""HiP's pruning stages in Triton. Each stage is always launched, and skips the blocks that it is not due for.

So one CUDA graph serves every step, whatever mix of refreshes its requests need.
"""

import triton
import triton.language as tl
from torch import Tensor

from modeling.hip.config import Config
from modeling.hip.inputs import Cache, Scoring
from modeling.hip.kernels.reading import COLUMNS, bank_arguments, has_large_tiles, locate, padded, read, soft_capped
from modeling.hip.offload import Bank

PROGRAMS = 2048
"""A stage's chunks are dealt out until there are about this many programs."""


@triton.jit
def _candidates(block, STAGE: tl.constexpr):
    """How many chunks enter the stage. None do if it is not due."""
    middle = tl.where(tl.load(block + 6) <= STAGE[0], tl.load(block + 5), 0)
    return (middle if STAGE[0] == 0 else tl.minimum(middle, STAGE[5])) // STAGE[1]


@triton.jit
def _chunk_starts(mask, chunk, SINK: tl.constexpr, STAGE: tl.constexpr):
    if STAGE[0] == 0:
        first = SINK + chunk * STAGE[1]
    else:
        first = tl.load(mask + STAGE[6] + chunk // (STAGE[4] // STAGE[1])) + chunk % (STAGE[4] // STAGE[1]) * STAGE[1]
    return first


@triton.jit
def _queries(q, row, count, GROUP: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """Rows are (query, head of the group). Those past the end repeat the last query, which leaves a maximum alone."""
    channel = tl.arange(0, WIDTH)[None, :]
    first = (tl.minimum(row // GROUP, count - 1) * HEADS + row % GROUP) * SIZE
    return tl.load(q + first[:, None] + channel, channel < SIZE, 0.0)


@triton.jit(do_not_specialize=["width"])
def _probe(
    q, keys, pages, bank_keys, table, owners, blocks, masks, slopes, scores, width,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr,
    SCALE: tl.constexpr, CAP: tl.constexpr, SINK: tl.constexpr, MASK: tl.constexpr, STAGE: tl.constexpr,
    LEVELS: tl.constexpr, ROWS: tl.constexpr, PARTS: tl.constexpr, CHUNKS: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """STAGE is the stage's number, chunk, keep and offset in the mask, and then those three of the stage before."""
    block, kv_head = blocks + tl.program_id(0) * COLUMNS, tl.program_id(1)
    total = _candidates(block, STAGE)
    if (total <= STAGE[2] // STAGE[1]) | (tl.program_id(2) * CHUNKS >= total):
        return
    count, position, mask = tl.load(block + 1), tl.load(block + 2), masks + tl.load(block + 4).to(tl.int64) * MASK
    q += (tl.load(block).to(tl.int64) * KV_HEADS + kv_head) * (GROUP * SIZE)
    pages += tl.load(block + 3)
    scores += (tl.program_id(0).to(tl.int64) * KV_HEADS + kv_head) * width
    if PARTS == 1:
        query = _queries(q, tl.arange(0, ROWS), count, GROUP, KV_HEADS * GROUP, SIZE, WIDTH)

    for first in range(tl.program_id(2) * CHUNKS, total, tl.num_programs(2) * CHUNKS):
        chunk = first + tl.arange(0, CHUNKS)
        reached = _chunk_starts(mask, tl.minimum(chunk, total - 1), SINK, STAGE)
        best = tl.full((CHUNKS,), float("-inf"), tl.float32)
        for level in range(LEVELS):
            probe = reached + (STAGE[1] >> level) % STAGE[1]
            page, offs, row = locate(pages, probe, table, owners, PAGE)
            k = read(keys, bank_keys, page, offs, row, kv_head, STRIDES, KV_HEADS, SIZE, WIDTH).to(q.dtype.element_ty)
            score = tl.full((CHUNKS,), float("-inf"), tl.float32)
            for part in range(PARTS):
                rows = part * ROWS + tl.arange(0, ROWS)
                part_query = query if PARTS == 1 else _queries(q, rows, count, GROUP, KV_HEADS * GROUP, SIZE, WIDTH)
                dots = tl.dot(k, tl.trans(part_query), input_precision="ieee")
                if slopes is not None:  # Without them, scale and cap leave the order of scores as it is.
                    dots = dots * SCALE if CAP is None else soft_capped(dots * SCALE, CAP)
                    distance = probe[:, None] - (position + tl.minimum(rows // GROUP, count - 1))[None, :]
                    dots += tl.load(slopes + kv_head * GROUP + rows % GROUP)[None, :] * distance
                score = tl.maximum(score, tl.max(dots, 1))
            reached, best = tl.where(score >= best, probe, reached), tl.maximum(best, score)
        bits = best.to(tl.int32, bitcast=True)
        tl.store(scores + chunk, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), chunk < total)  # in the floats' order


@triton.jit(do_not_specialize=["width"])
def _keep(
    scores, blocks, masks, width,
    KV_HEADS: tl.constexpr, SINK: tl.constexpr, MASK: tl.constexpr, STAGE: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    block, lane = blocks + tl.program_id(0) * COLUMNS, tl.arange(0, LANES)
    total, mask = _candidates(block, STAGE), masks + tl.load(block + 4).to(tl.int64) * MASK
    if total == 0:
        return
    KEPT: tl.constexpr = STAGE[2] // STAGE[1]
    LOWEST: tl.constexpr = -(1 << 31)
    scores += tl.program_id(0).to(tl.int64) * KV_HEADS * width
    scored = tl.where(total > KEPT, total, 0)
    for first in range(0, scored, LANES):
        best = tl.full((LANES,), LOWEST, tl.int32)
        for head in tl.static_range(KV_HEADS):
            best = tl.maximum(best, tl.load(scores + head * width + first + lane, first + lane < total, LOWEST))
        tl.store(scores + first + lane, best, first + lane < total)
    tl.debug_barrier()

    # Raise the threshold bit by bit while enough chunks reach it. `above` of them beat every value it may still take.
    threshold, step = tl.full((), LOWEST, tl.int64), tl.full((), 1 << 31, tl.int64)
    reaching, above = total, tl.full((), 0, tl.int32)
    while (reaching > KEPT) & (step > 0):
        passing, trial = tl.zeros((LANES,), tl.int32), (threshold + step).to(tl.int32)
        for first in range(0, total, LANES):
            passing += (tl.load(scores + first + lane, first + lane < total, LOWEST) >= trial).to(tl.int32)
        passed = tl.sum(passing)
        threshold = tl.where(passed >= KEPT, threshold + step, threshold)
        reaching = tl.where(passed >= KEPT, passed, reaching)
        above, step = tl.where(passed >= KEPT, above, passed), step >> 1

    ties_left, written = tl.where(reaching > KEPT, KEPT - above, KEPT), tl.full((), 0, tl.int32)
    for first in range(0, total, LANES):
        chunk = first + lane
        score = tl.load(scores + chunk, chunk < scored, LOWEST)
        tied = ((chunk < total) & (score == threshold)).to(tl.int32)
        chosen = (score > threshold) | ((tied > 0) & (tl.cumsum(tied, 0) <= ties_left))
        starts = _chunk_starts(mask, tl.minimum(chunk, total - 1), SINK, STAGE)
        tl.store(mask + STAGE[3] + written + tl.cumsum(chosen.to(tl.int32), 0) - 1, starts, chosen)
        ties_left -= tl.sum(tied)
        written += tl.sum(chosen.to(tl.int32))


def _tile(q: Tensor, rows: int) -> tuple[int, int, int]:
    """The query rows and the chunks of a tile, and its warps.

    Tiles of 32 chunks avoid Hopper's wgmma, which Triton 3.6 can miscompile for narrow operands.
    """
    key_bytes = padded(q.shape[2]) * q.dtype.itemsize
    if has_large_tiles(q.device) and q.dtype.itemsize == 2 and min(rows, q.shape[2]) >= 64:
        return min(padded(rows), (1 << 16) // key_bytes, 256), 64, 4
    return min(padded(rows), (1 << 14) // key_bytes, 64), 32, 4


def prune(
    q: Tensor,
    cache: Cache,
    bank: Bank | None,
    blocks: Tensor,
    masks: Tensor,
    config: Config,
    scoring: Scoring,
    queries: int,
    longest: int,
) -> None:
    _, page, kv_heads, size = cache.keys.shape
    bank_keys, _, table, owners = bank_arguments(bank)
    group = q.shape[1] // kv_heads
    before = (1, longest, 0)
    rows, chunks, warps = _tile(q, queries * group)
    for index, ((chunk, keep, _), offset) in enumerate(zip(config.stages, config.mask_offsets, strict=False)):
        stage = (index, chunk, keep, offset, *(before if index else (1, 0, 0)))
        entering = min(before[1], longest)
        width = max(entering // chunk, 1)
        constants = (config.sink_tokens, masks.stride(0), stage)
        scores = masks.new_empty(len(blocks), kv_heads, width)
        splits = min(triton.cdiv(width, chunks), triton.cdiv(PROGRAMS, len(blocks) * kv_heads), 16)
        _probe[len(blocks), kv_heads, splits](
            q, cache.keys, cache.pages, bank_keys, table, owners, blocks, masks, scoring.slopes, scores, width,
            cache.keys.stride()[:3], page, kv_heads, group, size, scoring.scale, scoring.soft_cap, *constants,
            chunk.bit_length(), rows, triton.cdiv(queries * group, rows), chunks, padded(size),
            num_warps=warps, num_stages=1,
        )  # fmt: skip
        _keep[(len(blocks),)](scores, blocks, masks, width, kv_heads, *constants, 1024, num_stages=1)
        before = (chunk, keep, offset)
