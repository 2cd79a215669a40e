"""A GEMM for quantised or plain weights, dense or grouped by expert, written in Gluon for Hopper.

TMA fills a ring of shared memory with codes and tokens. The weight is the left operand of wgmma, which takes it from
registers, so 64 inputs are dequantised while the 64 before them are multiplied, and as few as 8 tokens make a tile.
A tile has two halves: gate and up, or two neighbouring runs of outputs. Gluon's shapes are powers of two, so a tile of
192 tokens is three slices of 64, which share the dequantised weights.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from modeling.kernels.triton.gluon_names import barrier, tma_load
from modeling.kernels.triton.launch import pdl, pdl_wait
from modeling.kernels.triton.linear.dequantise import operands, widen_scale
from modeling.kernels.triton.linear.gemm import Epilogue, Tile, aligned, reduced, split_outputs, store_epilogue
from modeling.kernels.triton.linear.hopper_dequantise import (
    coefficients,
    dequantise,
    missing_scale_factor,
    unpack_half2,
)

PRODUCER_REGISTERS = gl.constexpr(24)


@gluon.jit
def _fetch_qweight(ring, qweight, rows, step, stage):
    weights, slices, full, _ = ring
    mbarrier.expect(
        full.index(stage), 2 * qweight.block_type.nbytes + len(slices) * slices[0].numel // full.shape[0] * 2
    )
    for half in gl.static_range(2):
        offs = [rows[half], step * qweight.block_shape[1]]
        tma_load(qweight, offs, full.index(stage), weights.index(2 * stage + half))


@gluon.jit
def _fetch_tokens(ring, x, token, step, stage):
    _, slices, full, _ = ring
    CHUNKS: gl.constexpr = slices[0].shape[0] // full.shape[0]
    for chunk in gl.static_range(CHUNKS):
        for piece in gl.static_range(len(slices)):
            offs = [token + piece * x.block_shape[0], (step * CHUNKS + chunk) * 64]
            tma_load(x, offs, full.index(stage), slices[piece].index(stage * CHUNKS + chunk))


@gluon.jit
def _produce(ring, x, qweight, rows, token, first, count, PDL: gl.constexpr):
    """The producer warp. It fills the ring with codes while the kernel before this one still computes the tokens."""
    STAGES: gl.constexpr = ring[2].shape[0]
    for step in range(gl.minimum(count, STAGES)):
        _fetch_qweight(ring, qweight, rows, first + step, step)
    pdl_wait(PDL)
    for step in range(count):
        if step >= STAGES:
            mbarrier.wait(ring[3].index(step % STAGES), (step // STAGES - 1) & 1)
            _fetch_qweight(ring, qweight, rows, first + step, step % STAGES)
        _fetch_tokens(ring, x, token, first + step, step % STAGES)


@gluon.constexpr_function
def _quads(warps):
    """The layout [rows, 4]: of every 8 inputs of a row, wgmma wants one pair from each of 4 threads."""
    return gl.BlockedLayout([1, 1], [8, 4], [warps, 1], [1, 0])


@gluon.jit
def _unstack(tile):
    """[rows, 4, n] as n tensors."""
    if tile.shape[2] == 1:
        return (gl.convert_layout(tile.reshape(tile.shape[0], 4), _quads(gl.num_warps()), assert_trivial=True),)
    else:
        first, second = tile.reshape(tile.shape[0], 4, 2, tile.shape[2] // 2).permute(0, 1, 3, 2).split()
        return _unstack(first) + _unstack(second)


@gluon.jit
def _read(buffer):
    tile = buffer.load(_quads(gl.num_warps()))
    words = tile.to(gl.uint16).to(gl.int32) if tile.dtype == gl.int16 else tile
    return _unstack(words.reshape(tile.shape[0], tile.shape[1] // 4, 4).permute(0, 2, 1))


@gluon.constexpr_function
def _run(group):
    """How many inputs in a row are sure to share a scale."""
    return next(size for size in (128, 32, 16) if group % size == 0)


@gluon.jit
def _load_scales(scales, zeros, indices, start, groups, GROUP: gl.constexpr, ZERO_POINT: gl.constexpr, K: gl.constexpr):
    """For each half, the scales and zeros of K inputs. A row's 4 threads load those of 4 runs in a row."""
    RUN: gl.constexpr = _run(GROUP)
    run = gl.arange(0, 4, gl.SliceLayout(0, indices[0].type.layout))[None, :]
    halves = ()
    for half in gl.static_range(2):
        loaded = ()
        for first in gl.static_range(0, K, 4 * RUN):
            offs = indices[half] + run * 0
            if GROUP > 0:
                offs += gl.minimum((start + first + run * RUN).to(gl.uint32) // GROUP, groups - 1).to(gl.int32)
            scale = gl.load(scales + offs) if GROUP else offs * 0
            loaded += ((scale, offs * 0 + ZERO_POINT if zeros is None else gl.load(zeros + offs)),)
        halves += (loaded,)
    return halves


@gluon.jit
def _chunk(
    words, loaded, CHUNK: gl.constexpr, START: gl.constexpr, QUANT_TYPE: gl.constexpr, GROUP: gl.constexpr,
    DTYPE: gl.constexpr,
):  # fmt: skip
    """[rows, 4, 2, 2, 2]: the pairs of the CHUNK-th 64 inputs in `words`, which are those from START in `loaded`."""
    RUN: gl.constexpr = _run(GROUP)
    SHUFFLE: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    loaded_scale_and_bias = coefficients(
        loaded[START // (4 * RUN)][0], loaded[START // (4 * RUN)][1], QUANT_TYPE, GROUP, DTYPE
    )
    pairs = ()
    for index in gl.static_range(8):
        scale_and_bias = loaded_scale_and_bias
        if GROUP > 0:
            scale_and_bias = ()
            for term in gl.static_range(len(loaded_scale_and_bias)):
                arguments = [loaded_scale_and_bias[term], (START + 8 * index) // RUN % 4]
                scale_and_bias += (
                    gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", arguments, gl.int32, is_pure=True, pack=1),
                )
        if QUANT_TYPE == "uint4" or QUANT_TYPE == "e2m1" or QUANT_TYPE == "nf4":
            pairs += (dequantise(words[2 * CHUNK + index // 4], index % 4, scale_and_bias, QUANT_TYPE, DTYPE),)
        else:
            pairs += (dequantise(words[8 * CHUNK + index], 0, scale_and_bias, QUANT_TYPE, DTYPE),)
    even = gl.join(gl.join(pairs[0], pairs[4]), gl.join(pairs[2], pairs[6]))
    return gl.join(even, gl.join(gl.join(pairs[1], pairs[5]), gl.join(pairs[3], pairs[7])))


@gluon.jit
def _multiply(left, slices, index, sums):
    """Start a product for each slice, and wait for those that the last call started."""
    started = ()
    for i in gl.static_range(len(slices)):
        started += (hopper.warpgroup_mma(left, slices[i].index(index).permute((1, 0)), sums[i], is_async=True),)
    return [hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(len(slices), deps=[acc])) for acc in started]


@gluon.jit
def _consume(
    ring, scales, zeros, rows, last, groups, first, count,
    QUANT_TYPE: gl.constexpr, ZERO_POINT: gl.constexpr, GROUP: gl.constexpr,
):  # fmt: skip
    """The consumer warps: dequantise and multiply. Scales come straight from memory, so they load UNROLL steps ahead.

    In the accumulator the halves alternate by 8 rows, so that a thread holds a gate and its up.
    """
    weights, slices, full, empty = ring
    values = slices[0]
    STAGES: gl.constexpr = full.shape[0]
    CHUNKS: gl.constexpr = values.shape[0] // STAGES
    gl.static_assert(CHUNKS > 1, "a lone chunk would be dequantised into the registers that wgmma still reads")
    BLOCK_K: gl.constexpr = 64 * CHUNKS
    UNROLL: gl.constexpr = 4 if GROUP else 1
    HALF: gl.constexpr = weights.shape[1]
    TOKENS: gl.constexpr = values.shape[1]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TOKENS, 16])
    row = gl.arange(0, HALF, gl.SliceLayout(1, _quads(gl.num_warps())))[:, None]
    indices = (gl.minimum(rows[0] + row, last) * groups, gl.minimum(rows[1] + row, last) * groups)
    following = _load_scales(scales, zeros, indices, first * BLOCK_K, groups, GROUP, ZERO_POINT, UNROLL * BLOCK_K)
    sums = [hopper.warpgroup_mma_init(gl.zeros([2 * HALF, TOKENS], gl.float32, layout)) for _ in slices]
    stage, previous, phase = 0, 0, 0
    gl.assume(count > 0)  # A way around the loop would make the assembler wait for each wgmma.
    for begin in range(0, count, UNROLL):
        current = following
        if GROUP > 0:
            start = (first + begin + UNROLL) * BLOCK_K
            following = _load_scales(scales, zeros, indices, start, groups, GROUP, ZERO_POINT, UNROLL * BLOCK_K)
        for step in gl.static_range(UNROLL):
            if step == 0 or begin + step < count:
                mbarrier.wait(full.index(stage), phase)
                halves = (_read(weights.index(2 * stage)), _read(weights.index(2 * stage + 1)))
                for chunk in gl.static_range(CHUNKS):
                    pairs = gl.join(
                        _chunk(
                            halves[0], current[0], chunk, step * BLOCK_K + chunk * 64, QUANT_TYPE, GROUP, values.dtype
                        ),
                        _chunk(
                            halves[1], current[1], chunk, step * BLOCK_K + chunk * 64, QUANT_TYPE, GROUP, values.dtype
                        ),
                    )
                    left = unpack_half2(pairs, values.dtype).reshape(HALF // 8, 8, 4, 8, 2, 2).permute(0, 4, 1, 3, 2, 5)
                    left = gl.convert_layout(left.reshape(2 * HALF, 64), gl.DotOperandLayout(0, layout, 2), True)
                    sums = _multiply(left, slices, stage * CHUNKS + chunk, sums)
                    if chunk == 0:  # The step before is done.
                        barrier()
                        mbarrier.arrive(empty.index(previous), pred=begin + step > 0)
                previous, stage = stage, gl.where(stage == STAGES - 1, 0, stage + 1)
                phase ^= (stage == 0).to(gl.int32)
    return [
        hopper.warpgroup_mma_wait(0, deps=[acc]) * missing_scale_factor(QUANT_TYPE, GROUP, values.dtype) for acc in sums
    ]


@gluon.jit(do_not_specialize=["tokens", "groups", "steps", "share"])
def _hopper_gemm(
    x, qweight, scales, zeros, tiles, order, out, tokens, width, groups, steps, share, bias, residual,
    ACTIVATION: gl.constexpr, GATED: gl.constexpr, CLAMP: gl.constexpr, UP_BIAS: gl.constexpr,
    QUANT_TYPE: gl.constexpr, ZERO_POINT: gl.constexpr, GROUP: gl.constexpr,
    SLICES: gl.constexpr, BLOCK_K: gl.constexpr, STAGES: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    TOKENS: gl.constexpr = x.block_shape[0]
    HALF: gl.constexpr = qweight.block_shape[0]
    CHUNKS: gl.constexpr = BLOCK_K // 64
    WARPS: gl.constexpr = gl.num_warps()
    outputs = width * (2 if GATED else 1)
    if tiles is None:
        token, end, block, base = gl.program_id(0) * SLICES * TOKENS, tokens, gl.program_id(1), 0
    else:
        if order is None:  # The experts' second product starts only once the first has waited for the tiles.
            pdl_wait(PDL)
        tile, block = tiles + 3 * gl.program_id(1), gl.program_id(0)
        base = gl.load(tile, cache_modifier=".cg") * outputs
        token, end = gl.load(tile + 1, cache_modifier=".cg"), gl.load(tile + 2, cache_modifier=".cg")
        if token >= end:
            return
    column = block * (HALF if GATED else 2 * HALF)
    rows = (base + column, base + column + (width if GATED else HALF))
    first = gl.program_id(2) * share
    count = gl.minimum(steps - first, share)

    weights = gl.allocate_shared_memory(qweight.dtype, [2 * STAGES, HALF, qweight.block_shape[1]], qweight.layout)
    slices = ()
    for _ in gl.static_range(SLICES):
        slices += (gl.allocate_shared_memory(x.dtype, [CHUNKS * STAGES, TOKENS, 64], x.layout),)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(STAGES):
        mbarrier.init(full.index(index), count=1)
        mbarrier.init(empty.index(index), count=1)
    hopper.fence_async_shared()
    ring, last = (weights, slices, full, empty), base + outputs - 1

    totals = gl.warp_specialize(
        [
            (_consume, (ring, scales, zeros, rows, last, groups, first, count, QUANT_TYPE, ZERO_POINT, GROUP)),
            (_produce, (ring, x, qweight, rows, token, first, count, PDL)),
        ],
        worker_num_warps=[1],
        worker_num_regs=[PRODUCER_REGISTERS],
    )
    pdl_wait(PDL)
    for index in gl.static_range(STAGES):
        mbarrier.invalidate(full.index(index))
        mbarrier.invalidate(empty.index(index))

    wide: gl.constexpr = gl.BlockedLayout([1, 4 if TOKENS > 8 else 2], [4, 8], [WARPS, 1], [1, 0])
    offset = gl.arange(0, HALF, gl.SliceLayout(0, wide))[None, :]
    if bias is not None:
        bias += base
    out += gl.program_id(2).to(gl.int64) * tokens * width
    output, second = column + offset, column + HALF + offset
    for piece in gl.static_range(SLICES):
        gate, up = totals[piece].reshape(HALF // 8, 2, 8, TOKENS).permute(3, 0, 2, 1).reshape(TOKENS, HALF, 2).split()
        gate, up = gl.convert_layout(gate, wide), gl.convert_layout(up, wide)
        offs, stop = token + piece * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, wide))[:, None], end
        if GROUP == 0 and scales is not None:
            gate *= widen_scale(gl.load(scales + gl.minimum(rows[0] + offset, last)))
            up *= widen_scale(gl.load(scales + gl.minimum(rows[1] + offset, last)))
        if order is not None:
            offs, stop = gl.load(order + offs, offs < end, tokens), tokens
        store_epilogue(gate, up, offs, output, out, stop, width, bias, residual, ACTIVATION, GATED, CLAMP, UP_BIAS)
        if not GATED:
            store_epilogue(up, 0.0, offs, second, out, stop, width, bias, residual, ACTIVATION, False, CLAMP, UP_BIAS)


def _descriptor(matrix: Tensor, rows: int, columns: int) -> TensorDescriptor:
    layout = gl.NVMMASharedLayout(min(columns * matrix.itemsize, 128), 8 * matrix.itemsize, rank=2)
    return TensorDescriptor.from_tensor(matrix, [rows, columns], layout)


def _registers(tile: Tile, bits: int) -> int:
    """The mean register count of a program's threads. No more than it needs, so that several programs fit on an SM.

    For each 16 rows, a warp holds their sums, two operands with their scales, and a step's codes.
    """
    operand_rows = tile.outputs // (16 * tile.warps)
    needed = min(operand_rows * (tile.tokens // 2 + 40 + tile.depth // (16 if bits == 4 else 4)) + 32, 232)
    if tile.warps == 8 and needed > 96:  # There is room for two, or for one.
        return 80 if needed <= 112 else 168
    return 8 * triton.cdiv(needed * tile.warps + 4 * PRODUCER_REGISTERS.value, 8 * (tile.warps + 4))


def hopper_gemm(
    x: Tensor, weight: Tensor, epilogue: Epilogue, tile: Tile, tiles: Tensor | None = None, order: Tensor | None = None
) -> Tensor:
    """The GEMM, with `x` in the order of the weight's codes.

    For stacked experts, each row of `tiles` has an expert, and the first and the end of its rows in `x`. With an
    `order`, row i of the result is stored as row order[i].
    """
    tokens, inputs = x.shape
    qweight, scales, zeros, fmt = operands(weight)
    outputs = qweight.shape[-2]
    words = qweight.flatten(0, -2).view(torch.int16 if fmt.quant_type in ("uint8", "e4m3") else torch.int32)
    steps = triton.cdiv(inputs, tile.depth)
    share = triton.cdiv(steps, tile.splits)
    tile = tile._replace(splits=triton.cdiv(steps, share))
    out, target, fused = split_outputs(x, outputs, epilogue, tile, x.dtype)
    blocks, slices = triton.cdiv(outputs, tile.outputs), 1 if tile.tokens % 3 else 3
    grid = (triton.cdiv(tokens, tile.tokens), blocks, tile.splits) if tiles is None else (blocks, len(tiles))
    _hopper_gemm[grid](
        _descriptor(aligned(x), tile.tokens // slices, 64),
        _descriptor(words, tile.outputs // 2, tile.depth // (8 if fmt.bits == 4 else 2)),
        scales, zeros, tiles, order, target, tokens, target.shape[-1], fmt.groups, steps, share,
        *fused.arguments(), fmt.quant_type, fmt.zero_point, fmt.group, slices, tile.depth, tile.stages,
        num_warps=tile.warps, maxnreg=_registers(tile, fmt.bits), **pdl(x.device),
    )  # fmt: skip
    return reduced(out, target, epilogue)
