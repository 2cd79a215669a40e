"""The routed experts of an MoE layer in Triton. No shape depends on the routes, so nothing waits for the host.

A pair is one token with one of its experts. A few pairs are GEMVs. More are sorted by expert for a grouped GEMM:
`hopper_gemm` for quantised experts where it applies, and else the portable one.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Shared, Stacked
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton.experts.gemv import moe_gemv
from modeling.kernels.triton.experts.grouped_gemm import grouped_mlp, layer_inputs
from modeling.kernels.triton.experts.sort import permute
from modeling.kernels.triton.launch import pdl, pdl_wait
from modeling.kernels.triton.linear.gemm import Epilogue
from modeling.kernels.triton.linear.hopper_tiles import fits, grouped_tile
from modeling.kernels.triton.linear.quantised_gemv import quantised_gemv

SUM_BLOCK = 1024


@triton.jit
def _sum(
    outputs, weights, residual, out, SIZE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr
):
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        total += tl.load(weights + pair) * tl.load(outputs + pair * SIZE + channel, channel < SIZE).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * SIZE + channel, channel < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + channel, total, channel < SIZE)


def _on_hopper(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation, bits: int) -> Tensor:
    from modeling.kernels.triton.linear.hopper_gemm import hopper_gemm

    tile = grouped_tile(ids.numel() / len(down.weight), bits)
    rows, order, tiles = permute(layer_inputs(x, gate_up, ids), ids, len(down.weight), tile.tokens)
    inner = hopper_gemm(rows, gate_up.weight, Epilogue(gate_up.bias, activation), tile, tiles)
    if down.rounding:
        inner = layer_inputs(inner, down, ids.flatten()[order] if len(down.rounding.calibrated) > 1 else ids)
    return hopper_gemm(inner, down.weight, Epilogue(down.bias), tile, tiles, order)


def _pair_by_pair(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation) -> Tensor:
    for layer, function in ((gate_up, activation), (down, None)):
        x = quantised_gemv(layer_inputs(x, layer, ids), layer.weight, None, Epilogue(layer.bias, function), ids)
    return x


def _are_plain(*layers: Stacked) -> bool:
    return not any(isinstance(layer.weight, PackedWeight) or layer.rounding for layer in layers)


def mix_with_shared(
    x: Tensor,
    routes: Routes,
    gate_up: Stacked,
    down: Stacked,
    activation: Activation,
    shared: Shared,
    residual: Tensor | None,
) -> Tensor | None:
    if len(x) > 1 or not _are_plain(gate_up, down):
        return None
    return moe_gemv(x.contiguous(), routes, gate_up, down, activation, residual, shared)


def mix_experts(
    x: Tensor,
    routes: Routes,
    gate_up: Stacked,
    down: Stacked,
    activation: Activation,
    residual: Tensor | None = None,
    load: int | None = None,
) -> Tensor:
    """With a `load`, the kernels are those for that many pairs an expert, however many there are."""
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    routes = Routes(routes.ids.contiguous(), routes.weights.contiguous())
    tokens, top_k = routes.ids.shape
    pairs, experts = tokens * top_k, len(down.weight)
    quantised = [layer.weight for layer in (gate_up, down) if isinstance(layer.weight, PackedWeight)]
    few = load is None and (tokens == 1 or 2 * pairs <= experts)
    if few and _are_plain(gate_up, down):
        return moe_gemv(x, routes, gate_up, down, activation, residual)

    arguments = (x, routes.ids, gate_up, down, activation)
    if load is None and tokens > 1 and sum(weight.order is None and fits(weight, x.dtype) for weight in quantised) == 2:
        outputs = _on_hopper(*arguments, max(weight.scheme.bits for weight in quantised))
    elif few and len(quantised) == 2:
        outputs = _pair_by_pair(*arguments)
    else:
        outputs = grouped_mlp(*arguments, load or pairs / experts)
    out, size = torch.empty_like(x), x.shape[1]
    _sum[tokens, triton.cdiv(size, SUM_BLOCK)](
        outputs, routes.weights, residual, out, size, top_k, SUM_BLOCK, **pdl(x.device)
    )
    return out
