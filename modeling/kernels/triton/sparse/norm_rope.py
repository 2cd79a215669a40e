"""Fused RMSNorm, RoPE and KV cache write in Triton. See `reference.norm_rope`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm_rope import RopeParams, Scatter
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2


@triton.jit
def _norm_rope(
    x, norm_weight, out, positions, slots, frequencies, row_stride, head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, EPS: tl.constexpr,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, ADJACENT: tl.constexpr, ROPE_OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, BLOCK_P: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channel, pair = tl.arange(0, BLOCK)[None, :], tl.arange(0, BLOCK_P)[None, :]
    pdl_wait(PDL)
    slot = row if slots is None else tl.load(slots + row).to(tl.int64)
    if slot < 0:
        return
    x += row * row_stride + head * head_stride
    out += (slot * HEADS + head) * SIZE
    first = ROPE_OFFSET + (2 * pair if ADJACENT else pair)
    second = first + (1 if ADJACENT else PAIRS)
    is_channel, is_pair = channel < SIZE, pair < PAIRS

    y = tl.load(x + channel, (head < HEADS) & is_channel, 0.0).to(tl.float32)
    a = tl.load(x + first, (head < HEADS) & is_pair, 0.0).to(tl.float32)
    b = tl.load(x + second, (head < HEADS) & is_pair, 0.0).to(tl.float32)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(y * y, 1) / SIZE + EPS)[:, None]
        y, a, b = y * scale, a * scale, b * scale
    if norm_weight is not None:
        y *= tl.load(norm_weight + channel, is_channel, 0.0).to(tl.float32)
        a *= tl.load(norm_weight + first, is_pair, 0.0).to(tl.float32)
        b *= tl.load(norm_weight + second, is_pair, 0.0).to(tl.float32)
    angle = tl.load(positions + row).to(tl.float32) * tl.load(frequencies + pair, is_pair, 0.0)
    cos, sin = tl.cos(angle) * MSCALE, tl.sin(angle) * MSCALE
    tl.store(
        out + channel, y, (head < HEADS) & is_channel & ((channel < ROPE_OFFSET) | (channel >= ROPE_OFFSET + 2 * PAIRS))
    )
    tl.store(out + first, a * cos - b * sin, (head < HEADS) & is_pair)
    tl.store(out + second, b * cos + a * sin, (head < HEADS) & is_pair)


def norm_rope(
    x: Tensor,
    positions: Tensor,
    rope: RopeParams,
    eps: float | None = None,
    norm_weight: Tensor | None = None,
    to: Scatter | None = None,
) -> Tensor:
    x = x if x.stride(2) == 1 else x.contiguous()
    (rows, heads, size), pairs = x.shape, len(rope.frequencies)
    out, slots = to or (x.new_empty(x.shape), None)
    block_heads = min(pow2(heads), max(8192 // pow2(size), 1))
    _norm_rope[rows, triton.cdiv(heads, block_heads)](
        x, norm_weight, out, positions, slots, rope.frequencies, x.stride(0), x.stride(1), heads, size, eps,
        pairs, rope.mscale, rope.adjacent, rope.offset, block_heads, pow2(size), pow2(pairs), **pdl(x.device),
    )  # fmt: skip
    return out
