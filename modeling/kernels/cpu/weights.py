"""Reads a weight as it is held, in 16 or 32 bits or as codes, and widens it in registers."""

import math
from collections.abc import Callable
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
_NIBBLE_ORDER = [lane // 2 + lane % 2 * 8 for lane in range(LANES)]
"""The inputs that the lanes get when 8 bytes of codes are repeated across a vector and shifted."""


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


def of_expert(first: tuple[Any, ...], held_as: Format, expert: int) -> tuple[Any, ...]:
    """The `WeightArguments` of a matrix in a stack, from those of the first."""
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
        self._permuted: bool = beside._permuted if beside else self.bits == 4 and not self._looks_up_pairs
        self.holds_words = held_as == self.word_dtype and not self._permuted

    def run_length(self, block: int) -> int:
        """How many inputs one `reader` serves, of a block that starts at a multiple of its size."""
        return max(math.gcd(self._group, block), self.per_vector)

    def bytes_of(self, row: Value) -> Pointer:
        return Pointer(self._arguments.values, torch.uint8) + minimum(row, self.rows - 1) * self.row_bytes

    def in_lane_order(self, inputs: Value) -> Value:
        """16 inputs, in the order in which `reader` gives their weights."""
        return inputs.shuffle(_NIBBLE_ORDER) if self._permuted else inputs

    def reader(self, row: Value, start: Value) -> Callable[[Value], Value]:
        """From a column to the vector of words there, for the columns of the run at `start`."""
        held = self.bytes_of(row)
        if self.holds_words:
            return lambda column: (held.view(self.word_dtype) + column).view(torch.float32).load()
        if self._looks_up_pairs:
            table = self._table(row, start)
            pairs = as_pairs(table, table).view("i16")

            def read(column: Value) -> Value:
                codes = held.load(column >> 1)
                indices = (codes | codes << 12).view("i16")  # The table is repeated, so a fifth bit does no harm.
                return call("llvm.x86.avx512.permvar.hi.512", pairs, indices, returns="i16", lanes=32).view("float")

            return read
        low = self._float_reader(row, start)
        if self.per_word == 1:
            return low
        high = self._float_reader(row, start + LANES) if self._group % self.per_vector else low
        return lambda column: as_pairs(low(column), high(column + LANES))

    def _scale_and_zero(self, row: Value, start: Value) -> tuple[Value, Operand]:
        scheme = self.held_as
        assert isinstance(scheme, Scheme)
        index = minimum(row, self.rows - 1) * self._arguments.groups
        index = index + start // self._group if self._group else index
        scale = Pointer(self._arguments.scales, scheme.scale_dtype)[index]
        if scheme.scale_dtype == torch.uint8:
            scale = maximum(scale.to("i32") << 23, 1 << 22).view("float")
        if scheme.zeros:
            return scale, Pointer(self._arguments.zeros, torch.uint8)[index].to("i32").broadcast().to("float")
        return scale, scheme.zero_point

    def _table(self, row: Value, start: Value) -> Value:
        """The value of each 4-bit code."""
        assert isinstance(self.held_as, Scheme)
        scale, zero = self._scale_and_zero(row, start)
        return (constant(TABLES.get(self.held_as.quant_type, range(LANES)), "float") - zero) * scale

    def _float_reader(self, row: Value, start: Value) -> Callable[[Value], Value]:
        held, scheme = self.bytes_of(row), self.held_as
        if not isinstance(scheme, Scheme):
            return lambda column: self.in_lane_order(held.view(scheme).load(column))
        if scheme.bits == 4:
            table, shifts = self._table(row, start), constant([4 * (lane // 2) for lane in range(LANES)], "i32")

            def read(column: Value) -> Value:
                codes = (held + (column >> 1)).view(torch.int64)[0]
                return look_up(table, codes.broadcast(LANES // 2).view("i32") >> shifts)

            return read
        scale, zero = self._scale_and_zero(row, start)
        if scheme.quant_type == "e4m3":  # Moved into a float16, its bits mean 2 ** -8 of its value.
            scale = scale * 256.0
            return lambda at: ((held.load(at).to("i8").to("i16") << 7) & ~0x4000).view("half").to("float") * scale
        if scheme.zeros:
            return lambda column: (held.load(column).to("float") - zero) * scale
        return lambda column: fma(held.load(column).to("float"), scale, scale * -zero)
