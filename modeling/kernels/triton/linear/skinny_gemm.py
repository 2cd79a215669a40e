"""A few tokens times a plain or quantised weight, with the norm, activation and residual fused in. In Gluon.

As for one token, the weight's bytes set the pace, so they go straight to registers and from there to the tensor cores.
A program takes few outputs, and its warps split the inputs. The order of a sum is free: each thread loads 16 bytes of a
row, and the same inputs of a token, and hands both over as if they were the ones that the instruction expects of it.

Tensors are [warps, rows or tokens, the 4 threads of a row, what a thread holds]. A unit is one such load of weights.
Its registers are loaded anew as soon as it is multiplied. A second set of them would halve the programs on an SM.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.triton.launch import SMALL_WEIGHT, pdl, pdl_wait
from modeling.kernels.triton.linear.dequantise import operands, widen_scale
from modeling.kernels.triton.linear.gemm import Epilogue, SkinnyTile, aligned, store_epilogue
from modeling.kernels.triton.linear.hopper_dequantise import (
    coefficients,
    dequantise,
    missing_scale_factor,
    unpack_half2,
)
from modeling.kernels.triton.norm import fused_norm_args


@gluon.jit
def _indices(ROWS: gl.constexpr, PER_THREAD: gl.constexpr):
    """The index along each of the four axes."""
    layout: gl.constexpr = gl.BlockedLayout(
        [1, 1, 1, PER_THREAD], [1, 8, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0]
    )
    return (
        gl.set_auto_layout(gl.arange(0, gl.num_warps())[:, None, None, None], layout),
        gl.set_auto_layout(gl.arange(0, ROWS)[None, :, None, None], layout),
        gl.set_auto_layout(gl.arange(0, 4)[None, None, :, None], layout),
        gl.set_auto_layout(gl.arange(0, PER_THREAD)[None, None, None, :], layout),
    )


@gluon.jit
def _row(offs, ROWS: gl.constexpr, N: gl.constexpr, GATED: gl.constexpr):
    """With a gate, rows alternate between gate and up. Rows past the end repeat the last."""
    row = gl.minimum(gl.program_id(0) * ROWS + offs, N - 1)
    return row // 2 + row % 2 * (N // 2) if GATED else row


@gluon.jit
def _stream(pointers):
    """Load a thread's 4 words, which no one needs again. The L2 cache fetches the whole 256 bytes around them."""
    asm: gl.constexpr = "ld.global.L1::evict_first.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];"
    addresses = [pointers.to(gl.int64)]
    return gl.inline_asm_elementwise(asm, "=r,=r,=r,=r,l,l,l,l", addresses, gl.int32, is_pure=False, pack=4)


@gluon.jit
def _load_weights(
    qweight, scales, zeros, row, step, UNIT: gl.constexpr, UNITS: gl.constexpr, K_PER_LOAD: gl.constexpr,
    WORDS: gl.constexpr, ZERO_POINT: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr,
):  # fmt: skip
    """A unit's words, and the scale and zero of its group, or of its two. The last step is filled up with repeats."""
    warp, _, thread, word = _indices(8, 4)
    PIECES: gl.constexpr = gl.num_warps() * UNITS * 4
    piece = step * PIECES + (warp * UNITS + UNIT) * 4 + thread
    if WORDS // 4 % PIECES:
        piece = gl.minimum(piece, WORDS // 4 - 1)
    words, groups = _stream(qweight + piece * 4 + word), ()
    for half in gl.static_range(2 if GROUP % K_PER_LOAD else 1):
        group = row * GROUPS + (gl.minimum((piece * K_PER_LOAD + half * 16) // GROUP, GROUPS - 1) if GROUP else 0)
        scale = gl.load(scales + group) if GROUP else row * 0
        groups += ((scale, row * 0 + ZERO_POINT if zeros is None else gl.load(zeros + group)),)
    return words, groups


@gluon.jit
def _load_inputs(
    x, norm_weight, step, UNIT: gl.constexpr, UNITS: gl.constexpr, K_PER_LOAD: gl.constexpr, K: gl.constexpr
):
    """The tokens' values and the norm's gain, for each 8 of a thread's inputs in a unit."""
    warp, _, thread, lane = _indices(8, 8)
    BLOCK_K: gl.constexpr = gl.num_warps() * UNITS * 4 * K_PER_LOAD
    parts = ()
    for part in gl.static_range(K_PER_LOAD // 8):
        first = (step + UNIT // UNITS) * BLOCK_K + ((warp * UNITS + UNIT % UNITS) * 4 + thread) * K_PER_LOAD + part * 8
        in_bounds = (first < K) | (K % BLOCK_K == 0)
        values = gl.load(x + first + lane, in_bounds, 0.0)
        parts += ((values,) if norm_weight is None else (values, gl.load(norm_weight + first + lane, in_bounds, 0.0)),)
    return parts


@gluon.jit
def _weight_operands(
    unit, K_PER_LOAD: gl.constexpr, QUANT_TYPE: gl.constexpr, GROUP: gl.constexpr, DTYPE: gl.constexpr
):
    """For each 8 of a thread's K_PER_LOAD inputs, their 4 pairs."""
    words, groups = unit
    parts = ()
    for group in gl.static_range(len(groups)):
        scale_and_bias = coefficients(groups[group][0], groups[group][1], QUANT_TYPE, GROUP, DTYPE)
        for _ in gl.static_range(K_PER_LOAD // 8 // len(groups)):
            parts += (dequantise(words, len(parts), scale_and_bias, QUANT_TYPE, DTYPE),)
    if K_PER_LOAD == 16:  # Two neighbouring words hold them.
        both = gl.join(parts[0], parts[1]).reshape(words.shape[0], words.shape[1], 4, 2, 4)
        return both.permute(0, 1, 2, 4, 3).split()
    else:
        return parts


@gluon.jit
def _multiply(left, right, acc):
    """`acc` [warps, rows, tokens] plus the products of two tensors whose last axis has 8 inputs."""
    WARPS: gl.constexpr = acc.shape[0]
    left = left.reshape(WARPS, acc.shape[1], 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(WARPS, acc.shape[1], 32)
    right = right.reshape(WARPS, acc.shape[2], 4, 4, 2).permute(0, 3, 2, 4, 1).reshape(WARPS, 32, acc.shape[2])
    left = gl.convert_layout(left, gl.DotOperandLayout(0, acc.type.layout, 2), assert_trivial=True)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, acc.type.layout, 2), assert_trivial=True)
    return mma_v2(left, right, acc)


@gluon.jit
def _accumulate(
    unit, inputs, acc, gram, NORM_WEIGHT_OFFSET: gl.constexpr, QUANT_TYPE: gl.constexpr, GROUP: gl.constexpr
):
    """The diagonal of `gram`, the tokens times themselves, has the norm's sums of squares."""
    DTYPE: gl.constexpr = inputs[0][0].dtype
    weights = _weight_operands(unit, 8 * len(inputs), QUANT_TYPE, GROUP, DTYPE)
    for part in gl.static_range(len(inputs)):
        loaded = inputs[part]
        values = loaded[0]
        if len(loaded) > 1:
            rows = values if values.shape[1] == 16 else gl.join(values, values).permute(0, 4, 1, 2, 3)
            gram = _multiply(rows, values, gram)
            if NORM_WEIGHT_OFFSET == 0 and loaded[1].dtype == DTYPE:
                values *= loaded[1]
            else:
                values = (values.to(gl.float32) * (loaded[1].to(gl.float32) + NORM_WEIGHT_OFFSET)).to(DTYPE)
        acc = _multiply(unpack_half2(weights[part], DTYPE), values, acc)
    return acc, gram


@gluon.jit
def _sum_over_warps(acc):
    WARPS: gl.constexpr = acc.shape[0]
    return gl.sum(gl.convert_layout(acc, gl.BlockedLayout([WARPS, 2, 1], [1, 8, 4], [1, 1, WARPS], [0, 1, 2])), 0)


@gluon.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    x, qweight, scales, zeros, norm_weight, out, tokens, eps, bias, residual,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, CLAMP: gl.constexpr, UP_BIAS: gl.constexpr,
    NORM_WEIGHT_OFFSET: gl.constexpr, QUANT_TYPE: gl.constexpr, ZERO_POINT: gl.constexpr, GROUP: gl.constexpr,
    GROUPS: gl.constexpr, K_PER_LOAD: gl.constexpr, WORDS: gl.constexpr, N: gl.constexpr, K: gl.constexpr,
    TOKENS: gl.constexpr, ROWS: gl.constexpr, BLOCK_K: gl.constexpr, PREFETCH: gl.constexpr,
    SHORT_KERNEL: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = x.dtype.element_ty
    UNITS: gl.constexpr = BLOCK_K // (WARPS * 4 * K_PER_LOAD)
    STEPS: gl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    row = _row(_indices(ROWS, 4)[1], ROWS, N, GATED)
    qweight += row.to(gl.int64) * WORDS
    units, inputs = (), ()
    for unit in gl.static_range(UNITS):
        units += (
            _load_weights(qweight, scales, zeros, row, 0, unit, UNITS, K_PER_LOAD, WORDS, ZERO_POINT, GROUP, GROUPS),
        )
    x += gl.minimum(_indices(TOKENS, 8)[1], tokens - 1) * K
    pdl_wait(PDL, SHORT_KERNEL)

    for unit in gl.static_range(PREFETCH):
        inputs += (_load_inputs(x, norm_weight, 0, unit, UNITS, K_PER_LOAD, K),)
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    acc = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, layout)
    gram = gl.zeros([WARPS, 16, TOKENS], gl.float32, layout)
    for step in range(1, STEPS):
        for unit in gl.static_range(UNITS):
            acc, gram = _accumulate(units[unit], inputs[unit], acc, gram, NORM_WEIGHT_OFFSET, QUANT_TYPE, GROUP)
            units += (
                _load_weights(
                    qweight, scales, zeros, row, step, unit, UNITS, K_PER_LOAD, WORDS, ZERO_POINT, GROUP, GROUPS
                ),
            )
            inputs += (_load_inputs(x, norm_weight, step - 1, unit + PREFETCH, UNITS, K_PER_LOAD, K),)
        units, inputs = units[UNITS:], inputs[UNITS:]
    for unit in gl.static_range(UNITS):
        acc, gram = _accumulate(units[unit], inputs[unit], acc, gram, NORM_WEIGHT_OFFSET, QUANT_TYPE, GROUP)
        if unit + PREFETCH < UNITS:
            inputs += (_load_inputs(x, norm_weight, STEPS - 1, unit + PREFETCH, UNITS, K_PER_LOAD, K),)

    y = _sum_over_warps(acc) * missing_scale_factor(QUANT_TYPE, GROUP, DTYPE)
    down: gl.constexpr = gl.SliceLayout(1, y.type.layout)
    if GROUP == 0 and scales is not None:
        y *= widen_scale(gl.load(scales + _row(gl.arange(0, ROWS, down), ROWS, N, GATED)))[:, None]
    if norm_weight is not None:
        diagonal = gl.arange(0, 16, down)[:, None] == gl.arange(0, TOKENS, gl.SliceLayout(0, y.type.layout))[None, :]
        y *= gl.rsqrt(gl.sum(gl.where(diagonal, _sum_over_warps(gram), 0.0), 0) / K + eps)[None, :]
    y = y.permute(1, 0)
    up = 0.0
    if GATED:
        y, up = y.reshape(TOKENS, ROWS // 2, 2).split()
    offs = gl.arange(0, TOKENS, gl.SliceLayout(1, y.type.layout))[:, None]
    output = gl.program_id(0) * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    WIDTH: gl.constexpr = N // 2 if GATED else N
    store_epilogue(y, up, offs, output, out, tokens, WIDTH, bias, residual, ACTIVATION, GATED, CLAMP, UP_BIAS)


def skinny_gemm(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue, tile: SkinnyTile) -> Tensor:
    """For up to `tile.tokens` tokens in the order of the codes, and an RMSNorm."""
    qweight, scales, zeros, fmt = operands(weight)
    norm_weight, eps, offset = fused_norm_args(norm)
    words, outputs = qweight.view(torch.int32), len(qweight)
    out = x.new_empty(len(x), outputs // (1 + epilogue.gated))
    _skinny_gemm[(triton.cdiv(outputs, tile.outputs),)](
        aligned(x), words, scales, zeros, norm_weight, out, len(x), eps, *epilogue.arguments(), offset,
        fmt.quant_type, fmt.zero_point, fmt.group, fmt.groups, 128 // fmt.bits if fmt.quant_type else 8,
        words.shape[1], outputs, x.shape[1], *tile[:3], tile.ahead, outputs * x.shape[1] < SMALL_WEIGHT,
        num_warps=tile.warps, maxnreg=tile.registers, **pdl(x.device),
    )  # fmt: skip
    return out
