"""Reads a weight as it is held, in 16 or 32 bits or as codes, and widens it in registers."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from modeling.kernels.cpu.compiler import Address, Int
from modeling.kernels.cpu.language import (
    LANES,
    Operand,
    Pointer,
    Target,
    Value,
    call,
    constant,
    fma,
    local_array,
    loop,
    maximum,
    minimum,
    tracing,
)
from modeling.kernels.cpu.operands import FLOATS
from modeling.kernels.cpu.vectors import as_pairs, look_up
from modeling.kernels.reference.narrow import INPUT_MULTIPLE, NarrowWeight
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import TABLES, Scheme

Format: TypeAlias = torch.dtype | Scheme
CACHE_LINE = 64
_ZEROS = 256


def _nibble_order(lanes: int) -> list[int]:
    """The inputs that so many lanes get, when their 4-bit codes are repeated across a vector and shifted."""
    if lanes == LANES:
        return [lane // 2 + lane % 2 * 8 for lane in range(lanes)]
    return [lane // 8 + lane % 8 * 4 for lane in range(lanes)]


class WeightArguments(NamedTuple):
    """A contiguous matrix. `scales` and `zeros` have `groups` values a row."""

    values: Address
    rows: Int
    inputs: Int
    row_bytes: Int
    scales: Address
    zeros: Address
    groups: Int


def weight_arguments(weight: Tensor) -> tuple[Format, tuple[Any, ...]] | None:
    """The format and the `WeightArguments` of a matrix, or of a stack's first. None if the kernels do not take it."""
    if isinstance(weight, PackedWeight):
        (codes, scales, zeros), scheme, (rows, inputs) = weight.parts, weight.scheme, weight.extent[-2:]
        whole = codes.is_contiguous() and scales.is_contiguous() and (zeros is None or zeros.is_contiguous())
        if inputs % INPUT_MULTIPLE or scheme.group % LANES or scheme.interleaved or not (whole and codes.is_cpu):
            return None
        zeros_at = 0 if zeros is None else zeros.data_ptr()
        return scheme, (codes.data_ptr(), rows, inputs, codes.shape[-1], scales.data_ptr(), zeros_at, scales.shape[-1])
    if type(weight) is NarrowWeight:
        weight = weight.stored
    shape, dtype = weight.shape, weight.dtype
    rows, inputs = shape[-2], shape[-1]
    if inputs % INPUT_MULTIPLE or not (dtype in FLOATS and weight.is_cpu and weight.is_contiguous()):
        return None
    if weight.requires_grad and torch.is_grad_enabled():
        return None
    return dtype, (weight.data_ptr(), rows, inputs, inputs * dtype.itemsize, 0, 0, 0)


def of_expert(first: tuple[Any, ...], held_as: Format, expert: Any) -> tuple[Any, ...]:
    """The `WeightArguments` of a matrix in a stack, from those of the first. It serves kernels too."""
    values, rows, inputs, row_bytes, scales, zeros, groups = first
    if isinstance(held_as, Scheme):
        scales, zeros = scales + expert * rows * groups * held_as.scale_dtype.itemsize, zeros + expert * rows * groups
    return values + expert * rows * row_bytes, rows, inputs, row_bytes, scales, zeros, groups


def word_dtype(dtype: torch.dtype, target: Target) -> torch.dtype:
    """What activations of `dtype` are multiplied in. A word is a float32 or a pair of bfloat16."""
    return dtype if dtype == torch.bfloat16 and target.bfloat16 else torch.float32


class Weight:
    """A weight inside a kernel, read as vectors of words. Rows past its end read as the last one."""

    def __init__(
        self, held_as: Format, arguments: WeightArguments, dtype: torch.dtype, beside: "Weight | None" = None
    ) -> None:
        """A plain weight `beside` another one meets the same inputs, so it is read in that one's order."""
        self.held_as, self._arguments = held_as, arguments
        self.rows, self.inputs, self.row_bytes = arguments.rows, arguments.inputs, arguments.row_bytes
        self.bits = held_as.bits if isinstance(held_as, Scheme) else 8 * held_as.itemsize
        self.word_dtype = word_dtype(dtype, tracing.get().target)
        self.per_word = 4 // self.word_dtype.itemsize
        self.per_vector = LANES * self.per_word
        self._group = held_as.group if isinstance(held_as, Scheme) else 0
        self._looks_up_pairs = self.bits == 4 and self.per_word == 2 and self._group % self.per_vector == 0
        self._order: list[int] | None = beside._order if beside else None
        if self._looks_up_pairs:
            self._order = _nibble_order(self.per_vector)
        elif self.bits == 4:
            self._order = [first + lane for first in range(0, self.per_vector, LANES) for lane in _nibble_order(LANES)]
        self.reordered = self._order is not None
        self.holds_words = held_as == self.word_dtype and not self.reordered
        if self.bits == 4:
            self._integers = local_array(_ZEROS + LANES) + _ZEROS
            for first in range(-_ZEROS, LANES, LANES):
                self._integers.store(first, constant(range(first, first + LANES), "float"))

    def bytes_of(self, row: Value) -> Pointer:
        return Pointer(self._arguments.values, torch.uint8) + minimum(row, self.rows - 1) * self.row_bytes

    def stage(self, inputs: Iterator[tuple[Value, Value]], target: Pointer) -> None:
        """Write a token's `inputs` as words, in the order in which `vectors` gives their weights."""
        for offset, vector in inputs:
            target.view(self.word_dtype).store(offset, vector)
        for word in loop(0, self.inputs // self.per_word, LANES) if self._order else ():
            target.store(word, self._in_order(target.load(word)))

    def vectors(
        self, rows: list[Value], first: Operand, stop: Value, prefetch: int = 0
    ) -> Iterator[tuple[Value, list[Value]]]:
        """A loop from the column `first`, a multiple of 128, to `stop`: a word's index, and each row's vector.

        The bytes that lie `prefetch` ahead in each row are asked for.
        """
        line = max(math.gcd(self._group, CACHE_LINE * 8 // self.bits), self.per_vector)
        whole = stop & -line
        for start, end, step in [(first, whole, line), (whole, stop, INPUT_MULTIPLE)][: 1 + (line > INPUT_MULTIPLE)]:
            for column in loop(start, end, step):
                readers = [self._reader(row, column) for row in rows]
                for row in rows if prefetch else ():
                    self.bytes_of(row).prefetch((column * self.bits >> 3) + prefetch, level=1)
                for offset in range(0, step, self.per_vector):
                    word = (column >> self.per_word - 1) + offset // self.per_word
                    yield word, [read(offset) for read in readers]

    def _in_order(self, words: Value) -> Value:
        if not self._order:
            return words
        return words.view("i16" if self.per_word == 2 else "float").shuffle(self._order).view("float")

    def _reader(self, row: Value, column: Value) -> Callable[[int], Value]:
        """From an offset to the vector of words there, as far as they have the scale of `column`."""
        held = self.bytes_of(row) + (column >> 1 if self.bits == 4 else column * (self.bits // 8))
        if self.held_as == self.word_dtype:
            return lambda offset: self._in_order(held.view(torch.float32).load(offset // self.per_word))
        if self._looks_up_pairs:
            table = self._table(row, column)
            pairs = as_pairs(table, table).view("i16")  # Since the table is repeated, a fifth bit does no harm.
            shifts = constant([lane // 8 * 4 for lane in range(self.per_vector)], "i16")

            def read(offset: int) -> Value:
                indices = (held + offset // 2).repeated(16).view("i16") >> shifts
                return call("llvm.x86.avx512.permvar.hi.512", pairs, indices, returns="i16", lanes=32).view("float")

            return read
        low = self._float_reader(held, row, column)
        high = self._float_reader(held, row, column + LANES) if self._group % self.per_vector else low
        read_words = low if self.per_word == 1 else lambda offset: as_pairs(low(offset), high(offset + LANES))
        return read_words if self.bits == 4 else lambda offset: self._in_order(read_words(offset))

    def _scale_and_zero(self, row: Value, start: Value) -> tuple[Value, Operand]:
        scheme = self.held_as
        assert isinstance(scheme, Scheme)
        index = minimum(row, self.rows - 1) * self._arguments.groups
        index = index + start.unsigned_divide(self._group) if self._group else index
        scale = Pointer(self._arguments.scales, scheme.scale_dtype)[index]
        if scheme.scale_dtype == torch.uint8:
            scale = maximum(scale.to("i32") << 23, 1 << 22).view("float")
        if scheme.zeros:
            return scale, Pointer(self._arguments.zeros, torch.uint8)[index]
        return scale, scheme.zero_point

    def _table(self, row: Value, start: Value) -> Value:
        """The value of each 4-bit code."""
        assert isinstance(self.held_as, Scheme)
        scale, zero = self._scale_and_zero(row, start)
        levels = TABLES.get(self.held_as.quant_type)
        return (constant(levels, "float") if levels else self._integers.load(-zero)) * scale

    def _float_reader(self, held: Pointer, row: Value, start: Value) -> Callable[[int], Value]:
        scheme = self.held_as
        if not isinstance(scheme, Scheme):
            return held.view(scheme).load
        if scheme.bits == 4:
            table, shifts = self._table(row, start), constant([4 * (lane // 2) for lane in range(LANES)], "i32")
            return lambda offset: look_up(table, (held + offset // 2).repeated(8).view("i32") >> shifts)
        scale, zero = self._scale_and_zero(row, start)
        if scheme.quant_type == "e4m3":  # Moved into a float16, its bits mean 2 ** -8 of its value.
            scale = scale * 256.0
            return lambda at: ((held.load(at).to("i8").to("i16") << 7) & ~0x4000).view("half").to("float") * scale
        if scheme.zeros:
            return lambda column: (held.load(column) - zero).to("float") * scale
        return lambda column: fma(held.load(column).to("float"), scale, scale * -zero)
