"""The fused linear layer: one kernel for the norm, the product, the activation and the residual."""

import functools
from typing import Any

import torch
from torch import Tensor

from modeling.kernels.cpu import gemm, gemv
from modeling.kernels.cpu.compiler import Launch, has_amx, host_target, threads_for, workspace
from modeling.kernels.cpu.epilogue import activation_arguments
from modeling.kernels.cpu.language import LANES
from modeling.kernels.cpu.low_rank import NO_LOW_RANK
from modeling.kernels.cpu.norm import NO_NORM, norm_arguments, normalise
from modeling.kernels.cpu.operands import fits, is_plain
from modeling.kernels.cpu.weights import Format, weight_arguments
from modeling.kernels.reference import linear as reference
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding, fake_quantise

TASKS_PER_THREAD = 4
"""More than one, so that a slow or busy core holds the others up less."""
AMX_TOKENS = 32
"""Above this, bfloat16 is left to torch on processors with AMX, which torch uses and these kernels do not."""


@functools.lru_cache(4096)
def _schedule(
    held_as: Format, dtype: torch.dtype, tokens: int, inputs: int, width: int, rank: int, threads: int
) -> tuple[Launch, tuple[int, ...], int]:
    """The kernel for a product, the arguments that cut it into tasks, and the size of its workspace."""
    target = host_target()

    def task_width(most: int) -> int:
        tasks = threads * max(TASKS_PER_THREAD, -(-width // (threads * most)))
        return -(-width // (tasks * LANES)) * LANES

    if tokens <= (8 if target.avx512 else 4):
        most_tokens = 1 << (tokens - 1).bit_length()
        size = gemv.workspace_size(most_tokens, inputs, rank, threads)
        return gemv.gemv(held_as, dtype, rank > 0, most_tokens), (task_width(gemv.MAX_TASK_WIDTH), threads), size
    one_tile = tokens <= LANES  # It stays in the cache, so rows can be read in order.
    widths = (task_width(gemv.MAX_TASK_WIDTH), LANES) if one_tile else (task_width(gemm.MAX_TASK_WIDTH),) * 2
    return gemm.gemm(held_as, dtype, rank > 0), (*widths, threads), gemm.workspace_size(tokens, inputs, rank, threads)


def multiply(
    x: int,
    tokens: int,
    dtype: torch.dtype,
    norm: tuple[Any, ...],
    held_as: Format,
    matrix: tuple[Any, ...],
    out: int,
    width: int,
    bias: int,
    residual: int,
    activation: Activation | None,
    lora: tuple[Any, ...] = NO_LOW_RANK,
) -> None:
    """`linear` on addresses and arguments that have been checked."""
    threads = threads_for(tokens * matrix[1] * matrix[2])
    launch, cuts, size = _schedule(held_as, dtype, tokens, matrix[2], width, lora[2], threads)
    function = activation_arguments(activation)
    launch(threads, x, tokens, *norm, *matrix, *lora, out, width, bias, residual, *function, *cuts, workspace(size))


def try_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Normalisation | None,
    activation: Activation | None,
    residual: Tensor | None,
    lora: tuple[Any, ...] = NO_LOW_RANK,
) -> Tensor | None:
    """`linear`, with the values of a `LowRank` update, or None if the kernels do not take these operands."""
    if not (is_plain(x) and len(shape := x.shape) == 2 and (described := weight_arguments(weight))):
        return None
    (held_as, matrix), (tokens, inputs), dtype = described, shape, x.dtype
    rows = matrix[1]
    width = rows // 2 if activation is not None and activation.gated else rows
    if inputs != matrix[2] or not (fits(bias, (rows,), dtype) and fits(residual, (tokens, width), dtype)):
        return None
    order = weight.order if isinstance(weight, PackedWeight) else None
    if (tokens > AMX_TOKENS and held_as is dtype is torch.bfloat16 and has_amx()) or (order is not None and lora[2]):
        return None
    if order is not None or not (prologue := norm_arguments(norm, inputs, dtype)):
        x, prologue = x if norm is None else normalise(x, norm), NO_NORM
        x = x if order is None else x.index_select(1, order)
    x, out = x.contiguous(), x.new_empty((tokens, width))
    addends = 0 if bias is None else bias.data_ptr(), 0 if residual is None else residual.data_ptr()
    multiply(x.data_ptr(), tokens, dtype, prologue, held_as, matrix, out.data_ptr(), width, *addends, activation, lora)
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    out = try_linear(x, weight, bias, norm, activation, residual)
    return reference.linear(x, weight, bias, norm, activation, residual) if out is None else out


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)
