"""The gate and grouped RMSNorm that follow Mamba-2's SSM, in Triton. The SSM is in `recurrent.mamba2`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _gate_and_norm(
    x, gate, weight, out, gate_stride, eps,
    CHANNELS: tl.constexpr, SIZE: tl.constexpr, GATE_FIRST: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    channel, in_bounds = tl.program_id(1) * SIZE + lane, lane < SIZE
    if weight is not None:
        norm_weight = tl.load(weight + channel, in_bounds, 0.0).to(tl.float32)
    pdl_wait(PDL, SHORT_KERNEL=True)
    y = tl.load(x + token * CHANNELS + channel, in_bounds, 0.0).to(tl.float32)
    z = tl.load(gate + token * gate_stride + channel, in_bounds, 0.0).to(tl.float32)
    gated = y * z * tl.sigmoid(z)
    if weight is not None:
        normed = gated if GATE_FIRST else y
        gated *= tl.rsqrt(tl.sum(normed * normed, 0) / SIZE + eps) * norm_weight
    tl.store(out + token * CHANNELS + channel, gated, in_bounds)


def gate_and_norm(x: Tensor, gate: Tensor, weight: Tensor | None, size: int, eps: float, gate_first: bool) -> Tensor:
    (tokens, channels), out = x.shape, x.new_empty(x.shape)
    gate = row_major(gate)
    _gate_and_norm[tokens, channels // size](
        x.contiguous(), gate, weight, out, gate.stride(0), eps, channels, size, gate_first, pow2(size),
        num_warps=8 if size > 2048 else 4, **pdl(x.device),
    )  # fmt: skip
    return out
