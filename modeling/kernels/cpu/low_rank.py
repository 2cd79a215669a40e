"""An unmerged LoRA update inside the kernels of a product: up @ down @ x joins the sums before the epilogue."""

from typing import Any, NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Int
from modeling.kernels.cpu.language import Operand, Pointer, Value, Variable, minimum, when
from modeling.kernels.cpu.weights import WeightArguments


class LowRank(NamedTuple):
    """`LoRAWeights` in the activations' dtype, and `TokenAdapters`, or with `indices` 0, none."""

    down: Address
    up: Address
    rank: Int
    indices: Address
    starts: Address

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


NO_LOW_RANK: tuple[Any, ...] = (0,) * len(LowRank._fields)
