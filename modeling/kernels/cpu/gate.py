"""Gates on the outputs of heads, with or without an RMSNorm of each head."""

import torch
from torch import Tensor

from modeling.kernels.cpu.compiler import Address, Int, kernel, threads_for
from modeling.kernels.cpu.language import LANES, Pointer, loop, shared_loop, where
from modeling.kernels.cpu.norm import NormArguments, norm_arguments, normalised
from modeling.kernels.cpu.operands import is_plain
from modeling.kernels.cpu.pages import Heads
from modeling.kernels.cpu.vectors import sigmoid
from modeling.kernels.reference import gate as reference
from modeling.kernels.reference.norm import Normalisation


@kernel
def _gate(
    dtype: torch.dtype, /, tokens: Int, x: Heads, gate: Heads, norm: NormArguments, out: Address, silu: Int
) -> None:
    """The gate goes through silu, or else through a sigmoid."""
    for token in shared_loop(tokens):
        for head in loop(0, x.heads):
            row, gates = (
                Pointer(t.address, dtype) + (token * t.token_stride + head * t.head_stride) for t in (x, gate)
            )
            for offset, vector in normalised(row, x.size, norm, dtype):
                factor = sigmoid(logit := gates.load(offset)) * where(silu != 0, logit, 1.0)
                Pointer(out, dtype).store((token * x.heads + head) * x.size + offset, vector * factor)


def _gated(x: Tensor, gate: Tensor, norm: Normalisation | None, silu: bool = False) -> Tensor | None:
    if not (is_plain(x) and is_plain(gate) and x.dim() == 3 and (x.shape, x.dtype) == (gate.shape, gate.dtype)):
        return None
    (tokens, *sizes), strides = x.shape, (x.stride(), gate.stride())
    if sizes[1] % LANES or strides[0][2] != 1 or strides[1][2] != 1:
        return None
    if not (arguments := norm_arguments(norm, sizes[1], x.dtype)):
        return None
    heads = x.data_ptr(), *sizes, *strides[0][:2], gate.data_ptr(), *sizes, *strides[1][:2]
    out = x.new_empty(x.shape)
    _gate(x.dtype)(threads_for(x.numel() * 4), tokens, *heads, *arguments, out.data_ptr(), silu)
    return out


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    out = _gated(x, gate, None)
    return reference.sigmoid_gate(x, gate) if out is None else out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float, silu: bool = True) -> Tensor:
    out = _gated(x, gate, Normalisation(weight, eps), silu)
    return reference.gated_norm(x, gate, weight, eps, silu) if out is None else out
