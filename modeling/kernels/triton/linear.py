"""The twin of `reference.linear`.

One token is a matrix-vector product bound by the weights' bytes, so everything around it is folded into one kernel.
On Hopper the same holds for a few tokens. More go to the vendor's matrix product, which also adds the residual, or to
`gated_gemm`.
"""

from typing import NamedTuple

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.residual import take_donated
from modeling.kernels.triton.activation import NO_ACTIVATION, activate, apply, apply_gated
from modeling.kernels.triton.dequantise import dequantise, in_code_order
from modeling.kernels.triton.gated_gemm import gated_gemm, pays
from modeling.kernels.triton.gemm import Epilogue
from modeling.kernels.triton.hopper_linear import hopper_linear, takes
from modeling.kernels.triton.launch import INTERPRETED, await_inputs, block, chained
from modeling.kernels.triton.norm import folded, folds, normalise
from modeling.kernels.triton.quantised_linear import DECODED_TOKENS, quantised_linear, rounds_inputs


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tile(outputs: int, inputs: int, gated: bool) -> Tile:
    """From a sweep over the layers of 1B and 8B models on an H200."""
    if INTERPRETED:
        return Tile(128, min(block(inputs), 64), 4)
    if outputs > inputs and inputs % 2048:
        tile = Tile(2, 1024, 2)
    elif gated:
        tile = Tile(2, 2048, 4) if inputs > 2048 else Tile(4, 1024, 4)
    elif inputs == 2048 < outputs <= 8192:
        tile = Tile(4, 1024, 2)
    elif outputs > inputs or (inputs > 8192 and outputs >= 4096):
        tile = Tile(8, 2048, 8)
    elif inputs > 2048:
        tile = Tile(4, 2048, 8) if inputs <= 4096 else Tile(2, 2048, 4)
    else:
        tile = Tile(4, 1024, 4)
    columns = min(block(inputs), tile.columns)
    return Tile(min(tile.rows * tile.columns // columns, 32), columns, tile.warps)


@triton.jit
def _load_tile(rows, inside, column, INPUTS: tl.constexpr):
    return tl.load(
        rows + column[None, :], inside[:, None] & (column < INPUTS)[None, :], 0.0, eviction_policy="evict_first"
    )


@triton.jit
def _gemv(
    x, weight, bias, gain, residual, out, eps,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OFFSET: tl.constexpr,
    FUNCTION: tl.constexpr, GATED: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    inside = (row < OUTPUTS) | (OUTPUTS % ROWS == 0)
    column = tl.arange(0, COLUMNS)
    rows = weight + row.to(tl.int64)[:, None] * INPUTS
    up_rows = weight + (row + OUTPUTS).to(tl.int64)[:, None] * INPUTS

    # Weights are loaded one step ahead. The first tile is on its way while the previous kernel finishes.
    tile = _load_tile(rows, inside, column, INPUTS)
    if GATED:
        up_tile = _load_tile(up_rows, inside, column, INPUTS)
    await_inputs(CHAINED)  # Not BRIEF: an adapter's kernel that follows takes its own start as proof that x is ready.

    # A thread's eight neighbouring products are summed at once; sums across threads wait until the end.
    total = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    up_total = tl.zeros((ROWS, COLUMNS // 8), tl.float32)
    squares = tl.zeros((1, COLUMNS // 8), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        here = (start + column)[None, :]
        values = tl.load(x + here, here < INPUTS, 0.0).to(tl.float32)
        if gain is not None:
            squares += tl.sum(tl.reshape(values * values, (1, COLUMNS // 8, 8)), 2)
            values *= tl.load(gain + here, here < INPUTS, 0.0).to(tl.float32) + OFFSET
        current = tile
        if start + COLUMNS < INPUTS:
            tile = _load_tile(rows, inside, start + COLUMNS + column, INPUTS)
        total += tl.sum(tl.reshape(current.to(tl.float32) * values, (ROWS, COLUMNS // 8, 8)), 2)
        if GATED:
            current = up_tile
            if start + COLUMNS < INPUTS:
                up_tile = _load_tile(up_rows, inside, start + COLUMNS + column, INPUTS)
            up_total += tl.sum(tl.reshape(current.to(tl.float32) * values, (ROWS, COLUMNS // 8, 8)), 2)

    scale = 1.0
    if gain is not None:
        scale = tl.rsqrt(tl.sum(squares, 1) / INPUTS + eps)
    y = tl.sum(total, 1) * scale
    if bias is not None:
        y += tl.load(bias + row, inside).to(tl.float32)
    if GATED:
        up = tl.sum(up_total, 1) * scale
        if bias is not None:
            up += tl.load(bias + OUTPUTS + row, inside).to(tl.float32)
        y = apply_gated(y, up, FUNCTION, LIMIT, SHIFT)
    else:
        y = apply(y, FUNCTION)
    if residual is not None:
        y += tl.load(residual + row, inside).to(tl.float32)
    tl.store(out + row, y, inside)


def gemv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Normalisation | None,
    activation: Activation | None,
    residual: Tensor | None,
) -> Tensor:
    if norm is not None and not folds(norm):
        x, norm = normalise(x, norm), None
    gated = activation is not None and activation.gated
    outputs, inputs = weight.shape[0] // (2 if gated else 1), weight.shape[1]
    tile = choose_tile(outputs, inputs, gated)
    gain, eps, offset = folded(norm)
    out = x.new_empty(1, outputs)
    _gemv[(triton.cdiv(outputs, tile.rows),)](
        x.contiguous(), weight, bias, gain, None if residual is None else residual.contiguous(), out, eps,
        outputs, inputs, offset, *(activation or NO_ACTIVATION),
        tile.rows, max(tile.columns, 8), num_warps=tile.warps, **chained(x.device),
    )  # fmt: skip
    return out


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    if takes(x, weight) and not rounds_inputs(x, weight):
        return hopper_linear(x, weight, norm, Epilogue(bias, activation, residual))
    if isinstance(weight, PackedWeight):
        if len(x) <= DECODED_TOKENS or rounds_inputs(x, weight):
            return quantised_linear(x, weight, norm, Epilogue(bias, activation, residual))
        x, norm, weight = in_code_order(x if norm is None else normalise(x, norm), weight), None, dequantise(weight)
    if x.shape[0] == 1 and weight.is_contiguous():
        return gemv(x, weight, bias, norm, activation, residual)
    if norm is not None:
        x = normalise(x, norm)
    if residual is not None and bias is None and activation is None and residual is not x:
        return residual.addmm_(x, weight.T) if take_donated(residual) else residual.addmm(x, weight.T)
    if activation is None:
        y = F.linear(x, weight, bias)
    elif bias is None and pays(x, weight, activation):
        y = gated_gemm(x, weight, activation)
    else:
        y = activate(F.linear(x, weight, bias), activation)
    return y if residual is None else y.add_(residual)
