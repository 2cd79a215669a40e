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
from modeling.kernels.triton.launch import await_inputs, pdl
from modeling.kernels.triton.linear.dequantise import operands, widen_scale
from modeling.kernels.triton.linear.gemm import Epilogue, SkinnyTile, aligned, store_epilogue
from modeling.kernels.triton.linear.hopper_dequantise import coefficients, dequantise, shortfall, unpair
from modeling.kernels.triton.norm import fused_norm_args


@gluon.jit
def _indices(ROWS: gl.constexpr, HELD: gl.constexpr):
    """The index along each of the four axes."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, 1, HELD], [1, 8, 4, 1], [gl.num_warps(), 1, 1, 1], [3, 2, 1, 0])
    return (
        gl.set_auto_layout(gl.arange(0, gl.num_warps())[:, None, None, None], layout),
        gl.set_auto_layout(gl.arange(0, ROWS)[None, :, None, None], layout),
        gl.set_auto_layout(gl.arange(0, 4)[None, None, :, None], layout),
        gl.set_auto_layout(gl.arange(0, HELD)[None, None, None, :], layout),
    )


@gluon.jit
def _row(place, ROWS: gl.constexpr, OUTPUTS: gl.constexpr, GATED: gl.constexpr):
    """With a gate, rows alternate between gate and up. Rows past the end repeat the last."""
    row = gl.minimum(gl.program_id(0) * ROWS + place, OUTPUTS - 1)
    return row // 2 + row % 2 * (OUTPUTS // 2) if GATED else row


@gluon.jit
def _stream(pointers):
    """Load a thread's 4 words, which no one needs again. The L2 cache fetches the whole 256 bytes around them."""
    code: gl.constexpr = "ld.global.L1::evict_first.L2::256B.v4.b32 {$0, $1, $2, $3}, [$4];"
    addresses = [pointers.to(gl.int64)]
    return gl.inline_asm_elementwise(code, "=r,=r,=r,=r,l,l,l,l", addresses, gl.int32, is_pure=False, pack=4)


@gluon.jit
def _load_weights(
    codes, scales, zeros, row, step, UNIT: gl.constexpr, UNITS: gl.constexpr, SPAN: gl.constexpr, WORDS: gl.constexpr,
    MIDDLE: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr,
):  # fmt: skip
    """A unit's words, and the scale and zero of its group, or of its two. The last step is filled up with repeats."""
    warp, _, thread, word = _indices(8, 4)
    PIECES: gl.constexpr = gl.num_warps() * UNITS * 4
    piece = step * PIECES + (warp * UNITS + UNIT) * 4 + thread
    if WORDS // 4 % PIECES:
        piece = gl.minimum(piece, WORDS // 4 - 1)
    words, groups = _stream(codes + piece * 4 + word), ()
    for half in gl.static_range(2 if GROUP % SPAN else 1):
        group = row * GROUPS + (gl.minimum((piece * SPAN + half * 16) // GROUP, GROUPS - 1) if GROUP else 0)
        scale = gl.load(scales + group) if GROUP else row * 0
        groups += ((scale, row * 0 + MIDDLE if zeros is None else gl.load(zeros + group)),)
    return words, groups


@gluon.jit
def _load_inputs(x, gain, step, UNIT: gl.constexpr, UNITS: gl.constexpr, SPAN: gl.constexpr, INPUTS: gl.constexpr):
    """The tokens' values and the norm's gain, for each 8 of a thread's inputs in a unit."""
    warp, _, thread, lane = _indices(8, 8)
    DEPTH: gl.constexpr = gl.num_warps() * UNITS * 4 * SPAN
    parts = ()
    for part in gl.static_range(SPAN // 8):
        first = (step + UNIT // UNITS) * DEPTH + ((warp * UNITS + UNIT % UNITS) * 4 + thread) * SPAN + part * 8
        inside = (first < INPUTS) | (INPUTS % DEPTH == 0)
        values = gl.load(x + first + lane, inside, 0.0)
        parts += ((values,) if gain is None else (values, gl.load(gain + first + lane, inside, 0.0)),)
    return parts


@gluon.jit
def _weight_operands(unit, SPAN: gl.constexpr, CODE: gl.constexpr, GROUP: gl.constexpr, DTYPE: gl.constexpr):
    """For each 8 of a thread's SPAN inputs, their 4 pairs."""
    words, groups = unit
    parts = ()
    for group in gl.static_range(len(groups)):
        terms = coefficients(groups[group][0], groups[group][1], CODE, GROUP, DTYPE)
        for _ in gl.static_range(SPAN // 8 // len(groups)):
            parts += (dequantise(words, len(parts), terms, CODE, DTYPE),)
    if SPAN == 16:  # Two neighbouring words hold them.
        both = gl.join(parts[0], parts[1]).reshape(words.shape[0], words.shape[1], 4, 2, 4)
        return both.permute(0, 1, 2, 4, 3).split()
    else:
        return parts


@gluon.jit
def _multiply(left, right, total):
    """`total` [warps, rows, tokens] plus the products of two tensors whose last axis has 8 inputs."""
    WARPS: gl.constexpr = total.shape[0]
    left = left.reshape(WARPS, total.shape[1], 4, 4, 2).permute(0, 1, 3, 2, 4).reshape(WARPS, total.shape[1], 32)
    right = right.reshape(WARPS, total.shape[2], 4, 4, 2).permute(0, 3, 2, 4, 1).reshape(WARPS, 32, total.shape[2])
    left = gl.convert_layout(left, gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)
    right = gl.convert_layout(right, gl.DotOperandLayout(1, total.type.layout, 2), assert_trivial=True)
    return mma_v2(left, right, total)


@gluon.jit
def _accumulate(unit, inputs, total, gram, OFFSET: gl.constexpr, CODE: gl.constexpr, GROUP: gl.constexpr):
    """The diagonal of `gram`, the tokens times themselves, has the norm's sums of squares."""
    DTYPE: gl.constexpr = inputs[0][0].dtype
    weights = _weight_operands(unit, 8 * len(inputs), CODE, GROUP, DTYPE)
    for part in gl.static_range(len(inputs)):
        loaded = inputs[part]
        values = loaded[0]
        if len(loaded) > 1:
            rows = values if values.shape[1] == 16 else gl.join(values, values).permute(0, 4, 1, 2, 3)
            gram = _multiply(rows, values, gram)
            if OFFSET == 0 and loaded[1].dtype == DTYPE:
                values *= loaded[1]
            else:
                values = (values.to(gl.float32) * (loaded[1].to(gl.float32) + OFFSET)).to(DTYPE)
        total = _multiply(unpair(weights[part], DTYPE), values, total)
    return total, gram


@gluon.jit
def _sum_over_warps(total):
    WARPS: gl.constexpr = total.shape[0]
    return gl.sum(gl.convert_layout(total, gl.BlockedLayout([WARPS, 2, 1], [1, 8, 4], [1, 1, WARPS], [0, 1, 2])), 0)


@gluon.jit(do_not_specialize=["tokens"])
def _skinny_gemm(
    x, codes, scales, zeros, gain, out, tokens, eps, bias, residual,
    FUNCTION: gl.constexpr, GATED: gl.constexpr, LIMIT: gl.constexpr, SHIFT: gl.constexpr, OFFSET: gl.constexpr,
    CODE: gl.constexpr, MIDDLE: gl.constexpr, GROUP: gl.constexpr, GROUPS: gl.constexpr, SPAN: gl.constexpr,
    WORDS: gl.constexpr, OUTPUTS: gl.constexpr, INPUTS: gl.constexpr,
    TOKENS: gl.constexpr, ROWS: gl.constexpr, DEPTH: gl.constexpr, AHEAD: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    WARPS: gl.constexpr = gl.num_warps()
    DTYPE: gl.constexpr = x.dtype.element_ty
    UNITS: gl.constexpr = DEPTH // (WARPS * 4 * SPAN)
    STEPS: gl.constexpr = (INPUTS + DEPTH - 1) // DEPTH
    row = _row(_indices(ROWS, 4)[1], ROWS, OUTPUTS, GATED)
    codes += row.to(gl.int64) * WORDS
    units, inputs = (), ()
    for unit in gl.static_range(UNITS):
        units += (_load_weights(codes, scales, zeros, row, 0, unit, UNITS, SPAN, WORDS, MIDDLE, GROUP, GROUPS),)
    x += gl.minimum(_indices(TOKENS, 8)[1], tokens - 1) * INPUTS
    await_inputs(PDL)

    for unit in gl.static_range(AHEAD):
        inputs += (_load_inputs(x, gain, 0, unit, UNITS, SPAN, INPUTS),)
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    total = gl.zeros([WARPS, ROWS, TOKENS], gl.float32, layout)
    gram = gl.zeros([WARPS, 16, TOKENS], gl.float32, layout)
    for step in range(1, STEPS):
        for unit in gl.static_range(UNITS):
            total, gram = _accumulate(units[unit], inputs[unit], total, gram, OFFSET, CODE, GROUP)
            units += (_load_weights(codes, scales, zeros, row, step, unit, UNITS, SPAN, WORDS, MIDDLE, GROUP, GROUPS),)
            inputs += (_load_inputs(x, gain, step - 1, unit + AHEAD, UNITS, SPAN, INPUTS),)
        units, inputs = units[UNITS:], inputs[UNITS:]
    for unit in gl.static_range(UNITS):
        total, gram = _accumulate(units[unit], inputs[unit], total, gram, OFFSET, CODE, GROUP)
        if unit + AHEAD < UNITS:
            inputs += (_load_inputs(x, gain, STEPS - 1, unit + AHEAD, UNITS, SPAN, INPUTS),)

    y = _sum_over_warps(total) * shortfall(CODE, GROUP, DTYPE)
    down: gl.constexpr = gl.SliceLayout(1, y.type.layout)
    if GROUP == 0 and scales is not None:
        y *= widen_scale(gl.load(scales + _row(gl.arange(0, ROWS, down), ROWS, OUTPUTS, GATED)))[:, None]
    if gain is not None:
        diagonal = gl.arange(0, 16, down)[:, None] == gl.arange(0, TOKENS, gl.SliceLayout(0, y.type.layout))[None, :]
        y *= gl.rsqrt(gl.sum(gl.where(diagonal, _sum_over_warps(gram), 0.0), 0) / INPUTS + eps)[None, :]
    y = y.permute(1, 0)
    up = 0.0
    if GATED:
        y, up = y.reshape(TOKENS, ROWS // 2, 2).split()
    place = gl.arange(0, TOKENS, gl.SliceLayout(1, y.type.layout))[:, None]
    output = gl.program_id(0) * y.shape[1] + gl.arange(0, y.shape[1], gl.SliceLayout(0, y.type.layout))[None, :]
    WIDTH: gl.constexpr = OUTPUTS // 2 if GATED else OUTPUTS
    store_epilogue(y, up, place, output, out, tokens, WIDTH, bias, residual, FUNCTION, GATED, LIMIT, SHIFT)


def skinny_gemm(x: Tensor, weight: Tensor, norm: Normalisation | None, epilogue: Epilogue, tile: SkinnyTile) -> Tensor:
    """For up to `tile.tokens` tokens in the order of the codes, and an RMSNorm."""
    codes, scales, zeros, fmt = operands(weight)
    gain, eps, offset = fused_norm_args(norm)
    words, outputs = codes.view(torch.int32), len(codes)
    out = x.new_empty(len(x), outputs // (1 + epilogue.gated))
    _skinny_gemm[(triton.cdiv(outputs, tile.outputs),)](
        aligned(x), words, scales, zeros, gain, out, len(x), eps, *epilogue.arguments(), offset,
        fmt.code, fmt.middle, fmt.group, fmt.groups, 128 // fmt.bits if fmt.code else 8,
        words.shape[1], outputs, x.shape[1], *tile[:3], tile.ahead,
        num_warps=tile.warps, maxnreg=tile.registers, **pdl(x.device),
    )  # fmt: skip
    return out
