"""The product for many tokens, which is bound by arithmetic.

The tokens are transposed into the lanes of vectors, so weights can stay in rows as they are held. A panel of 16 rows is
widened into the L1 cache, and each of its values is then broadcast against all tokens. A word is a float32, or where
the processor multiplies those, a pair of bfloat16.
"""

from typing import Any

import torch

from modeling.kernels.cpu.compiler import Address, Int, kernel
from modeling.kernels.cpu.epilogue import Epilogue, finish
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    barrier,
    local_array,
    loop,
    minimum,
    shared_loop,
    thread_index,
    tracing,
    when,
)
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


def workspace_size(tokens: int, inputs: int, threads: int) -> int:
    """Each thread's sums and 16 staged rows, and then all tokens' words."""
    return threads * (_SUMS + LANES * (inputs + LANES)) + (tokens + LANES) * (inputs + DEPTH)


def _widen_panel(weight: Weight, first_row: Value, first: Value, stop: Value, panel: Pointer) -> None:
    """Write the columns from `first` to `stop` of 16 rows."""
    per_word = 4 // panel.dtype.itemsize
    run = weight.run_length(DEPTH * per_word)
    step = min(run, 2 * LANES)
    for row in loop(0, LANES):
        target = panel + (row * (_PANEL_STRIDE * per_word) - first)
        if weight.held_as == panel.dtype:
            source = weight.bytes_of(first_row + row).view(panel.dtype)
            for column in loop(first, stop, LANES * per_word):
                (target + column).view(torch.float32).store(0, (source + column).view(torch.float32).load())
            continue
        for start in loop(first, stop, run):
            read = weight.reader(first_row + row, start)
            for column in loop(start, minimum(start + run, stop), step):
                for offset in range(0, step, LANES):
                    target.store(column + offset, read(column + offset))


@kernel
def gemm(
    held_as: Format,
    dtype: torch.dtype,
    /,
    x: Address,
    tokens: Int,
    norm: NormArguments,
    matrix: WeightArguments,
    epilogue: Epilogue,
    task_width: Int,
    block_width: Int,
    threads: Int,
    workspace: Address,
) -> None:
    """A task is `task_width` outputs. Its blocks of `block_width` go through all inputs before the next one starts."""
    weight, target = Weight(held_as, matrix), tracing.get().target
    multiplied_as = dtype if dtype == torch.bfloat16 and target.bfloat16 else torch.float32
    per_word = 4 // multiplied_as.itemsize
    words, tiles = weight.inputs // per_word, ceil_div(tokens, LANES)
    per_thread = _SUMS + LANES * (weight.inputs + LANES)
    sums, transposed = Pointer(workspace) + thread_index() * per_thread, Pointer(workspace) + threads * per_thread

    def words_of(tile: Value, word: Value) -> Pointer:
        return transposed + ((word // DEPTH * tiles + tile) * DEPTH + word % DEPTH) * LANES

    for tile in shared_loop(tiles):
        staged, stride = sums + _SUMS, words + LANES
        for lane in loop(0, LANES):
            row = Pointer(x, dtype) + minimum(tile * LANES + lane, tokens - 1) * weight.inputs
            for offset, vector in normalised(row, weight.inputs, norm, dtype):
                (staged + lane * stride).view(multiplied_as).store(offset, weight.in_lane_order(vector))
        for word in loop(0, words, LANES):
            transpose(staged + word, stride, words_of(tile, word))
    barrier()

    panel, by_token = local_array(LANES * _PANEL_STRIDE).view(multiplied_as), local_array(2 * TILE)

    def multiply_panel(row: Value, word: Value, first_tile: Value, count: Value, out: Pointer) -> None:
        depth = minimum(DEPTH, words - word)
        _widen_panel(weight, row, word * per_word, (word + depth) * per_word, panel)
        following = weight.bytes_of(row + LANES) + (word * (per_word * weight.bits) >> 3)

        def prefetch(step: Value) -> None:
            following.prefetch((step & 15) * weight.row_bytes + (step >> 4) * (2 * per_word * weight.bits))

        def multiply(tile: Value, width: int, **options: Any) -> None:
            right = [words_of(first_tile + tile + index, word) for index in range(width)]
            outs = [out + (tile + index) * TILE for index in range(width)]
            multiply_tiles(panel, (_PANEL_STRIDE, 1), right, depth, outs, **options)

        if not target.avx512:
            multiply(count * 0, 1, each_step=prefetch)
            for tile in loop(1, count):
                multiply(tile, 1)
            return
        with when(count % 2 == 1):
            multiply(count * 0, 1, each_step=prefetch)
        with when(count % 2 == 0):
            multiply(count * 0, 2, each_step=prefetch)
        for tile in loop(2 - count % 2, count, 2):
            multiply(tile, 2)

    blocks = ceil_div(tiles, BLOCK_TILES)
    block_tiles, tasks = ceil_div(tiles, blocks), ceil_div(epilogue.width, task_width)
    for task in shared_loop(tasks * blocks):
        first_tile, task_start = task // tasks * block_tiles, task % tasks * task_width
        count = minimum(block_tiles, tiles - first_tile)
        for start in loop(task_start, minimum(task_start + task_width, epilogue.width), block_width):
            panels = ceil_div(minimum(block_width, epilogue.width - start), LANES)
            segment_size = panels * count * TILE
            fill(sums, epilogue.activation.segments * segment_size)
            for segment in loop(0, epilogue.activation.segments):
                for word in loop(0, words, DEPTH):
                    for index in loop(0, panels):
                        out = sums + (segment * segment_size + index * count * TILE)
                        multiply_panel(segment * epilogue.width + start + index * LANES, word, first_tile, count, out)
            for tile in loop(0, count):
                for index in loop(0, panels):
                    for segment in loop(0, epilogue.activation.segments):
                        place = segment * segment_size + (index * count + tile) * TILE
                        transpose(sums + place, LANES, by_token + segment * TILE)
                    first_token = (first_tile + tile) * LANES
                    for lane in loop(0, minimum(LANES, tokens - first_token)):
                        gate = by_token + lane * LANES
                        finish(epilogue, dtype, first_token + lane, start + index * LANES, (gate, gate + TILE))
