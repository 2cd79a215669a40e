"""Routed experts, read as they are held: a few tokens pair by pair, and more sorted by expert."""

import numpy as np
import torch
from torch import Tensor

from modeling.kernels.cpu import gemv
from modeling.kernels.cpu.compiler import threads_for, workspace
from modeling.kernels.cpu.epilogue import activation_arguments
from modeling.kernels.cpu.language import LANES
from modeling.kernels.cpu.linear import TASKS_PER_THREAD, linear, multiply
from modeling.kernels.cpu.norm import NO_NORM
from modeling.kernels.cpu.operands import fits, is_plain
from modeling.kernels.cpu.weights import of_expert, weight_arguments
from modeling.kernels.reference import experts as reference
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.routing import Routes


def _takes(layer: Stacked, inputs: int, dtype: torch.dtype) -> bool:
    """Whether the kernels can run a layer from its addresses alone."""
    weight, described = layer.weight, weight_arguments(layer.weight)
    if not described or layer.rounding or (isinstance(weight, PackedWeight) and weight.order is not None):
        return False
    return described[1][2] == inputs and fits(layer.bias, (len(weight), described[1][1]), dtype)


def _width(layer: Stacked, activation: Activation | None) -> int:
    return layer.weight.shape[1] // (2 if activation and activation.gated else 1)


def _by_pair(x: Tensor, ids: Tensor, layer: Stacked, activation: Activation | None) -> Tensor:
    """[pairs, width] for the pairs of a token and one of its experts, in one launch. A bad id leaves NaN."""
    described, width, pairs = weight_arguments(layer.weight), _width(layer, activation), ids.numel()
    assert described
    (held_as, matrix), out = described, x.new_full((pairs, width), torch.nan)
    threads, bias = threads_for(pairs * width * x.shape[1]), 0 if layer.bias is None else layer.bias.data_ptr()
    tasks = max(-(-threads * TASKS_PER_THREAD // pairs), -(-width // gemv.MAX_TASK_WIDTH))
    gemv.expert_gemv(held_as, x.dtype)(
        *(threads, x.data_ptr(), pairs, pairs // len(x), ids.data_ptr(), len(layer.weight), *matrix),
        *(out.data_ptr(), width, bias, 0, *activation_arguments(activation)),
        *(-(-width // (tasks * LANES)) * LANES, workspace(threads * x.shape[1])),
    )
    return out


def _by_expert(x: Tensor, runs: list[tuple[int, int, int]], layer: Stacked, activation: Activation | None) -> Tensor:
    """Each of `runs` is an expert, its first row of x, and a count."""
    (_, inputs), dtype, described = x.shape, x.dtype, weight_arguments(layer.weight)
    if not (described and _takes(layer, inputs, dtype)):
        operands = (layer.operands(x[first : first + count], expert) for expert, first, count in runs)
        return torch.cat([linear(*each, None, activation) for each in operands])
    (held_as, matrix), width, size = described, _width(layer, activation), dtype.itemsize
    out = x.new_empty((len(x), width))
    for expert, first, count in runs:
        source, target = x.data_ptr() + first * inputs * size, out.data_ptr() + first * width * size
        bias = 0 if layer.bias is None else layer.bias.data_ptr() + expert * matrix[1] * size
        multiply(
            source,
            count,
            dtype,
            NO_NORM,
            held_as,
            of_expert(matrix, held_as, expert),
            target,
            width,
            bias,
            0,
            activation,
        )
    return out


def mix_experts(
    x: Tensor, routes: Routes, gate_up: Stacked, down: Stacked, activation: Activation, residual: Tensor | None = None
) -> Tensor:
    if not (is_plain(x) and weight_arguments(gate_up.weight) and weight_arguments(down.weight)):
        return reference.mix_experts(x, routes, gate_up, down, activation, residual)
    (tokens, top_k), experts = routes.ids.shape, len(down.weight)
    seldom_shared = tokens == len(x) and (tokens == 1 or 4 * tokens * top_k <= experts)
    if seldom_shared and _takes(gate_up, x.shape[1], x.dtype) and _takes(down, _width(gate_up, activation), x.dtype):
        ids = routes.ids.long().contiguous()
        outputs = _by_pair(_by_pair(x.contiguous(), ids, gate_up, activation), ids, down, None)
        out = (outputs.view(tokens, top_k, -1).float() * routes.weights[..., None]).sum(1)
        return (out if residual is None else out.add_(residual)).to(x.dtype)

    flat_ids = routes.ids.numpy().ravel()
    order, counts = np.argsort(flat_ids, kind="stable"), np.bincount(flat_ids)
    if len(counts) > experts:
        raise IndexError(f"A token is routed to expert {len(counts) - 1} of {experts}.")
    used = np.flatnonzero(counts)
    runs = list(zip(used.tolist(), (counts.cumsum() - counts)[used].tolist(), counts[used].tolist(), strict=True))
    rows = torch.from_numpy(order // top_k)
    outputs = _by_expert(_by_expert(x.index_select(0, rows), runs, gate_up, activation), runs, down, None)
    weighted = outputs * routes.weights.flatten().index_select(0, torch.from_numpy(order))[:, None]
    out = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    return out.index_add_(0, rows, weighted.float()).to(x.dtype)
