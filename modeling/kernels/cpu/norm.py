"""RMSNorm and LayerNorm, alone and as the prologue of other kernels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling.kernels.cpu.compiler import Address, Float, Int, kernel, threads_for
from modeling.kernels.cpu.language import LANES, Pointer, Value, Variable, fma, full, intrinsic, loop, shared_loop, when
from modeling.kernels.cpu.operands import fits, is_plain
from modeling.kernels.cpu.vectors import ceil_div, total
from modeling.kernels.reference import norm as reference
from modeling.kernels.reference.norm import Normalisation

ROWS_PER_TASK = 8


class NormArguments(NamedTuple):
    """A `Normalisation`, or with `present` 0, none."""

    present: Int
    weight: Address
    eps: Float
    bias: Address
    centred: Int
    offset: Float


NO_NORM = (0, 0, 0.0, 0, 0, 0.0)


def norm_arguments(norm: Normalisation | None, size: int, dtype: torch.dtype) -> tuple[Any, ...] | None:
    """The values of `NormArguments`, or None if the kernels do not take this norm."""
    if norm is None:
        return NO_NORM
    weight, eps, bias, centred, offset = norm
    if not (fits(weight, (size,), dtype) and (bias is None or fits(bias, (size,), dtype))):
        return None
    return 1, 0 if weight is None else weight.data_ptr(), eps, 0 if bias is None else bias.data_ptr(), centred, offset


def normalised(row: Pointer, size: Value, norm: NormArguments, dtype: torch.dtype) -> Iterator[tuple[Value, Value]]:
    """A loop over the offsets and the vectors of a row after `norm`, whose weight and bias are in `dtype`."""
    mean, scale = Variable(0.0), Variable(1.0)
    with when(norm.centred != 0):
        sums = Variable(full(0))
        for offset in loop(0, size, LANES):
            sums += row.load(offset)
        mean.set(total(sums) / size.to("float"))
    with when(norm.present != 0):
        squares = Variable(full(0))
        for offset in loop(0, size, LANES):
            centred = row.load(offset) - mean
            squares.set(fma(centred, centred, squares))
        scale.set(1.0 / intrinsic("sqrt", total(squares) / size.to("float") + norm.eps))
    for offset in loop(0, size, LANES):
        vector = Variable((row.load(offset) - mean) * scale)
        with when(norm.weight != 0):
            vector.set(vector * (Pointer(norm.weight, dtype).load(offset) + norm.offset))
        with when(norm.bias != 0):
            vector += Pointer(norm.bias, dtype).load(offset)
        yield offset, vector.get()


@kernel
def _normalise(
    dtype: torch.dtype, /, x: Address, rows: Int, size: Int, norm: NormArguments, residual: Address, out: Address
) -> None:
    for task in shared_loop(ceil_div(rows, ROWS_PER_TASK)):
        for row in loop(task * ROWS_PER_TASK, (task + 1) * ROWS_PER_TASK):
            with when(row < rows):
                for offset, vector in normalised(Pointer(x, dtype) + row * size, size, norm, dtype):
                    result = Variable(vector)
                    with when(residual != 0):
                        result += Pointer(residual, dtype).load(row * size + offset)
                    Pointer(out, dtype).store(row * size + offset, result)


def normalise(x: Tensor, norm: Normalisation, residual: Tensor | None = None) -> Tensor:
    shape, dtype = x.shape, x.dtype
    arguments = is_plain(x) and shape[-1] % LANES == 0 and norm_arguments(norm, shape[-1], dtype)
    if not (arguments and fits(residual, shape, dtype)):
        return reference.normalise(x, norm, residual)
    x = x.contiguous()
    out, count = torch.empty_like(x), x.numel()
    added = 0 if residual is None else residual.data_ptr()
    _normalise(dtype)(
        threads_for(count), x.data_ptr(), count // shape[-1], shape[-1], *arguments, added, out.data_ptr()
    )
    return out
