"""The twin of `reference.experts`. No shape depends on the routes, so nothing waits for the host.

A pair is one token with one of its experts. A few pairs are matrix-vector products. More are sorted by expert, for
a grouped GEMM: `hopper_gemm` for quantised experts where it applies, and else the one here.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton.activation import NO_ACTIVATION, apply, apply_gated
from modeling.kernels.triton.dequantise import load_tile, operands
from modeling.kernels.triton.gemm import Epilogue
from modeling.kernels.triton.hopper_linear import fits, grouped_tile
from modeling.kernels.triton.launch import await_inputs, block, card, chained
from modeling.kernels.triton.moe_gemv import moe_gemv
from modeling.kernels.triton.moe_sort import find_tile, most_tiles, permute, sort_pairs
from modeling.kernels.triton.quantised_gemv import quantised_gemv

SUM_BLOCK = 1024
BAND = tl.constexpr(8)
"""So many tiles of pairs run side by side, and share the weights that they bring into the cache."""


class Tile(NamedTuple):
    pairs: int
    outputs: int
    inputs: int
    warps: int
    stages: int


def choose_tile(pairs_per_expert: float, dtype: torch.dtype, device: torch.device) -> Tile:
    if dtype.itemsize > 2:
        return Tile(16, 64, 32, 4, 2)
    if pairs_per_expert <= 8:
        return Tile(16, 64, 128, 4, 3)
    if not card(device).hopper:
        return Tile(64, 128, 64, 4, 3)
    if pairs_per_expert <= 24:
        return Tile(32, 64, 128, 4, 4)
    return Tile(64 if pairs_per_expert <= 64 else 128, 256, 64, 8, 4)


@triton.jit
def _grouped_gemm(
    x, weight, scales, zeros, bias, order, counts, out,
    CODE: tl.constexpr, BITS: tl.constexpr, MIDDLE: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_I: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    """out[pair] = activation(weight[the pair's expert] @ x[pair // PAIRS_PER_ROW] + bias)"""
    blocks: tl.constexpr = (OUTPUTS + BLOCK_O - 1) // BLOCK_O
    program = tl.program_id(0)
    tile, output_block = program // (BAND * blocks) * BAND + program % BAND, program // BAND % blocks
    await_inputs(CHAINED)

    each = tl.arange(0, BLOCK_E)
    expert, first, end = find_tile(tl.load(counts + each, each < EXPERTS, 0), tile, BLOCK_P)
    if first >= end:
        return
    place = first + tl.arange(0, BLOCK_P)
    live = place < end
    pair = tl.load(order + place, live, 0).to(tl.int64)

    # With a gate, the tile's columns alternate between gate and up. Columns past the end wrap, and are not stored.
    output = (output_block * BLOCK_O + tl.arange(0, BLOCK_O)) % OUTPUTS
    if GATED:
        output = output // 2 + output % 2 * (OUTPUTS // 2)
    output += expert.to(tl.int64) * OUTPUTS
    channel = tl.arange(0, BLOCK_I)
    x += (pair // PAIRS_PER_ROW * INPUTS)[:, None] + channel[None, :]
    if CODE is None:
        weight += (output * INPUTS)[None, :] + channel[:, None]
    total = tl.zeros((BLOCK_P, BLOCK_O), tl.float32)
    for start in range(0, INPUTS, BLOCK_I):
        if CODE is not None:
            values = tl.load(x + start, (start + channel < INPUTS)[None, :] | (INPUTS % BLOCK_I == 0), 0.0)
            rows = load_tile(
                weight, scales, zeros, output[:, None], start, INPUTS, BLOCK_I,
                CODE, BITS, MIDDLE, GROUP, GROUPS, STRIDE, INTERLEAVED,
            )  # fmt: skip
            rows = tl.trans(rows.to(values.dtype))
        elif INPUTS % BLOCK_I == 0:
            values, rows = tl.load(x + start), tl.load(weight + start)
        else:
            inside = start + channel < INPUTS
            values, rows = tl.load(x + start, inside[None, :], 0.0), tl.load(weight + start, inside[:, None], 0.0)
        total = tl.dot(values, rows, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_P, BLOCK_O // 2, 2)))
        y = apply_gated(gate, up, FUNCTION, LIMIT, SHIFT)
    else:
        y = apply(total, FUNCTION)
    width: tl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    column = (output_block * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    tl.store(out + pair[:, None] * width + column, y, live[:, None] & (column < width))


@triton.jit
def _sum(
    outputs, weights, residual, out, SIZE: tl.constexpr, TOP_K: tl.constexpr, BLOCK: tl.constexpr, CHAINED: tl.constexpr
):
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(CHAINED)
    total = tl.zeros((BLOCK,), tl.float32)
    for k in tl.static_range(TOP_K):
        pair = token * TOP_K + k
        total += tl.load(weights + pair) * tl.load(outputs + pair * SIZE + channel, channel < SIZE).to(tl.float32)
    if residual is not None:
        total += tl.load(residual + token * SIZE + channel, channel < SIZE).to(tl.float32)
    tl.store(out + token * SIZE + channel, total, channel < SIZE)


def _in_code_order(rows: Tensor, weight: Tensor, ids: Tensor) -> Tensor:
    """Where each expert has an order of its own, each pair gets a row of its own."""
    if not isinstance(weight, PackedWeight) or weight.order is None:
        return rows
    orders = weight.order.index_select(0, ids.flatten()).view(len(rows), -1)
    return rows.gather(1, orders.long()).view(ids.numel(), -1)


def _portable(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation, load: float) -> Tensor:
    """The output of each pair, with the tile for so many pairs an expert."""
    pairs, experts, tile = ids.numel(), len(down.weight), choose_tile(load, x.dtype, x.device)
    order, counts = sort_pairs(ids, experts)
    tiles = triton.cdiv(most_tiles(pairs, experts, tile.pairs), BAND.value) * BAND.value
    for layer, function in ((gate_up, activation), (down, None)):
        rows = _in_code_order(x, layer.weight, ids)
        (_, outputs, inputs), (*parts, form) = layer.weight.shape, operands(layer.weight)
        x = x.new_empty(pairs, outputs // 2 if function and function.gated else outputs)
        _grouped_gemm[(tiles * triton.cdiv(outputs, tile.outputs),)](
            rows, *parts, layer.bias, order, counts, x, *form, experts, outputs, inputs, pairs // len(rows),
            *(function or NO_ACTIVATION), block(experts), *tile[:3],
            num_warps=tile.warps, num_stages=tile.stages, **chained(x.device),
        )  # fmt: skip
    return x


def _on_hopper(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation) -> Tensor:
    from modeling.kernels.triton.hopper_gemm import hopper_gemm

    tile = grouped_tile(
        ids.numel() / len(down.weight), max(operands(layer.weight)[3].bits for layer in (gate_up, down))
    )
    rows, order, tiles = permute(x, ids, len(down.weight), tile.tokens)
    inner = hopper_gemm(rows, gate_up.weight, Epilogue(gate_up.bias, activation), tile, tiles)
    return hopper_gemm(inner, down.weight, Epilogue(down.bias), tile, tiles, order)


def _pair_by_pair(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation) -> Tensor:
    for (weight, bias), function in ((gate_up, activation), (down, None)):
        assert isinstance(weight, PackedWeight)
        x = quantised_gemv(_in_code_order(x, weight, ids), weight, bias, None, function, None, ids)
    return x


def mix_experts(
    x: Tensor,
    routes: Routes,
    gate_up: Stacked,
    down: Stacked,
    activation: Activation,
    residual: Tensor | None = None,
    load: int | None = None,
) -> Tensor:
    """With a `load`, the kernels are those for so many pairs an expert, however many there are."""
    x, residual = x.contiguous(), None if residual is None else residual.contiguous()
    routes = Routes(routes.ids.contiguous(), routes.weights.contiguous())
    (tokens, top_k), pairs, experts = routes.ids.shape, routes.ids.numel(), len(down.weight)
    packed = [layer.weight for layer in (gate_up, down) if isinstance(layer.weight, PackedWeight)]
    few = load is None and (tokens == 1 or 2 * pairs <= experts)
    if few and not packed:
        return moe_gemv(x, routes, gate_up, down, activation, residual)

    arguments = (x, routes.ids, gate_up, down, activation)
    if load is None and tokens > 1 and sum(weight.order is None and fits(weight, x.dtype) for weight in packed) == 2:
        outputs = _on_hopper(*arguments)
    elif few and len(packed) == 2:
        outputs = _pair_by_pair(*arguments)
    else:
        outputs = _portable(*arguments, load or pairs / experts)
    out, size = torch.empty_like(x), x.shape[1]
    _sum[tokens, triton.cdiv(size, SUM_BLOCK)](
        outputs, routes.weights, residual, out, size, top_k, SUM_BLOCK, **chained(x.device)
    )
    return out
