"""LoRA in Triton. `lora_gemm` serves batches, and this a single token: a shrink kernel (A) and an expand kernel (B).

At one token an adapter's bytes are nothing, and its cost is the latency of its kernels. So the first of the two runs
beside the end of the base layer's product, and the second has its weights loaded by the time that product is done.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.lora import LoRAWeights
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.triton.activation import NO_ACTIVATION, apply, apply_gated
from modeling.kernels.triton.launch import SMALL_WEIGHT, pdl, pdl_wait, pow2
from modeling.kernels.triton.linear.lora_gemm import lora_linear
from modeling.kernels.triton.norm import fused_norm_args, is_fusable, normalise

__all__ = ["add_lora", "lora_linear"]


@triton.jit
def _shrink(
    x, down, norm_weight, out, eps,
    INPUTS: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr, COLUMNS: tl.constexpr, EARLY: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    # With EARLY, the kernel before this one read x too, and let this one start only once x was complete.
    if PDL:
        if not EARLY:
            gdc_wait()
        gdc_launch_dependents()
    row = tl.program_id(0)
    total = tl.zeros((COLUMNS,), tl.float32)
    squares = tl.zeros((COLUMNS,), tl.float32)
    for start in tl.static_range(0, INPUTS, COLUMNS):
        column = start + tl.arange(0, COLUMNS)
        values = tl.load(x + column, column < INPUTS, 0.0, cache_modifier=".cg").to(tl.float32)
        if norm_weight is not None:
            squares += values * values
            values *= tl.load(norm_weight + column, column < INPUTS, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
        total += values * tl.load(down + row * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
    result = tl.sum(total)
    if norm_weight is not None:
        result *= tl.rsqrt(tl.sum(squares) / INPUTS + eps)
    if PDL:
        gdc_wait()
    tl.store(out + row, result)


@triton.jit
def _changed(y, tile, shrunk, dora_scale, shift, row, in_bounds):
    out = tl.load(y + row, in_bounds, 0.0).to(tl.float32) + tl.sum(tile.to(tl.float32) * shrunk, 1)
    if dora_scale is not None:
        out = out * tl.load(dora_scale + row, in_bounds, 0.0) + tl.load(shift + row, in_bounds, 0.0)
    return out


@triton.jit
def _expand(
    y, shrunk, up, dora_scale, shift, residual, out,
    OUTPUTS: tl.constexpr, RANK: tl.constexpr,
    ACTIVATION: tl.constexpr, GATED: tl.constexpr, CLAMP: tl.constexpr, UP_BIAS: tl.constexpr,
    ROWS: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, rank = tl.program_id(0) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    in_bounds = row < OUTPUTS
    offs, present = row[:, None] * RANK + rank, in_bounds[:, None] & (rank < RANK)
    tile = tl.load(up + offs, present, 0.0)
    if GATED:
        second_tile = tl.load(up + OUTPUTS * RANK + offs, present, 0.0)
    pdl_wait(PDL)

    values = tl.load(shrunk + rank, rank < RANK, 0.0)
    result = _changed(y, tile, values, dora_scale, shift, row, in_bounds)
    if GATED:
        second = _changed(y, second_tile, values, dora_scale, shift, OUTPUTS + row, in_bounds)
        result = apply_gated(result, second, ACTIVATION, CLAMP, UP_BIAS)
    else:
        result = apply(result, ACTIVATION)
    if residual is not None:
        result += tl.load(residual + row, in_bounds).to(tl.float32)
    tl.store(out + row, result, in_bounds)


def add_lora(
    y: Tensor,
    x: Tensor,
    change: LoRAWeights,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    base_input = x
    rank, inputs = change.down.shape
    if norm is not None and not is_fusable(norm):
        x, norm = normalise(x, norm), None
    x = x.contiguous()
    early = x is base_input and y.shape[1] * inputs >= SMALL_WEIGHT
    shrunk = torch.empty(rank, dtype=torch.float32, device=x.device)
    norm_weight, eps, offset = fused_norm_args(norm)
    _shrink[(rank,)](
        x, change.down, norm_weight, shrunk, eps,
        inputs, offset, min(pow2(inputs), 4096), early, num_warps=8, **pdl(x.device),
    )  # fmt: skip

    outputs = y.shape[1] // (2 if activation is not None and activation.gated else 1)
    out = y.new_empty(1, outputs)
    rows = min(max(4096 // pow2(rank), 1), 128)
    _expand[(triton.cdiv(outputs, rows),)](
        y.contiguous(), shrunk, change.up, change.dora_scale, change.shift,
        None if residual is None else residual.contiguous(), out,
        outputs, rank, *(activation or NO_ACTIVATION), rows, pow2(rank), **pdl(x.device),
    )  # fmt: skip
    return out
