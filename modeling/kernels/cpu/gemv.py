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
    barrier,
    constant,
    fma,
    full,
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
from modeling.kernels.cpu.vectors import ceil_div, multiply_add, reduce_each
from modeling.kernels.cpu.weights import CACHE_LINE, Format, Weight, WeightArguments, of_expert

MAX_TASK_WIDTH = 1024
PREFETCH_BYTES = 2048
RANKS_PER_TASK = 8
STREAMS = 4
"""A task's rows are read as so many runs at once, each in the order of memory."""


def workspace_size(tokens: int, inputs: int, rank: int, threads: int) -> int:
    """Each thread's copy of the tokens, and then their products with an adapter's `down`."""
    return tokens * (threads * inputs + rank + LANES)


def _dot_rows(weight: Weight, indices: list[Value], inputs: list[Pointer]) -> list[Value]:
    """For each token, a vector of its products with the rows at `indices`."""
    sums = {place: Variable(full(0)) for place in product(range(len(inputs)), range(len(indices)))}
    for word, weights in weight.vectors(indices, 0, weight.inputs, PREFETCH_BYTES):
        vectors = [token.load(word) for token in inputs]
        for (token, row), held in sums.items():
            held.set(multiply_add(weights[row], vectors[token], held, weight.word_dtype))
    return [reduce_each([sums[token, row] for row in range(len(indices))]) for token in range(len(inputs))]


def _multiply_rows(weight: Weight, first: Value, count: Value, inputs: list[Pointer], out: list[Pointer]) -> None:
    """Write each token's products with `count` rows. Up to STREAMS - 1 further values may follow them."""
    streams = min(STREAMS, (16 if tracing.get().target.avx512 else 4) // len(inputs))
    apart = ceil_div(count, streams)
    for offset in loop(0, minimum(PREFETCH_BYTES, apart * weight.row_bytes), CACHE_LINE):
        for stream in range(streams):
            weight.bytes_of(first + apart * stream).prefetch(offset, level=1)
    for row in loop(0, apart):
        places = [row + apart * stream for stream in range(streams)]
        for products, dots in zip(out, _dot_rows(weight, [first + place for place in places], inputs), strict=True):
            for stream, place in enumerate(places):
                products[place] = dots.lane(stream)


def _add_up(rows: list[Pointer], stride: Value, shrunk: Pointer, first: Value, end: Value, sums: Pointer) -> None:
    """Add to 16 sums the products of as many rows of `up` with `shrunk`, over the ranks from `first` to `end`."""
    products = [Variable(full(0)) for _ in rows]
    for rank in loop(first, end, LANES):
        vector = shrunk.load(rank, end - rank)
        for held, row in zip(products, rows, strict=True):
            row.prefetch(rank + 4 * LANES * stride, level=1)
            held.set(fma(row.load(rank, end - rank), vector, held))
    sums.store(0, sums.load() + reduce_each(products))


@kernel
def gemv(
    held_as: Format,
    dtype: torch.dtype,
    adapted: bool,
    most_tokens: int,
    /,
    x: Address,
    tokens: Int,
    norm: NormArguments,
    matrix: WeightArguments,
    lora: LowRank,
    epilogue: Epilogue,
    task_width: Int,
    threads: Int,
    workspace: Address,
) -> None:
    """A task is `task_width` outputs. Each thread normalises the tokens for itself, so none waits for another."""
    weight, segments = Weight(held_as, matrix, dtype), epilogue.activation.segments
    staged = Pointer(workspace) + thread_index() * most_tokens * weight.inputs
    for token in loop(0, tokens):
        source = Pointer(x, dtype) + token * weight.inputs
        weight.stage(normalised(source, weight.inputs, norm, dtype), staged + token * weight.inputs)
    inputs = [staged + minimum(index, tokens - 1) * weight.inputs for index in range(most_tokens)]
    shrunk = Pointer(workspace) + threads * most_tokens * weight.inputs
    if adapted:
        down = Weight(dtype, lora.down_matrix(matrix, dtype), dtype, beside=weight)
        for task in shared_loop(ceil_div(lora.rank, RANKS_PER_TASK)):
            out = [shrunk + (index * (lora.rank + LANES) + task * RANKS_PER_TASK) for index in range(most_tokens)]
            _multiply_rows(down, task * RANKS_PER_TASK, constant(RANKS_PER_TASK, "i64"), inputs, out)
        barrier()

    sums = local_array(2 * most_tokens * MAX_TASK_WIDTH)
    for task in shared_loop(ceil_div(epilogue.width, task_width)):
        start = task * task_width
        width = minimum(task_width, epilogue.width - start)
        for segment in loop(0, segments):
            out = [sums + (segment + 2 * index) * MAX_TASK_WIDTH for index in range(most_tokens)]
            _multiply_rows(weight, segment * epilogue.width + start, width, inputs, out)
        for token in loop(0, tokens):
            for row in loop(0, width, LANES):
                gate = sums + (token * 2 * MAX_TASK_WIDTH + row)
                for segment in loop(0, segments) if adapted else ():
                    first_row, own = segment * epilogue.width + start + row, shrunk + token * (lora.rank + LANES)
                    rows = [lora.up_row(matrix, dtype, first_row, lane) for lane in range(LANES)]
                    _add_up(
                        rows,
                        lora.rank,
                        own,
                        *lora.ranks_in_use(matrix, token, first_row),
                        gate + segment * MAX_TASK_WIDTH,
                    )
                finish(epilogue, dtype, token, start + row, (gate, gate + MAX_TASK_WIDTH))


@kernel
def expert_gemv(
    held_as: Format,
    dtype: torch.dtype,
    /,
    x: Address,
    pairs: Int,
    pairs_per_row: Int,
    ids: Address,
    experts: Int,
    matrix: WeightArguments,
    epilogue: Epilogue,
    task_width: Int,
    workspace: Address,
) -> None:
    """Row p of the result is row p // pairs_per_row of x through expert ids[p], so the host need not see the ids."""
    staged, sums = Pointer(workspace) + thread_index() * matrix.inputs, local_array(2 * MAX_TASK_WIDTH)
    tasks = ceil_div(epilogue.width, task_width)
    for task in shared_loop(pairs * tasks):
        pair, start = task // tasks, task % tasks * task_width
        expert, width = Pointer(ids, torch.int64)[pair], minimum(task_width, epilogue.width - start)
        with when((expert >= 0) & (expert < experts)):
            weight = Weight(held_as, WeightArguments(*of_expert(matrix, held_as, expert)), dtype)
            source = Pointer(x, dtype) + pair // pairs_per_row * matrix.inputs
            weight.stage(((offset, source.load(offset)) for offset in loop(0, matrix.inputs, LANES)), staged)
            for segment in loop(0, epilogue.activation.segments):
                _multiply_rows(
                    weight, segment * epilogue.width + start, width, [staged], [sums + segment * MAX_TASK_WIDTH]
                )
            bias = where(epilogue.bias != 0, epilogue.bias + expert * matrix.rows * dtype.itemsize, 0)
            for row in loop(0, width, LANES):
                finish(
                    epilogue._replace(bias=bias), dtype, pair, start + row, (sums + row, sums + row + MAX_TASK_WIDTH)
                )
