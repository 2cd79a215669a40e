"""Tiled GEMMs for plain and quantised weights, with a fused epilogue: a portable one, and one that uses TMA.

Unless a tile has `splits`, each output is summed in the order of the inputs, so other tokens cannot change its bits.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from modeling.kernels.reference.activation import Activation
from modeling.kernels.triton.activation import NO_ACTIVATION, apply, apply_gated
from modeling.kernels.triton.launch import INTERPRETED, gpu_info, pdl, pdl_wait
from modeling.kernels.triton.linear.dequantise import load_tile, operands

GROUP_M = tl.constexpr(16)
"""Rows of tiles that are walked together, so that their inputs stay in the L2 cache."""
REDUCE_BLOCK = 512
MAX_SPLITS = tl.constexpr(8)


class Tile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    """Split-K: this many programs share the inputs of a tile, to fill the GPU."""


class SkinnyTile(NamedTuple):
    tokens: int
    outputs: int
    depth: int
    warps: int
    ahead: int
    """The tokens are loaded this many units before they are needed, and at most a step."""
    registers: int | None = None
    """A cap on registers. Without it, the assembler trades occupancy for earlier loads."""


class Epilogue(NamedTuple):
    """What is applied to a GEMM's result, in this order."""

    bias: Tensor | None = None
    activation: Activation | None = None
    residual: Tensor | None = None

    @property
    def gated(self) -> bool:
        return self.activation is not None and self.activation.gated

    def arguments(self) -> tuple[object, ...]:
        residual = None if self.residual is None else self.residual.contiguous()
        return self.bias, residual, *(self.activation or NO_ACTIVATION)


@triton.jit
def store_epilogue(
    y, up, token, output, out, tokens, width, bias, residual,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
):  # fmt: skip
    offs, in_bounds = token.to(tl.int64) * width + output, (token < tokens) & (output < width)
    if bias is not None:
        y += tl.load(bias + output, output < width).to(tl.float32)
        if GATED:
            up += tl.load(bias + width + output, output < width).to(tl.float32)
    y = apply_gated(y, up, ACTIVATION, CLAMP, UP_BIAS) if GATED else apply(y, ACTIVATION)
    if residual is not None:
        y += tl.load(residual + offs, in_bounds).to(tl.float32)
    tl.store(out + offs, y, in_bounds)


@triton.jit(do_not_specialize=["splits", "tokens"])
def _reduce_split_k(
    partials, out, splits, tokens, bias, residual,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    N: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    WIDTH: tl.constexpr = N // 2 if GATED else N
    token, output = tl.program_id(1), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    pdl_wait(PDL, SHORT_KERNEL=True)
    y, up = tl.zeros((BLOCK,), tl.float32), tl.zeros((BLOCK,), tl.float32)
    for split in tl.static_range(MAX_SPLITS):
        pointers = partials + (split * tokens + token) * N + output
        y += tl.load(pointers, (output < WIDTH) & (split < splits), 0.0)
        if GATED:
            up += tl.load(pointers + WIDTH, (output < WIDTH) & (split < splits), 0.0)
    store_epilogue(y, up, token, output, out, tokens, WIDTH, bias, residual, ACTIVATION, GATED, CLAMP, UP_BIAS)


def split_outputs(
    x: Tensor, outputs: int, epilogue: Epilogue, tile: Tile, dtype: torch.dtype
) -> tuple[Tensor, Tensor, Epilogue]:
    """The result, and the buffer and epilogue for the GEMM kernel. With split-K that writes only partial sums."""
    out = x.new_empty(len(x), outputs // (1 + epilogue.gated), dtype=dtype)
    if tile.splits == 1:
        return out, out, epilogue
    return out, x.new_empty(tile.splits, len(x), outputs, dtype=torch.float32), Epilogue()


def reduced(out: Tensor, partials: Tensor, epilogue: Epilogue) -> Tensor:
    if partials is not out:
        splits, tokens, outputs = partials.shape
        _reduce_split_k[triton.cdiv(out.shape[1], REDUCE_BLOCK), tokens](
            partials, out, splits, tokens, *epilogue.arguments(), outputs, REDUCE_BLOCK, **pdl(out.device)
        )
    return out


@triton.jit(do_not_specialize=["tokens"])
def _gemm(
    x, qweight, scales, zeros, out, tokens, bias, residual,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    QUANT_TYPE: tl.constexpr, BITS: tl.constexpr, ZERO_POINT: tl.constexpr, GROUP: tl.constexpr, GROUPS: tl.constexpr,
    STRIDE: tl.constexpr, INTERLEAVED: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """The weight is the left operand, which the tensor cores take from registers, where it is decoded."""
    WIDTH: tl.constexpr = N // 2 if GATED else N
    SPLIT_INPUTS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS) * BLOCK_K
    token = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS))[:, None]
    row = tl.minimum(tl.program_id(1) * ROWS + tl.arange(0, ROWS), N - 1)
    if GATED:
        row = row // 2 + row % 2 * WIDTH
    row, channel = row.to(tl.int64)[:, None], tl.arange(0, BLOCK_K)[None, :]
    x += tl.minimum(token, tokens - 1).to(tl.int64) * K + channel
    pdl_wait(PDL)

    acc, first = tl.zeros((ROWS, TOKENS), tl.float32), tl.program_id(2) * SPLIT_INPUTS
    for step in range(tl.cdiv(tl.minimum(K - first, SPLIT_INPUTS), BLOCK_K)):
        start = first + step * BLOCK_K
        values = tl.load(x + start, (start + channel < K) | (K % BLOCK_K == 0), 0.0)
        tile = load_tile(
            qweight,
            scales,
            zeros,
            row,
            start,
            K,
            BLOCK_K,
            QUANT_TYPE,
            BITS,
            ZERO_POINT,
            GROUP,
            GROUPS,
            STRIDE,
            INTERLEAVED,
        )
        acc = tl.dot(tile.to(values.dtype), tl.trans(values), acc, input_precision="ieee")

    y, up = tl.trans(acc), 0.0
    if GATED:
        y, up = tl.split(tl.reshape(y, (TOKENS, ROWS // 2, 2)))
    output = (tl.program_id(1) * y.shape[1] + tl.arange(0, y.shape[1]))[None, :]
    out += tl.program_id(2) * tokens * WIDTH
    store_epilogue(y, up, token, output, out, tokens, WIDTH, bias, residual, ACTIVATION, GATED, CLAMP, UP_BIAS)


def portable_tile(x: Tensor, outputs: int) -> Tile:
    """The tile of `gemm` for a quantised weight. From a sweep over the layers of an 8B model on an H100."""
    tokens, inputs = x.shape
    sms, hopper = gpu_info(x.device).sms, gpu_info(x.device).hopper
    if x.itemsize > 2 or INTERPRETED:
        tile = Tile(32, 64, 32, 4, 2)
    elif tokens <= 64:
        tile = Tile(16 if tokens <= 16 else 64, 64, 128, 4, 3)
    else:
        tile = Tile(128, 128, 64, 8, 3)
    tiles = triton.cdiv(outputs, tile.outputs) * triton.cdiv(tokens, tile.tokens)
    if hopper and tile.warps == 8 and tiles <= sms:  # Each has an SM's shared memory to itself.
        tile = tile._replace(depth=128)
    splits = min(sms * (4 if tile.warps == 4 else 1) // tiles, inputs // (4 * tile.depth), MAX_SPLITS.value)
    return tile._replace(splits=1 << max(splits.bit_length() - 1, 0))


def gemm(x: Tensor, weight: Tensor, epilogue: Epilogue, tile: Tile) -> Tensor:
    """The portable GEMM, for any GPU and dtype. `x` is in the order of the weight's codes."""
    tokens, inputs = x.shape
    *parts, fmt = operands(weight)
    outputs = len(parts[0])  # type: ignore[arg-type]
    out, target, fused = split_outputs(x, outputs, epilogue, tile, x.dtype)
    _gemm[triton.cdiv(tokens, tile.tokens), triton.cdiv(outputs, tile.outputs), tile.splits](
        x.contiguous(), *parts, target, tokens, *fused.arguments(), *fmt, outputs, inputs,
        *tile[:3], tile.splits, num_warps=tile.warps, num_stages=tile.stages, **pdl(x.device),
    )  # fmt: skip
    return reduced(out, target, epilogue)


@triton.jit(do_not_specialize=["tokens"])
def _tma_gemm(
    x, weight, x_scales, scales, out, tokens, bias, residual,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr,
    TOKENS: tl.constexpr, ROWS: tl.constexpr, BLOCK_K: tl.constexpr, SPLITS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """A tile has two halves: gate and up, or two neighbouring runs of outputs."""
    WIDTH: tl.constexpr = N // 2 if GATED else N
    HALF: tl.constexpr = ROWS // 2
    ACROSS: tl.constexpr = HALF if GATED else ROWS
    STEPS: tl.constexpr = (K + BLOCK_K * SPLITS - 1) // (BLOCK_K * SPLITS)
    rows, columns = tl.cdiv(tokens, TOKENS), tl.cdiv(WIDTH, ACROSS)
    band = columns * GROUP_M
    out += tl.program_id(1) * tokens * WIDTH
    pdl_wait(PDL)
    for tile in tl.range(tl.program_id(0), rows * columns, tl.num_programs(0), flatten=True):
        first, within = tile // band * GROUP_M, tile % band
        height = tl.minimum(rows - first, GROUP_M)
        row, column = (first + within % height) * TOKENS, within // height * ACROSS
        acc = tl.zeros((TOKENS, ROWS), tl.float32)
        for step in range(STEPS):
            start = (tl.program_id(1) * STEPS + step) * BLOCK_K
            acc = tl.dot(x.load([row, start]), weight.load([0, column, start]).reshape(ROWS, BLOCK_K).T, acc)

        left, right = acc.reshape(TOKENS, 2, HALF).permute(0, 2, 1).split()
        token, output = (row + tl.arange(0, TOKENS))[:, None], (column + tl.arange(0, HALF))[None, :]
        if scales is not None:
            factor, other = tl.load(x_scales + token, token < tokens), output + (WIDTH if GATED else HALF)
            left = left * factor * tl.load(scales + output, output < WIDTH).to(tl.float32)
            right = right * factor * tl.load(scales + other, other < N).to(tl.float32)
        store_epilogue(
            left, right, token, output, out, tokens, WIDTH, bias, residual, ACTIVATION, GATED, CLAMP, UP_BIAS
        )
        if not GATED:
            store_epilogue(
                right, 0.0, token, output + HALF, out, tokens, WIDTH, bias, residual, ACTIVATION, False, CLAMP, UP_BIAS
            )


def is_aligned(x: Tensor) -> bool:
    return x.is_contiguous() and x.data_ptr() % 16 == 0


def aligned(x: Tensor) -> Tensor:
    return x if is_aligned(x) else x.clone(memory_format=torch.contiguous_format)


def readable_rows(x: Tensor, tile: Tile) -> int:
    """The rows of a contiguous `x`, with as many more as fill its last tile and lie in its storage."""
    held = (x.untyped_storage().nbytes() // x.itemsize - x.storage_offset()) // x.shape[1]
    return min(held, triton.cdiv(len(x), tile.tokens) * tile.tokens)


def supports_tma(weight: Tensor) -> bool:
    """Whether the GPU has TMA, and TMA can read this matrix."""
    rows_aligned = is_aligned(weight) and weight.shape[1] * weight.itemsize % 16 == 0
    return gpu_info(weight.device).hopper and weight.itemsize <= 2 and rows_aligned and weight.shape[1] >= 128


def tma_gemm(
    x: Tensor, weight: Tensor, epilogue: Epilogue, tile: Tile, dtype: torch.dtype, scales: tuple[Tensor, Tensor] | None
) -> Tensor:
    """For `x` and `weight` of one dtype. `scales` are one for each token and one for each output."""
    x = aligned(x)
    (tokens, inputs), outputs = x.shape, len(weight)
    out, target, fused = split_outputs(x, outputs, epilogue, tile, dtype)
    halves = 1 + fused.gated
    tiles = triton.cdiv(tokens, tile.tokens) * triton.cdiv(outputs // halves, tile.outputs // halves)
    _tma_gemm[min(tiles, max(gpu_info(x.device).sms // tile.splits, 1)), tile.splits](
        TensorDescriptor(x, [readable_rows(x, tile), inputs], [inputs, 1], [tile.tokens, tile.depth]),
        TensorDescriptor.from_tensor(weight.view(halves, -1, inputs), [halves, tile.outputs // halves, tile.depth]),
        *(scales or (None, None)), target, tokens, *fused.arguments(), outputs, inputs,
        *tile[:3], tile.splits, num_warps=tile.warps, num_stages=tile.stages, **pdl(x.device),
    )  # fmt: skip
    return reduced(out, target, epilogue)


def tma_tile(tokens: int, weight: Tensor) -> Tile:
    """The smallest tile with which the whole GEMM is one wave of programs."""
    block_k, sms = 128 // weight.itemsize, gpu_info(weight.device).sms
    for tile in (Tile(64, 64, block_k, 4, 8), Tile(128, 64, block_k, 4, 8), Tile(128, 128, block_k, 8, 5)):
        if triton.cdiv(tokens, tile.tokens) * triton.cdiv(len(weight), tile.outputs) <= sms:
            return tile
    return Tile(64, 256, block_k, 4, 4) if tokens <= 64 else Tile(128, 256, block_k, 8, 4)
