"""Softmax attention (GQA) over padded blocks, and reads and writes of the paged KV cache.

N tiles, Q queries, K keys, H query heads, G KV heads, D head size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor


def is_fp8(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize == 1


def store(cache: Tensor, slots: Tensor, entries: Tensor) -> None:
    """Write `entries` [tokens, ...] to `slots` of `cache` [pages, page size, ...]."""
    if is_fp8(cache.dtype):  # torch indexes FP8 only as bytes, and would overflow where this saturates.
        largest = torch.finfo(cache.dtype).max
        cache, entries = cache.view(torch.uint8), entries.clamp(-largest, largest).to(cache.dtype).view(torch.uint8)
    if cache.is_contiguous():
        cache.flatten(0, 1).index_copy_(0, slots, entries if entries.dtype == cache.dtype else entries.to(cache.dtype))
    else:
        cache[slots // cache.shape[1], slots % cache.shape[1]] = entries.to(cache.dtype)


def gather(cache: Tensor, slots: Tensor, dtype: torch.dtype) -> Tensor:
    """The entries of `cache` [pages, page size, ...] at `slots`, as [*slots.shape, ...]."""
    if is_fp8(cache.dtype):
        return gather(cache.view(torch.uint8), slots, torch.uint8).view(cache.dtype).to(dtype)
    if cache.is_contiguous():
        return cache.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape).to(dtype)
    return cache[slots // cache.shape[1], slots % cache.shape[1]].to(dtype)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor,
    scale: float,
    soft_cap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [N, Q, H, D]; k, v [N, K, G, D]; visible [N, Q, K]; bias [N, H, Q, K]; sinks [H]. Returns [N, Q, H, D]."""
    n, queries, heads, _ = q.shape
    kv_heads = k.shape[2]
    q, k, v, visible = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), visible[:, None]

    if soft_cap is None and bias is None and sinks is None and q.device.type == "cpu":
        # The same result from torch's fused kernel. A lone query's heads become rows, so that each key is read once.
        rows = q.reshape(n, kv_heads, -1, q.shape[-1]) if queries == 1 else q
        out = F.scaled_dot_product_attention(rows, k, v, visible, scale=scale, enable_gqa=True)
        return out.reshape(n, heads, queries, -1).transpose(1, 2)

    rows = q.reshape(n, kv_heads, -1, q.shape[-1]).float()
    scores = (rows @ k.float().mT * scale).view(n, heads, queries, -1)
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if bias is not None:
        scores = scores + bias
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        weights = torch.cat([scores, sinks.float()[:, None, None].expand(n, -1, queries, 1)], -1).softmax(-1)[..., :-1]
    out = weights.reshape(n, kv_heads, -1, weights.shape[-1]) @ v.float()
    return out.view(n, heads, queries, -1).transpose(1, 2).to(q.dtype)


def attend_all(q: Tensor, k: Tensor, v: Tensor, scale: float, soft_cap: float | None, sinks: Tensor | None) -> Tensor:
    """`attend` for one query [1, H, D] that sees all of k and v [1, G, K, D]. Returns [1, H, D]."""
    (_, kv_heads, keys, size) = k.shape
    if soft_cap is None and sinks is None and q.is_cpu:
        rows = q.reshape(1, kv_heads, -1, size)
        out = F.scaled_dot_product_attention(rows, k, v, scale=scale)
        return out.reshape(1, q.shape[1], -1)
    visible = torch.ones(1, 1, keys, dtype=torch.bool, device=q.device)
    return attend(q[None], k.transpose(1, 2), v.transpose(1, 2), visible, scale, soft_cap, sinks=sinks)[0]
