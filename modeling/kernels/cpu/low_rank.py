"""An unmerged LoRA update inside the kernels of a product: up @ down @ x joins the sums before the epilogue."""

from typing import Any, NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Int
from modeling.kernels.cpu.language import LANES, Operand, Pointer, Value, Variable, maximum, minimum, when
from modeling.kernels.cpu.vectors import ceil_div
from modeling.kernels.cpu.weights import WeightArguments
from modeling.kernels.reference.lora import SPAN_OUTPUTS


class LowRank(NamedTuple):
    """`LoRAWeights` in the activations' dtype, and `TokenAdapters`, or with `indices` 0, none."""

    down: Address
    up: Address
    rank: Int
    indices: Address
    starts: Address
    spans: Address
    """The bounds of `RankSpans`."""

    def down_matrix(self, base: WeightArguments, dtype: torch.dtype) -> WeightArguments:
        return base._replace(values=self.down, rows=self.rank, row_bytes=base.inputs * dtype.itemsize)

    def up_row(self, base: WeightArguments, dtype: torch.dtype, first: Value, index: Operand) -> Pointer:
        return Pointer(self.up, dtype) + minimum(first + index, base.rows - 1) * self.rank

    def ranks_of(self, token: Value) -> tuple[Value, Value]:
        """The first of a token's own ranks, and their end."""
        first, end = Variable(0), Variable(self.rank)
        with when(self.indices != 0):
            bounds = Pointer(self.starts, torch.int32) + Pointer(self.indices, torch.int32)[token]
            first.set(bounds[0])
            end.set(bounds[1])
        return first.get(), end.get()

    def ranks_in_use(self, base: WeightArguments, token: Value, row: Value) -> tuple[Value, Value]:
        """As `ranks_of`, less those at which 16 rows of `up` are zero."""
        (first, end), adapter = self.ranks_of(token), Variable(0)
        with when(self.indices != 0):
            adapter.set(Pointer(self.indices, torch.int32)[token])
        spans = Pointer(self.spans, torch.int32) + adapter * ceil_div(base.rows, SPAN_OUTPUTS) * 2
        low, high = (spans + minimum(at, base.rows - 1) // SPAN_OUTPUTS * 2 for at in (row, row + (LANES - 1)))
        return maximum(first, minimum(low[0], high[0])), minimum(end, maximum(low[1], high[1]))


NO_LOW_RANK: tuple[Any, ...] = (0,) * len(LowRank._fields)
