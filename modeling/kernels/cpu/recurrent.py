"""Recurrent layers, token after token, with each head's state in the processor's cache and updated in place."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Float, Int, kernel
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    Variable,
    fma,
    full,
    intrinsic,
    local_array,
    loop,
    maximum,
    minimum,
    rounded,
    shared_loop,
    when,
)
from modeling.kernels.cpu.vectors import ceil_div, exp, fill, reduce_each, sigmoid, softplus, total
from modeling.kernels.reference.delta_rule import L2_NORM_EPS

CHANNELS_PER_TASK = 256


class Requests(NamedTuple):
    """`table` is int64 [size, 4]: a request's first token, its end, its row in the state, and whether it has begun."""

    table: Address
    size: Int

    def tasks(self, parts: Value) -> Iterator[tuple[Value, ...]]:
        """A shared loop over so many parts of each request: the part, and the request's four fields."""
        for task in shared_loop(self.size * parts):
            yield task % parts, *(Pointer(self.table, torch.int64)[task // parts * 4 + field] for field in range(4))


class Rows(NamedTuple):
    """A tensor that is contiguous but for its first axis."""

    address: Address
    stride: Int

    def row(self, index: Value, dtype: torch.dtype = torch.float32) -> Pointer:
        return Pointer(self.address, dtype) + index * self.stride


def _taps(weight: Pointer, count: int) -> list[Value]:
    """The columns of [16, count] values."""
    vectors, columns = [weight.load(index * LANES) for index in range(count)], []
    for tap in range(count):
        column, places = vectors[0], [divmod(lane * count + tap, LANES) for lane in range(LANES)]
        for index, vector in enumerate(vectors):
            order = [LANES + place if source == index else lane for lane, (source, place) in enumerate(places)]
            column = column.shuffle(order, vector)
        columns.append(column)
    return columns


@kernel
def convolve(
    dtype: torch.dtype,
    history_dtype: torch.dtype,
    conv_kernel: int,
    gated: bool,
    /,
    requests: Requests,
    channels: Int,
    x: Rows,
    input_gate: Rows,
    output_gate: Rows,
    weight: Address,
    bias: Address,
    history: Rows,
    out: Address,
) -> None:
    """The causal convolution, which advances `history`. If `gated` it is LFM2's, or else silu of it in float32."""
    for part, first, end, row, resumes in requests.tasks(ceil_div(channels, CHANNELS_PER_TASK)):
        for channel in loop(part * CHANNELS_PER_TASK, minimum((part + 1) * CHANNELS_PER_TASK, channels), LANES):
            taps, kept = (
                _taps(Pointer(weight, dtype) + channel * conv_kernel, conv_kernel),
                history.row(row, history_dtype),
            )
            window, shift = [Variable(full(0)) for _ in range(conv_kernel - 1)], Variable(full(0))
            with when(resumes != 0):
                for index, held in enumerate(window):
                    held.set(kept.load(index * channels + channel))
            with when(bias != 0):
                shift.set(Pointer(bias, dtype).load(channel))
            for token in loop(first, end):
                new = x.row(token, dtype).load(channel)
                new = rounded(new * input_gate.row(token, dtype).load(channel), dtype) if gated else new
                seen, y = [*(held.get() for held in window), new], shift.get()
                for vector, tap in zip(seen, taps, strict=True):
                    y = fma(vector, tap, y)
                for held, vector in zip(window, seen[1:], strict=True):
                    held.set(vector)
                factor = output_gate.row(token, dtype).load(channel) if gated else sigmoid(y)
                Pointer(out, dtype if gated else torch.float32).store(token * channels + channel, y * factor)
            for index, held in enumerate(window):
                kept.store(index * channels + channel, held)


def _to_length(source: Pointer, size: int, length: float, target: Pointer) -> None:
    vectors, squares = [source.load(offset) for offset in range(0, size, LANES)], full(0)
    for vector in vectors:
        squares = fma(vector, vector, squares)
    scale = length / intrinsic("sqrt", total(squares) + L2_NORM_EPS)
    for index, vector in enumerate(vectors):
        target.store(index * LANES, vector * scale)


@kernel
def delta_rule(
    dtype: torch.dtype,
    key_dim: int,
    value_dim: int,
    by_channel: bool,
    max_beta: float,
    min_log_decay: float | None,
    /,
    requests: Requests,
    key_heads: Int,
    heads: Int,
    convolved: Rows,
    b: Rows,
    a: Rows,
    dt_bias: Address,
    a_log: Address,
    memory: Rows,
    out: Address,
) -> None:
    """The gated delta rule, or if the decay is `by_channel`, KDA. The columns of a state do not meet."""
    width = math.gcd(value_dim, 4 * LANES)
    offsets = range(0, width, LANES)
    q, k, decay = (local_array(key_dim) for _ in range(3))

    def decay_of(x: Value, rate: Value) -> Value:
        return exp(-rate * softplus(x) if min_log_decay is None else sigmoid(x * rate) * min_log_decay)

    for head, first, end, row, resumes in requests.tasks(heads):
        state, rate = memory.row(row) + head * key_dim * value_dim, exp(Pointer(a_log)[head])
        with when(resumes == 0):
            fill(state, key_dim * value_dim)
        key_start = head // (heads // key_heads) * key_dim
        for column in loop(0, value_dim, width):
            for token in loop(first, end):
                inputs = convolved.row(token)
                _to_length(inputs + key_start, key_dim, key_dim**-0.5, q)
                _to_length(inputs + (key_heads * key_dim + key_start), key_dim, 1.0, k)
                if by_channel:
                    for channel in loop(head * key_dim, (head + 1) * key_dim, LANES):
                        shifted = a.row(token, dtype).load(channel) + Pointer(dt_bias).load(channel)
                        decay.store(channel - head * key_dim, decay_of(shifted, rate))
                else:
                    factor = decay_of(a.row(token, dtype)[head] + Pointer(dt_bias)[head], rate)
                predicted, results = ([Variable(full(0)) for _ in offsets] for _ in range(2))
                for index in loop(0, key_dim):
                    weight = k[index] * decay[index] if by_channel else k[index]
                    for offset, held in zip(offsets, predicted, strict=True):
                        held.set(fma(state.load(index * value_dim + column + offset), weight, held))
                v = inputs + (2 * key_heads * key_dim + head * value_dim + column)
                beta = sigmoid(b.row(token, dtype)[head]) * max_beta
                writes = [
                    (v.load(offset) - (held if by_channel else held * factor)) * beta
                    for offset, held in zip(offsets, predicted, strict=True)
                ]
                for index in loop(0, key_dim):
                    cells, key, query = state + (index * value_dim + column), k[index], q[index]
                    kept = decay[index] if by_channel else factor
                    for offset, write, held in zip(offsets, writes, results, strict=True):
                        cells.store(offset, updated := fma(cells.load(offset), kept, write * key))
                        held.set(fma(updated, query, held))
                for offset, held in zip(offsets, results, strict=True):
                    Pointer(out, dtype).store((token * heads + head) * value_dim + column + offset, held)


@kernel
def selective_scan(
    dtype: torch.dtype,
    /,
    requests: Requests,
    heads: Int,
    head_dim: Int,
    groups: Int,
    state_size: Int,
    convolved: Rows,
    dt: Rows,
    dt_bias: Address,
    least_dt: Float,
    most_dt: Float,
    a_log: Address,
    skip: Address,
    memory: Rows,
    out: Address,
) -> None:
    """Mamba-2's SSM."""
    for head, first, end, row, resumes in requests.tasks(heads):
        state, rate = memory.row(row) + head * head_dim * state_size, -exp(Pointer(a_log)[head])
        with when(resumes == 0):
            fill(state, head_dim * state_size)
        for token in loop(first, end):
            step = minimum(maximum(softplus(dt.row(token, dtype)[head] + Pointer(dt_bias)[head]), least_dt), most_dt)
            x, decay = convolved.row(token) + head * head_dim, exp(rate * step)
            b = convolved.row(token) + (heads * head_dim + head // (heads // groups) * state_size)
            for channel in loop(0, head_dim, LANES):
                sums = [Variable(full(0)) for _ in range(LANES)]
                for offset in loop(0, state_size, LANES):
                    written, read = b.load(offset) * step, b.load(groups * state_size + offset)
                    for lane, held in enumerate(sums):
                        cells = state + (channel + lane) * state_size
                        cells.store(offset, updated := fma(cells.load(offset), decay, written * x[channel + lane]))
                        held.set(fma(updated, read, held))
                y = fma(x.load(channel), Pointer(skip)[head], reduce_each(sums))
                Pointer(out, dtype).store((token * heads + head) * head_dim + channel, y)
