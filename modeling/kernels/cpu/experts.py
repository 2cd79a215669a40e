"""Routed experts: two launches of the linear kernel for each expert that has tokens."""

import numpy as np
import torch
from torch import Tensor

from modeling.kernels.cpu.linear import linear, multiply
from modeling.kernels.cpu.norm import NO_NORM
from modeling.kernels.cpu.operands import fits, is_plain
from modeling.kernels.cpu.weights import of_expert, weight_arguments
from modeling.kernels.reference import experts as reference
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.routing import Routes


def _grouped_linear(
    x: Tensor, layer: Stacked, runs: list[tuple[int, int, int]], activation: Activation | None
) -> Tensor:
    """Each of `runs` is an expert, its first row of x, and a count."""
    weight, bias, dtype = layer.weight, layer.bias, x.dtype
    described = weight_arguments(weight)
    assert described
    rows, inputs = described[1][1:3]
    reordered = isinstance(weight, PackedWeight) and weight.order is not None
    if (
        layer.rounding
        or reordered
        or inputs != x.shape[1]
        or not (bias is None or fits(bias, (len(bias), rows), dtype))
    ):
        operands = (layer.operands(x[first : first + count], expert) for expert, first, count in runs)
        return torch.cat([linear(*each, None, activation) for each in operands])
    width = rows // 2 if activation and activation.gated else rows
    out, size = x.new_empty((len(x), width)), dtype.itemsize
    for expert, first, count in runs:
        source, target = x.data_ptr() + first * inputs * size, out.data_ptr() + first * width * size
        added = 0 if bias is None else bias.data_ptr() + expert * rows * size
        matrix = of_expert(described[1], described[0], expert)
        multiply(source, count, dtype, NO_NORM, described[0], matrix, target, width, added, 0, activation)
    return out


def mix_experts(
    x: Tensor, routes: Routes, gate_up: Stacked, down: Stacked, activation: Activation, residual: Tensor | None = None
) -> Tensor:
    if not (is_plain(x) and weight_arguments(gate_up.weight) and weight_arguments(down.weight)):
        return reference.mix_experts(x, routes, gate_up, down, activation, residual)
    ids = routes.ids.numpy().ravel()
    order = np.argsort(ids, kind="stable")
    counts = np.bincount(ids)
    if len(counts) > len(down.weight):
        raise IndexError(f"A token is routed to expert {len(counts) - 1} of {len(down.weight)}.")
    experts = np.flatnonzero(counts)
    runs = list(
        zip(experts.tolist(), (counts.cumsum() - counts)[experts].tolist(), counts[experts].tolist(), strict=True)
    )
    tokens = torch.from_numpy(order // routes.ids.shape[1])
    outputs = _grouped_linear(_grouped_linear(x.index_select(0, tokens), gate_up, runs, activation), down, runs, None)
    weighted = outputs * routes.weights.flatten().index_select(0, torch.from_numpy(order))[:, None]
    out = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    return out.index_add_(0, tokens, weighted.float()).to(x.dtype)
