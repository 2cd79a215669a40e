"""RoPE from tables of cosines and sines in Triton, for transformers' model code. See `reference.rope_tables`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _rotate(x, out, cos, sin, head, HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK: tl.constexpr):
    pair = tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = head * (2 * HALF) + pair, (head < HEADS) & (pair < HALF)
    a, b = tl.load(x + offs, in_bounds).to(tl.float32), tl.load(x + offs + HALF, in_bounds).to(tl.float32)
    cos_a, cos_b = tl.load(cos + pair, pair < HALF), tl.load(cos + pair + HALF, pair < HALF)
    sin_a, sin_b = tl.load(sin + pair, pair < HALF), tl.load(sin + pair + HALF, pair < HALF)
    tl.store(out + offs, a * cos_a.to(tl.float32) - b * sin_a.to(tl.float32), in_bounds)
    tl.store(out + offs + HALF, b * cos_b.to(tl.float32) + a * sin_b.to(tl.float32), in_bounds)


@triton.jit
def _rotate_by_tables(
    q, k, cos, sin, q_out, k_out, q_stride, k_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, HALF: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    q_parts: tl.constexpr = (HEADS + BLOCK_H - 1) // BLOCK_H
    head, row = tl.arange(0, BLOCK_H)[:, None], token * (2 * HALF)
    pdl_wait(PDL, SHORT_KERNEL=True)
    if part < q_parts:
        head += part * BLOCK_H
        _rotate(q + token * q_stride, q_out + row * HEADS, cos + row, sin + row, head, HEADS, HALF, BLOCK)
    else:
        head += (part - q_parts) * BLOCK_H
        _rotate(k + token * k_stride, k_out + row * KV_HEADS, cos + row, sin + row, head, KV_HEADS, HALF, BLOCK)


def rotate_by_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    q, k = row_major(q), row_major(k)
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    q_out, k_out = q.new_empty(q.shape), k.new_empty(k.shape)
    block_heads = max(2048 // pow2(size), 1)
    _rotate_by_tables[tokens, triton.cdiv(heads, block_heads) + triton.cdiv(kv_heads, block_heads)](
        q, k, cos.contiguous(), sin.contiguous(), q_out, k_out, q.stride(0), k.stride(0),
        heads, kv_heads, size // 2, block_heads, pow2(size // 2), **pdl(q.device),
    )  # fmt: skip
    return q_out, k_out
