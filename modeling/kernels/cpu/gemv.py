"""The product for a few tokens, which is bound by memory: each weight is widened in registers and used at once."""

from itertools import product

import torch

from modeling.kernels.cpu.compiler import Address, Int, kernel
from modeling.kernels.cpu.epilogue import Epilogue, finish
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    fma,
    full,
    local_array,
    loop,
    minimum,
    shared_loop,
    thread_index,
    tracing,
)
from modeling.kernels.cpu.norm import NormArguments, normalised
from modeling.kernels.cpu.vectors import reduce_each
from modeling.kernels.cpu.weights import Format, Weight, WeightArguments
from modeling.kernels.reference.narrow import INPUT_MULTIPLE

CACHE_LINE = 64
MAX_TASK_WIDTH = 1024
PREFETCH_BYTES = 2048
STREAMS = 4
"""A task's rows are read as so many runs at once, each in the order of memory."""


def _dot_rows(weight: Weight, indices: list[Value], inputs: list[Pointer]) -> list[Value]:
    """For each token, a vector of its products with the rows at `indices`."""
    rows = len(indices)
    sums = {place: Variable(full(0)) for place in product(range(len(inputs)), range(rows))}
    run = weight.run_length(1 << 30)
    step = min(run, INPUT_MULTIPLE)
    ahead = [weight.bytes_of(index) + PREFETCH_BYTES for index in indices]
    for start in loop(0, weight.inputs, run):
        readers = [weight.reader(index, start) for index in indices]
        for column in loop(start, minimum(start + run, weight.inputs), step):
            for stream, line in product(ahead, range(0, step * weight.bits // 8, CACHE_LINE)):
                stream.prefetch((column * weight.bits >> 3) + line, level=1)
            for offset in range(0, step, LANES):
                weights = [read(column + offset) for read in readers]
                vectors = [token.load(column + offset) for token in inputs]
                for (token, row), held in sums.items():
                    held.set(fma(weights[row], vectors[token], held))
    return [reduce_each([sums[token, row] for row in range(rows)]) for token in range(len(inputs))]


@kernel
def gemv(
    held_as: Format,
    dtype: torch.dtype,
    most_tokens: int,
    /,
    x: Address,
    tokens: Int,
    norm: NormArguments,
    matrix: WeightArguments,
    epilogue: Epilogue,
    task_width: Int,
    workspace: Address,
) -> None:
    """`workspace` has room for `most_tokens` rows of x for each thread. A task is `task_width` outputs."""
    weight = Weight(held_as, matrix)
    staged = Pointer(workspace) + thread_index() * most_tokens * weight.inputs
    for token in loop(0, tokens):
        for offset, vector in normalised(Pointer(x, dtype) + token * weight.inputs, weight.inputs, norm, dtype):
            staged.store(token * weight.inputs + offset, weight.in_lane_order(vector))
    inputs = [staged + minimum(index, tokens - 1) * weight.inputs for index in range(most_tokens)]
    rows = min(STREAMS, (16 if tracing.get().target.avx512 else 4) // most_tokens)
    sums = local_array(2 * most_tokens * MAX_TASK_WIDTH)

    for task in shared_loop((epilogue.width + task_width - 1) // task_width):
        start = task * task_width
        width = minimum(task_width, epilogue.width - start)
        for segment in loop(0, epilogue.activation.segments):
            for row in loop(0, apart := (width + rows - 1) // rows):
                places = [row + apart * stream for stream in range(rows)]
                indices = [segment * epilogue.width + start + place for place in places]
                for index, dots in enumerate(_dot_rows(weight, indices, inputs)):
                    for stream, place in enumerate(places):
                        sums[(segment + 2 * index) * MAX_TASK_WIDTH + place] = dots.lane(stream)
        for token in loop(0, tokens):
            for row in loop(0, width, LANES):
                gate = sums + (token * 2 * MAX_TASK_WIDTH + row)
                finish(epilogue, dtype, token, start + row, (gate, gate + MAX_TASK_WIDTH))
