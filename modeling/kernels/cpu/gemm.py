"""The product for many tokens, which is bound by arithmetic.

The tokens are transposed into the lanes of vectors, so weights can stay in rows as they are held. A panel of 16 rows is
widened into the L1 cache, and each word is then broadcast against all tokens.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from modeling.kernels.cpu.compiler import Address, Int, kernel
from modeling.kernels.cpu.epilogue import Epilogue, finish
from modeling.kernels.cpu.language import (
    LANES,
    Operand,
    Pointer,
    Value,
    barrier,
    constant,
    local_array,
    loop,
    minimum,
    shared_loop,
    thread_index,
    tracing,
    when,
    where,
)
from modeling.kernels.cpu.low_rank import LowRank
from modeling.kernels.cpu.norm import NormArguments, normalised
from modeling.kernels.cpu.vectors import TILE, ceil_div, fill, multiply_tiles, transpose
from modeling.kernels.cpu.weights import Format, Weight, WeightArguments

DEPTH = 256
"""The words in a row of a panel."""
BLOCK_TILES = 16
"""A panel is used for so many tiles of 16 tokens, whose words then fit in the L2 cache."""
MAX_TASK_WIDTH = 128
_PANEL_STRIDE = DEPTH + LANES
_SUMS = 2 * MAX_TASK_WIDTH * BLOCK_TILES * LANES


def workspace_size(tokens: int, inputs: int, rank: int, threads: int) -> int:
    """Each thread's sums and 16 staged rows, all tokens' words, and their products with an adapter's `down`."""
    return threads * (_SUMS + LANES * (inputs + LANES)) + (tokens + LANES) * (inputs + DEPTH + rank + LANES)


class _Tokens:
    """The tokens as tiles, each of 16 tokens and DEPTH words."""

    def __init__(self, memory: Pointer, tokens: Value, words: Value) -> None:
        self._memory, self.words, self.tiles = memory, words, ceil_div(tokens, LANES)
        self.end = memory + self.tiles * LANES * ceil_div(words, DEPTH) * DEPTH

    def at(self, tile: Value, word: Value) -> Pointer:
        return self._memory + ((word // DEPTH * self.tiles + tile) * DEPTH + word % DEPTH) * LANES


def _widen_panel(weight: Weight, first_row: Value, first: Value, stop: Value, panel: Pointer) -> None:
    """Write the columns from `first` to `stop` of 16 rows."""
    for row in loop(0, LANES):
        target = panel + (row * _PANEL_STRIDE - first // weight.per_word)
        for word, (vector,) in weight.vectors([first_row + row], first, stop):
            target.store(word, vector)


def _multiply(
    left: Callable[[Value], Pointer],
    dtype: torch.dtype,
    right: Pointer,
    tile_size: Operand,
    depth: Value,
    count: Value,
    out: Pointer,
    **first_pass: Any,
) -> None:
    """`multiply_tiles` for `count` tiles, of which the first pass takes these options. Equal tokens get equal bits."""

    def multiply(first: Value, width: int, **options: Any) -> None:
        tiles = [first + index for index in range(width)]
        rights, outs = [right + tile * tile_size for tile in tiles], [out + tile * TILE for tile in tiles]
        multiply_tiles(left, dtype, rights, depth, outs, **options)

    for width in (1, 2):
        with when(count % 2 == width % 2):
            multiply(constant(0, "i64"), width, **first_pass)
    for tile in loop(2 - count % 2, count, 2):
        multiply(tile, 2)


def _multiply_panel(
    weight: Weight,
    row: Value,
    word: Value,
    tokens: _Tokens,
    first_tile: Value,
    count: Value,
    panel: Pointer,
    out: Pointer,
) -> None:
    """Add the products of 16 rows and `count` tiles, over the words of one panel, and prefetch the next rows."""
    depth, word_bits = minimum(DEPTH, tokens.words - word), weight.per_word * weight.bits
    following, right, dtype = weight.bytes_of(row + LANES), tokens.at(first_tile, word), weight.word_dtype
    chains = 2 if tracing.get().target.avx512 else 1

    def in_place(index: Value) -> Pointer:
        assert isinstance(weight.held_as, torch.dtype)
        return weight.bytes_of(row + index).view(weight.held_as) + word * weight.per_word

    def in_panel(index: Value) -> Pointer:
        return (panel + index * _PANEL_STRIDE).view(dtype)

    def prefetch_in_order(_: Value, __: Value, words_done: Value) -> None:
        following.prefetch((word * LANES + words_done) * word_bits >> 3)

    def prefetch_same_columns(first_row: Value, step: Value, _: Value) -> None:
        following.prefetch((first_row + (step >> 1 & 7)) * weight.row_bytes + ((word + (step & -16)) * word_bits >> 3))

    # A single tile uses each weight once, so it is not worth a copy if it can be read as it is.
    direct = weight.holds_words or (chains == 2 and weight.held_as == torch.bfloat16 and not weight.reordered)
    with when(tokens.tiles > int(direct)):
        _widen_panel(weight, row, word * weight.per_word, (word + depth) * weight.per_word, panel)
    with when(tokens.tiles == 1):
        left = in_place if direct else in_panel
        multiply_tiles(left, dtype, [right], depth, [out], chains=chains, each_step=prefetch_in_order)
    with when(tokens.tiles > 1):
        _multiply(in_panel, dtype, right, DEPTH * LANES, depth, count, out, each_step=prefetch_same_columns)


def _shrink(lora: LowRank, down: Weight, count: Value, tokens: _Tokens, panel: Pointer, shrunk: Pointer) -> None:
    """Write `down` times all tokens to `shrunk` [tiles, ranks, 16], with zeros in other ranks than a token's own."""
    panels, bounds = ceil_div(lora.rank, LANES), local_array(2 * LANES, torch.int32)
    for task in shared_loop(tokens.tiles * panels):
        tile, first, out = task // panels, task % panels * LANES, shrunk + task * TILE
        fill(out, TILE)
        for word in loop(0, tokens.words, DEPTH):
            _multiply_panel(down, first, word, tokens, tile, constant(1, "i64"), panel, out)
        for lane in loop(0, LANES):
            bounds[lane], bounds[lane + LANES] = lora.ranks_of(minimum(tile * LANES + lane, count - 1))
        for index in loop(0, LANES):
            own = (bounds.load() <= first + index) & (bounds.load(LANES) > first + index)
            out.store(index * LANES, where(own, out.load(index * LANES), 0.0))


def _add_up(
    rank: Value, up_row: Callable[[Value], Pointer], shrunk: Pointer, count: Value, panel: Pointer, out: Pointer
) -> None:
    """Add the products of 16 rows of `up` and `count` tiles of `shrunk`."""
    tile_size = ceil_div(rank, LANES) * TILE
    for first in loop(0, rank, DEPTH):
        depth = minimum(DEPTH, rank - first)
        for row in loop(0, LANES):
            for offset in loop(0, depth, LANES):
                up_row(row).prefetch(LANES * rank + first + offset)
                panel.store(row * _PANEL_STRIDE + offset, up_row(row).load(first + offset, depth - offset))
        _multiply(
            lambda row: panel + row * _PANEL_STRIDE, torch.float32, shrunk + first * LANES, tile_size, depth, count, out
        )


@kernel
def gemm(
    held_as: Format,
    dtype: torch.dtype,
    adapted: bool,
    /,
    x: Address,
    token_count: Int,
    norm: NormArguments,
    matrix: WeightArguments,
    lora: LowRank,
    epilogue: Epilogue,
    task_width: Int,
    block_width: Int,
    threads: Int,
    workspace: Address,
) -> None:
    """A task is `task_width` outputs. Its blocks of `block_width` go through all inputs before the next one starts."""
    weight, segments = Weight(held_as, matrix, dtype), epilogue.activation.segments
    per_thread = _SUMS + LANES * (weight.inputs + LANES)
    sums = Pointer(workspace) + thread_index() * per_thread
    tokens = _Tokens(Pointer(workspace) + threads * per_thread, token_count, weight.inputs // weight.per_word)
    panel, by_token, shrunk = local_array(LANES * _PANEL_STRIDE), local_array(2 * TILE), tokens.end

    for tile in shared_loop(tokens.tiles):
        staged, stride = sums + _SUMS, tokens.words + LANES
        for lane in loop(0, LANES):
            row = Pointer(x, dtype) + minimum(tile * LANES + lane, token_count - 1) * weight.inputs
            weight.stage(normalised(row, weight.inputs, norm, dtype), staged + lane * stride)
        for word in loop(0, tokens.words, LANES):
            transpose(staged + word, stride, tokens.at(tile, word))
    barrier()
    if adapted:
        down = Weight(dtype, lora.down_matrix(matrix, dtype), dtype, beside=weight)
        _shrink(lora, down, token_count, tokens, panel, shrunk)
        barrier()

    def compute_block(start: Value, panels: Value, first_tile: Value, count: Value) -> None:
        """`sums` becomes [segments, panels, count] tiles."""
        fill(sums, segments * panels * count * TILE)
        for segment in loop(0, segments):
            first_row, out = segment * epilogue.width + start, sums + segment * panels * count * TILE
            for word in loop(0, tokens.words, DEPTH):
                for index in loop(0, panels):
                    row = first_row + index * LANES
                    _multiply_panel(weight, row, word, tokens, first_tile, count, panel, out + index * count * TILE)
            for index in loop(0, panels) if adapted else ():
                up_row = partial(lora.up_row, matrix, dtype, first_row + index * LANES)
                own = shrunk + first_tile * ceil_div(lora.rank, LANES) * TILE
                _add_up(lora.rank, up_row, own, count, panel, out + index * count * TILE)

    def finish_block(start: Value, panels: Value, first_tile: Value, count: Value) -> None:
        for tile in loop(0, count):
            for index in loop(0, panels):
                for segment in loop(0, segments):
                    transpose(
                        sums + ((segment * panels + index) * count + tile) * TILE, LANES, by_token + segment * TILE
                    )
                first_token = (first_tile + tile) * LANES
                for lane in loop(0, minimum(LANES, token_count - first_token)):
                    gate = by_token + lane * LANES
                    finish(epilogue, dtype, first_token + lane, start + index * LANES, (gate, gate + TILE))

    blocks = ceil_div(tokens.tiles, BLOCK_TILES)
    block_tiles, tasks = ceil_div(tokens.tiles, blocks), ceil_div(epilogue.width, task_width)
    for task in shared_loop(tasks * blocks):
        first_tile, task_start = task // tasks * block_tiles, task % tasks * task_width
        for start in loop(task_start, minimum(task_start + task_width, epilogue.width), block_width):
            panels = ceil_div(minimum(block_width, epilogue.width - start), LANES)
            block = start, panels, first_tile, minimum(block_tiles, tokens.tiles - first_tile)
            compute_block(*block)
            finish_block(*block)
