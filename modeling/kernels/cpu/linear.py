"""The fused linear layer: one kernel for the norm, the product, the activation and the residual."""

import functools
from typing import Any

import torch
from torch import Tensor

from modeling.kernels.cpu import gemm, gemv
from modeling.kernels.cpu.compiler import Launch, has_amx, host_target, threads_for, workspace
from modeling.kernels.cpu.epilogue import activation_arguments
from modeling.kernels.cpu.language import LANES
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
L2_BYTES = 1 << 19


@functools.lru_cache(4096)
def _schedule(
    held_as: Format, dtype: torch.dtype, tokens: int, inputs: int, width: int, threads: int
) -> tuple[Launch, tuple[int, ...], int]:
    """The kernel for a product, the arguments that cut it into tasks, and the size of its workspace."""
    target = host_target()
    pairs = dtype == torch.bfloat16 and target.bfloat16

    def task_width(multiple: int, most: int) -> int:
        tasks = threads * max(TASKS_PER_THREAD, -(-width // (threads * most)))
        return -(-width // (tasks * multiple)) * multiple

    if tokens <= (8 if target.avx512 and not pairs else 4):
        most_tokens = 1 << (tokens - 1).bit_length()
        cuts = (task_width(LANES, gemv.MAX_TASK_WIDTH),)
        return gemv.gemv(held_as, dtype, most_tokens), cuts, threads * most_tokens * inputs
    if tokens * inputs * (2 if pairs else 4) <= L2_BYTES and tokens <= 2 * LANES:
        widths = task_width(LANES, width), LANES
    else:
        widths = (task_width(LANES, gemm.MAX_TASK_WIDTH),) * 2
    return gemm.gemm(held_as, dtype), (*widths, threads), gemm.workspace_size(tokens, inputs, threads)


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
) -> None:
    """`linear` on addresses and arguments that have been checked."""
    threads = threads_for(tokens * matrix[1] * matrix[2])
    launch, cuts, size = _schedule(held_as, dtype, tokens, matrix[2], width, threads)
    function = activation_arguments(activation)
    launch(threads, x, tokens, *norm, *matrix, out, width, bias, residual, *function, *cuts, workspace(size))


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if not (is_plain(x) and x.dim() == 2 and (described := weight_arguments(weight))):
        return reference.linear(x, weight, bias, norm, activation, residual)
    (held_as, matrix), (tokens, inputs), dtype = described, x.shape, x.dtype
    if tokens > AMX_TOKENS and held_as is dtype is torch.bfloat16 and has_amx():
        return reference.linear(x, weight, bias, norm, activation, residual)
    rows = matrix[1]
    width = rows // 2 if activation is not None and activation.gated else rows
    if inputs != matrix[2] or not (fits(bias, (rows,), dtype) and fits(residual, (tokens, width), dtype)):
        return reference.linear(x, weight, bias, norm, activation, residual)
    order = weight.order if isinstance(weight, PackedWeight) else None
    if order is not None or not (prologue := norm_arguments(norm, inputs, dtype)):
        x, prologue = x if norm is None else normalise(x, norm), NO_NORM
        x = x if order is None else x.index_select(1, order)
    x, out = x.contiguous(), x.new_empty((tokens, width))
    bias_at, residual_at = 0 if bias is None else bias.data_ptr(), 0 if residual is None else residual.data_ptr()
    multiply(
        x.data_ptr(), tokens, dtype, prologue, held_as, matrix, out.data_ptr(), width, bias_at, residual_at, activation
    )
    return out


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)
