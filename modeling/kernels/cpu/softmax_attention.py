"""Attention that reads the KV cache's pages in place. Sizes of heads are multiples of 16, and all sums are float32.

Queries and keys are multiplied as words of `word_dtype`: float32, or pairs of bfloat16.
"""

import math
from typing import NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Float, Int, kernel
from modeling.kernels.cpu.language import (
    LANES,
    Operand,
    Pointer,
    Value,
    Variable,
    barrier,
    fma,
    full,
    lane_indices,
    local_array,
    loop,
    maximum,
    minimum,
    shared_loop,
    thread_index,
    when,
    where,
)
from modeling.kernels.cpu.pages import Cache, Tables, read_tables
from modeling.kernels.cpu.vectors import (
    as_pairs,
    exp,
    fill,
    largest,
    multiply_add,
    multiply_tiles,
    reduce_each,
    tanh,
    total,
    transpose,
)

SPLIT_KEYS = 256
"""The most keys in a task of `decode`."""
QUERY_ROWS = 2 * LANES
"""The pairs of a token and a query head in a task of `prefill`."""
KEY_BLOCK = 64
_LOWEST = -3e38
"""The maximum of no scores. Unlike -inf, it can be subtracted."""


class Step(NamedTuple):
    tables: Address
    queries: Address
    """float32 [tokens, heads, size], after RoPE."""
    heads: Int
    scale: Float
    soft_cap: Float
    """0 for none."""
    alibi: Address
    sinks: Address
    """float32 [heads], as `alibi` is."""
    keys: Cache
    values: Cache
    out: Address

    def locate(self, tables: Tables, start: Value, position: Value) -> tuple[Value, Value]:
        """The page of a key, and its place there."""
        index, size = Variable(position), self.keys.page_size
        with when(size > 1):
            index.set(position // size)
        return Pointer(tables.pages, torch.int32)[start + index], position - index * size

    def scores(self, products: Value, slopes: Value, distances: Value) -> Value:
        scores = Variable(products * self.scale)
        with when(self.soft_cap != 0.0):
            scores.set(tanh(scores / self.soft_cap) * self.soft_cap)
        return fma(slopes, distances.to("float"), scores)


def _optional(table: Value, index: Value, default: float) -> Value:
    value = Variable(default)
    with when(table != 0):
        value.set(Pointer(table)[index])
    return value.get()


def _row(table: Value, index: Value, fields: int) -> list[Value]:
    return [Pointer(table, torch.int64)[index * fields + field] for field in range(fields)]


def _words(source: Pointer, word: Value, word_dtype: torch.dtype) -> Value:
    """The vector of a query's or a key's words that starts at `word`."""
    if source.dtype == word_dtype:
        return source.view(torch.float32).load(word)
    if word_dtype == torch.float32:
        return source.load(word)
    return as_pairs(source.load(2 * word), source.load(2 * word + LANES))


def partials_size(splits: int, heads: int, value_dim: int) -> int:
    return splits * heads * (value_dim + LANES)


def workspace_size(heads: int, head_dim: int, value_dim: int, threads: int) -> int:
    """Enough for either kernel."""
    return threads * max(heads * SPLIT_KEYS, (head_dim + value_dim + 2 * LANES) * (QUERY_ROWS + KEY_BLOCK))


@kernel
def decode(
    dtype: torch.dtype, cache_dtype: torch.dtype, word_dtype: torch.dtype, /, step: Step, workspace: Address
) -> None:
    """One token at a time, with keys in the lanes. Each split of a token's keys is a task, and they are then merged.

    A row of `splits` is a token, its first key and a count. A row of `merges` is a token, its first split and a count.
    """
    tables = read_tables(step.tables)
    keys, values, group = step.keys, step.values, step.heads // step.keys.heads
    scores = Pointer(workspace) + thread_index() * step.heads * SPLIT_KEYS
    key_offsets, value_offsets = (local_array(SPLIT_KEYS + LANES, torch.int64) for _ in range(2))

    def partial(split: Value, head: Value) -> Pointer:
        """The weighted sum of values, and after it the largest score and the sum of the weights."""
        return Pointer(tables.partials) + (split * step.heads + head) * (values.size + LANES)

    def rows(cache: Cache, offsets: Pointer, block: Value, kv_head: Value) -> list[Pointer]:
        head = Pointer(cache.address, cache_dtype) + kv_head * cache.head_stride
        return [head + offsets[block + lane] for lane in range(LANES)]

    def prefetch(cache: Cache, offsets: Pointer, block: Value, kv_head: Value) -> None:
        for offset in loop(0, cache.size, 64 // cache_dtype.itemsize):
            for row in rows(cache, offsets, block, kv_head):
                row.prefetch(offset)

    for split in shared_loop(tables.split_count):
        token, first, count = _row(tables.splits, split, 3)
        start, position, _, _ = _row(tables.tokens, token, 4)
        for index in loop(0, minimum(count + 2 * LANES, SPLIT_KEYS + LANES)):
            page, place = step.locate(tables, start, first + minimum(index, count - 1))
            for cache, offsets in ((keys, key_offsets), (values, value_offsets)):
                offsets[index] = page * cache.page_stride + place * cache.token_stride
        for block in loop(0, count, LANES):
            for kv_head in loop(0, keys.heads):
                prefetch(keys, key_offsets, block + LANES, kv_head)
                prefetch(values, value_offsets, block, kv_head)
                block_keys = rows(keys, key_offsets, block, kv_head)
                for head in loop(kv_head * group, (kv_head + 1) * group):
                    query = Pointer(step.queries) + (token * step.heads + head) * keys.size
                    sums = [Variable(full(0)) for _ in range(LANES)]
                    for word in loop(0, keys.size * word_dtype.itemsize >> 2, LANES):
                        vector = _words(query, word, word_dtype)
                        for held, key in zip(sums, block_keys, strict=True):
                            held.set(multiply_add(_words(key, word, word_dtype), vector, held, word_dtype))
                    distances = lane_indices() + (first + block - position)
                    scored = step.scores(reduce_each(sums), _optional(step.alibi, head, 0.0), distances)
                    scores.store(head * SPLIT_KEYS + block, where(lane_indices() < count - block, scored, -math.inf))
        for head in loop(0, step.heads):
            row, peaks, weights = scores + head * SPLIT_KEYS, Variable(full(_LOWEST)), Variable(full(0))
            for block in loop(0, count, LANES):
                peaks.set(maximum(peaks, row.load(block)))
            peak = largest(peaks)
            for block in loop(0, count, LANES):
                row.store(block, weight := exp(row.load(block) - peak))
                weights += weight
            fill(result := partial(split, head), values.size)
            result[values.size], result[values.size + 1] = peak, total(weights)
        for block in loop(0, count, LANES):
            for kv_head in loop(0, keys.heads):
                block_values = rows(values, value_offsets, block, kv_head)
                for offset in loop(0, values.size, LANES):
                    vectors = [value.load(offset) for value in block_values]
                    for head in loop(kv_head * group, (kv_head + 1) * group):
                        row, result = scores + (head * SPLIT_KEYS + block), partial(split, head)
                        halves = [result.load(offset), full(0)]
                        for lane, vector in enumerate(vectors):
                            halves[lane % 2] = fma(vector, row[lane], halves[lane % 2])
                        result.store(offset, halves[0] + halves[1])
    barrier()

    for task in shared_loop(tables.merge_count):
        token, first, count = _row(tables.merges, task, 3)
        for head in loop(0, step.heads):
            sink = _optional(step.sinks, head, -math.inf)
            peak = Variable(sink)
            for split in loop(first, first + count):
                peak.set(maximum(peak, partial(split, head)[values.size]))
            weights = Variable(exp(sink - peak))
            for split in loop(first, first + count):
                result = partial(split, head)
                result[values.size] = factor = exp(result[values.size] - peak)
                weights += factor * result[values.size + 1]
            for offset in loop(0, values.size, LANES):
                merged = Variable(full(0))
                for split in loop(first, first + count):
                    merged += partial(split, head).load(offset) * partial(split, head)[values.size]
                Pointer(step.out, dtype).store((token * step.heads + head) * values.size + offset, merged / weights)


@kernel
def prefill(
    dtype: torch.dtype, cache_dtype: torch.dtype, word_dtype: torch.dtype, /, step: Step, workspace: Address
) -> None:
    """FlashAttention with queries in the lanes, so that the softmax needs no sum across a vector.

    A request has a row for each token and query head of a KV head. A row of `tiles` is the request's first token, and
    the first and the last of up to QUERY_ROWS such rows.
    """
    tables = read_tables(step.tables)
    keys, values, group = step.keys, step.values, step.heads // step.keys.heads
    key_stride, value_stride, halves = keys.size + LANES, values.size + LANES, range(QUERY_ROWS // LANES)
    queries = Pointer(workspace) + thread_index() * (key_stride + value_stride) * (QUERY_ROWS + KEY_BLOCK)
    key_words = keys.size * word_dtype.itemsize >> 2
    sums = queries + keys.size * QUERY_ROWS
    block_keys = sums + values.size * QUERY_ROWS
    block_values = block_keys + key_stride * KEY_BLOCK
    scores, square = local_array(KEY_BLOCK * QUERY_ROWS), local_array(LANES * LANES)
    positions, firsts, lasts = (local_array(QUERY_ROWS, torch.int32) for _ in range(3))
    slopes, peaks, weights = (local_array(QUERY_ROWS) for _ in range(3))
    places = local_array(QUERY_ROWS, torch.int64)

    def multiply(
        left: Pointer,
        strides: tuple[Operand, Operand],
        dtype: torch.dtype,
        right: list[Pointer],
        depth: Value,
        out: list[Pointer],
    ) -> None:
        multiply_tiles(lambda row: (left + row * strides[0]).view(dtype), dtype, right, depth, out, strides[1])

    for task in shared_loop(tables.tile_count * keys.heads):
        tile, kv_head = tables.tile_count - 1 - task // keys.heads, task % keys.heads  # The longest first.
        first_token, first_row, last_row = _row(tables.tiles, tile, 3)
        for lane in loop(0, QUERY_ROWS):
            row = minimum(first_row + lane, last_row)
            token, head = first_token + row // group, kv_head * group + row % group
            _, positions[lane], firsts[lane], lasts[lane] = _row(tables.tokens, token, 4)
            places[lane], slopes[lane] = token * step.heads + head, _optional(step.alibi, head, 0.0)
            peaks[lane], weights[lane] = _optional(step.sinks, head, _LOWEST), where(step.sinks != 0, 1.0, 0.0)
        for half in loop(0, len(halves)):
            for word in loop(0, key_words, LANES):
                for lane in loop(0, LANES):
                    query = Pointer(step.queries) + places[half * LANES + lane] * keys.size
                    square.store(lane * LANES, _words(query, word, word_dtype))
                transpose(square, LANES, queries + (half * keys.size + word) * LANES)
        fill(sums, values.size * QUERY_ROWS)
        start, end = _row(tables.tokens, first_token, 4)[0], lasts[QUERY_ROWS - 1] + 1

        for block in loop(firsts[0], end, KEY_BLOCK):
            count = minimum(KEY_BLOCK, end - block)
            for index in loop(0, (count + LANES - 1) & -LANES):
                located = step.locate(tables, start, block + minimum(index, count - 1))
                key, value = (c.entry(cache_dtype, *located) + kv_head * c.head_stride for c in (keys, values))
                for word in loop(0, key_words, LANES):
                    block_keys.store(index * key_stride + word, _words(key, word, word_dtype))
                for offset in loop(0, values.size, LANES):
                    block_values.store(index * value_stride + offset, value.load(offset))
            fill(scores, KEY_BLOCK * QUERY_ROWS)
            for index in loop(0, count, LANES):
                right = [queries + half * keys.size * LANES for half in halves]
                out = [scores + (half * KEY_BLOCK + index) * LANES for half in halves]
                multiply(block_keys + index * key_stride, (key_stride, 1), word_dtype, right, key_words, out)
            for half in loop(0, len(halves)):
                lanes, column = half * LANES, scores + half * KEY_BLOCK * LANES
                position, first, last, slope = (array.load(lanes) for array in (positions, firsts, lasts, slopes))
                peak = Variable(old_peak := peaks.load(lanes))
                for index in loop(0, count):
                    key = (block + index).to("i32")
                    scored = step.scores(column.load(index * LANES), slope, key - position)
                    column.store(index * LANES, scored := where((first <= key) & (last >= key), scored, -math.inf))
                    peak.set(maximum(peak, scored))
                kept = exp(old_peak - peak)
                weight_sum = Variable(weights.load(lanes) * kept)
                for offset in loop(0, count * LANES, LANES):
                    column.store(offset, weight := exp(column.load(offset) - peak))
                    weight_sum += weight
                peaks.store(lanes, peak)
                weights.store(lanes, weight_sum)
                for offset in loop(lanes * values.size, (lanes + LANES) * values.size, LANES):
                    sums.store(offset, sums.load(offset) * kept)
            for offset in loop(0, values.size, LANES):
                right = [scores + half * KEY_BLOCK * LANES for half in halves]
                out = [sums + (half * values.size + offset) * LANES for half in halves]
                multiply(block_values + offset, (1, value_stride), torch.float32, right, count, out)

        for lanes in loop(0, last_row - first_row + 1, LANES):
            for offset in loop(0, values.size, LANES):
                transpose(sums + (lanes * values.size + offset * LANES), LANES, square)
                for lane in loop(0, minimum(LANES, last_row - first_row + 1 - lanes)):
                    result = square.load(lane * LANES) * (1.0 / weights[lanes + lane])
                    Pointer(step.out, dtype).store(places[lanes + lane] * values.size + offset, result)
