"""The portable grouped GEMM of MoE experts, for plain and quantised weights, over pairs that are sorted by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.triton.activation import NO_ACTIVATION, apply, apply_gated
from modeling.kernels.triton.experts.sort import find_tile, max_tiles, sort_pairs
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear.dequantise import load_tile, operands
from modeling.kernels.triton.rounding import fake_quantise

GROUP_M = tl.constexpr(8)
"""This many tiles of pairs run side by side, and share the weights that they bring into the L2 cache."""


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
    if not gpu_info(device).hopper:
        return Tile(64, 128, 64, 4, 3)
    if pairs_per_expert <= 24:
        return Tile(32, 64, 128, 4, 4)
    return Tile(64 if pairs_per_expert <= 64 else 128, 256, 64, 8, 4)


@triton.jit
def _grouped_gemm(
    x, weight, scales, zeros, bias, order, counts, out,
    QUANT_TYPE: tl.constexpr, BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr,
    EXPERTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PAIRS_PER_ROW: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    BLOCK_E: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_O: tl.constexpr, BLOCK_I: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """out[pair] = activation(weight[the pair's expert] @ x[pair // PAIRS_PER_ROW] + bias)"""
    blocks: tl.constexpr = (N + BLOCK_O - 1) // BLOCK_O
    program = tl.program_id(0)
    tile, output_block = program // (GROUP_M * blocks) * GROUP_M + program % GROUP_M, program // GROUP_M % blocks
    pdl_wait(PDL)

    expert_ids = tl.arange(0, BLOCK_E)
    expert, first, end = find_tile(tl.load(counts + expert_ids, expert_ids < EXPERTS, 0), tile, BLOCK_P)
    if first >= end:
        return
    offs = first + tl.arange(0, BLOCK_P)
    valid = offs < end
    pair = tl.load(order + offs, valid, 0).to(tl.int64)

    # With a gate, the tile's columns alternate between gate and up. Columns past the end wrap, and are not stored.
    output = (output_block * BLOCK_O + tl.arange(0, BLOCK_O)) % N
    if GATED:
        output = output // 2 + output % 2 * (N // 2)
    output += expert.to(tl.int64) * N
    channel = tl.arange(0, BLOCK_I)
    x += (pair // PAIRS_PER_ROW * K)[:, None] + channel[None, :]
    if QUANT_TYPE is None:
        weight += (output * K)[None, :] + channel[:, None]
    total = tl.zeros((BLOCK_P, BLOCK_O), tl.float32)
    for start in range(0, K, BLOCK_I):
        if QUANT_TYPE is not None:
            values = tl.load(x + start, (start + channel < K)[None, :] | (K % BLOCK_I == 0), 0.0)
            rows = load_tile(
                weight, scales, zeros, output[:, None], start, K, BLOCK_I,
                QUANT_TYPE, BITS, ZERO_POINT, GROUP, GROUPS, STRIDE, INTERLEAVED,
            )  # fmt: skip
            rows = tl.trans(rows.to(values.dtype))
        elif K % BLOCK_I == 0:
            values, rows = tl.load(x + start), tl.load(weight + start)
        else:
            in_bounds = start + channel < K
            values, rows = tl.load(x + start, in_bounds[None, :], 0.0), tl.load(weight + start, in_bounds[:, None], 0.0)
        total = tl.dot(values, rows, total, input_precision="ieee")
    if bias is not None:
        total += tl.load(bias + output).to(tl.float32)[None, :]

    if GATED:
        gate, up = tl.split(tl.reshape(total, (BLOCK_P, BLOCK_O // 2, 2)))
        y = apply_gated(gate, up, ACTIVATION, CLAMP, UP_BIAS)
    else:
        y = apply(total, ACTIVATION)
    width: tl.constexpr = N // 2 if GATED else N
    column = (output_block * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    tl.store(out + pair[:, None] * width + column, y, valid[:, None] & (column < width))


def layer_inputs(rows: Tensor, layer: Stacked, ids: Tensor) -> Tensor:
    """`rows` rounded for `layer`, and in its act-order. Where either differs by expert, each pair gets a row."""
    weight = layer.weight
    if layer.rounding:
        rows = fake_quantise(rows, layer.rounding, None, ids)
    if not isinstance(weight, PackedWeight) or weight.order is None:
        return rows
    orders = weight.order.index_select(0, ids.flatten()).view(len(rows), -1)
    return rows.gather(1, orders.long()).view(ids.numel(), -1)


def grouped_mlp(x: Tensor, ids: Tensor, gate_up: Stacked, down: Stacked, activation: Activation, load: float) -> Tensor:
    """The output of each pair, with the tile that suits `load` pairs an expert."""
    pairs, experts = ids.numel(), len(down.weight)
    tile = choose_tile(load, x.dtype, x.device)
    order, counts = sort_pairs(ids, experts)
    tiles = triton.cdiv(max_tiles(pairs, experts, tile.pairs), GROUP_M.value) * GROUP_M.value
    for layer, function in ((gate_up, activation), (down, None)):
        rows = layer_inputs(x, layer, ids)
        _, outputs, inputs = layer.weight.shape
        *parts, fmt = operands(layer.weight)
        x = x.new_empty(pairs, outputs // 2 if function and function.gated else outputs)
        _grouped_gemm[(tiles * triton.cdiv(outputs, tile.outputs),)](
            rows, *parts, layer.bias, order, counts, x, *fmt, experts, outputs, inputs, pairs // len(rows),
            *(function or NO_ACTIVATION), pow2(experts), *tile[:3],
            num_warps=tile.warps, num_stages=tile.stages, **pdl(x.device),
        )  # fmt: skip
    return x
