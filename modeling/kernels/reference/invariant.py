"""Batch-invariant operations: a token's result has the same bits whatever other tokens come with it.

Each stands in for the operation of the same name. torch's own differ with the batch: a product's blocking depends on
its shape, the tail of an array takes scalar code for functions such as exp, and a lone row is reduced by many threads.
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference import activation as activations
from modeling.kernels.reference import gate as gates
from modeling.kernels.reference import logits as logit_rows
from modeling.kernels.reference import routing as routers
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.elementwise import product, scaled_residual_norm, soft_cap
from modeling.kernels.reference.experts import Stacked, mix_with_shared
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import plain
from modeling.kernels.reference.qkv_norm import qkv_norm
from modeling.kernels.reference.rounding import Rounding, fake_quantise
from modeling.kernels.reference.routing import Routes, Routing
from modeling.kernels.reference.sampling import apply_bitmask, draw, penalise, warp

__all__ = ["activate", "apply_bitmask", "draw", "linear", "mix_experts", "normalise", "route", "summarise", "warp"]
__all__ += ["fake_quantise", "penalise", "product", "qkv_norm", "rounded_linear", "scaled_residual_norm", "soft_cap"]
__all__ += ["add_gated", "mix_with_shared", "sigmoid_gate"]

BLOCK = 16


@functools.cache
def _block_size(shape: torch.Size, dtype: torch.dtype, device: torch.device, threads: int) -> int:
    """BLOCK, if the library gives a row the same bits at every place in a block of that many. None promises it."""
    generator = torch.Generator(device).manual_seed(0)
    weight = torch.empty(shape, dtype=dtype, device=device).uniform_(-1, 1, generator=generator)
    for _ in range(4):
        y = F.linear(weight.new_empty(1, shape[1]).normal_(generator=generator).repeat(BLOCK, 1), weight)
        if not (y == y[0]).all():
            return 1
    return BLOCK


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x @ weight.T + bias, in blocks of one shape. In float32, since 16 bits would hide a fault from `_block_size`."""
    weight = plain(weight).float()
    size = _block_size(weight.shape, weight.dtype, weight.device, torch.get_num_threads())
    block, y = weight.new_zeros(size, x.shape[1]), weight.new_empty(len(x), len(weight))
    for rows, out in zip(x.split(size), y.split(size), strict=True):
        block[: len(rows)] = rows
        out.copy_(F.linear(block, weight)[: len(rows)])
    return (y if bias is None else y.add_(bias)).to(x.dtype)


def activate(x: Tensor, activation: Activation) -> Tensor:
    return torch.cat([activations.activate(row, activation) for row in x.split(1)])


def add_gated(y: Tensor, x: Tensor, weight: Tensor, residual: Tensor | None) -> Tensor:
    gate = torch.cat([logit.sigmoid() for logit in _product(x, weight, None).split(1)])
    return y * gate if residual is None else (y * gate).add_(residual)


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    y = _product(x if norm is None else normalise(x, norm), weight, bias)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)


def rounded_linear(
    x: Tensor, rounding: Rounding, weight: Tensor, bias: Tensor | None, norm: Normalisation | None, *epilogue: Any
) -> Tensor:
    return linear(fake_quantise(x, rounding, norm), weight, bias, None, *epilogue)


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    correction_bias: Tensor | None = None,
    ids: Tensor | None = None,
    norm: Normalisation | None = None,
) -> tuple[Tensor, Routes]:
    x = x if norm is None else normalise(x, norm)
    token_ids = [None] * len(x) if ids is None else ids.split(1)
    routes = [
        routers.route(row.clone(), weight, bias, routing, correction_bias, row_ids)[1]
        for row, row_ids in zip(x.split(1), token_ids, strict=True)
    ]
    return x, Routes(*map(torch.cat, zip(*routes, strict=True)))


def mix_experts(
    x: Tensor, routes: Routes, gate_up: Stacked, down: Stacked, activation: Activation, residual: Tensor | None = None
) -> Tensor:
    def apply(layer: Stacked, expert: int, rows: Tensor) -> Tensor:
        return _product(*layer.operands(rows, expert))

    out = torch.zeros_like(x, dtype=torch.float32) if residual is None else residual.to(torch.float32, copy=True)
    outputs = out.new_empty(*routes.ids.shape, x.shape[1])
    for expert in routes.ids.unique().tolist():
        tokens, indices = (routes.ids == expert).nonzero(as_tuple=True)
        outputs[tokens, indices] = apply(down, expert, activate(apply(gate_up, expert, x[tokens]), activation)).float()
    for weighted in (outputs * routes.weights[..., None]).unbind(1):
        out += weighted
    return out.to(x.dtype)


def sigmoid_gate(x: Tensor, gate: Tensor) -> Tensor:
    return torch.cat([gates.sigmoid_gate(*rows) for rows in zip(x.split(1), gate.split(1), strict=True)])


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    best, totals = zip(*(logit_rows.summarise(row.clone()) for row in logits.split(1)), strict=True)
    return torch.cat(best), torch.cat(totals)
