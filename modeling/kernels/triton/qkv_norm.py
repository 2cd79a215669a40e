"""QK-norm in Triton: the RMSNorms of all query, key and value heads in one kernel."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _qkv_norm(
    q, k, v, q_weight, k_weight, out, q_stride, k_stride, v_stride, eps,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, ALL: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    channel = tl.arange(0, BLOCK)[None, :]
    offs, in_bounds = head * SIZE + channel, (head < ALL) & (channel < SIZE)
    is_q, is_v = head < HEADS, head >= HEADS + KV_HEADS
    norm_weight = tl.full((BLOCK_H, BLOCK), 1.0, tl.float32)
    if q_weight is not None:
        norm_weight = tl.where(is_q, tl.load(q_weight + channel, channel < SIZE).to(tl.float32), norm_weight)
    if k_weight is not None:
        norm_weight = tl.where(is_q | is_v, norm_weight, tl.load(k_weight + channel, channel < SIZE).to(tl.float32))
    pdl_wait(PDL, SHORT_KERNEL=True)
    y = tl.load(q + token * q_stride + offs, in_bounds & is_q, 0.0).to(tl.float32)
    y += tl.load(k + token * k_stride + offs - HEADS * SIZE, in_bounds & ~is_q & ~is_v, 0.0).to(tl.float32)
    if v is not None:
        y += tl.load(v + token * v_stride + offs - (HEADS + KV_HEADS) * SIZE, in_bounds & is_v, 0.0).to(tl.float32)
    tl.store(
        out + token * (ALL * SIZE) + offs, y * tl.rsqrt(tl.sum(y * y, 1) / SIZE + eps)[:, None] * norm_weight, in_bounds
    )


def qkv_norm(
    q: Tensor, k: Tensor, v: Tensor | None, q_weight: Tensor | None, k_weight: Tensor | None, eps: float
) -> Tensor:
    q, k, v = row_major(q), row_major(k), None if v is None else row_major(v)
    (tokens, heads, size), kv_heads = q.shape, k.shape[1]
    total = heads + kv_heads * (1 if v is None else 2)
    out = q.new_empty(tokens, total, size)
    block_heads = min(pow2(total), max(1024 // pow2(size), 1))
    _qkv_norm[tokens, triton.cdiv(total, block_heads)](
        q, k, v, q_weight, k_weight, out, q.stride(0), k.stride(0), 0 if v is None else v.stride(0), eps,
        heads, kv_heads, total, size, block_heads, pow2(size), **pdl(q.device),
    )  # fmt: skip
    return out
