"""Attention in static, bucketed shapes, for devices that compile a graph for each shape.

B requests, S queries, N blocks, P tokens in a page, G KV heads, R query heads on each, D head size. Columns that hold
no token are zeroed, since a bias of -inf does not remove a NaN.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.attention import attend


def attend_prompts(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    block_list: Tensor,
    context_lens: Tensor,
    attn_bias: Tensor | None,
    kernel_window: int | None,
    scale: float,
    soft_cap: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """q, k, v: [B, S, heads, D]. keys, values: [pages, P, G, D]. With no `attn_bias` the attention is causal."""
    query, column = (torch.arange(size, device=q.device) for size in (q.shape[1], block_list.shape[1] * keys.shape[1]))
    held = (column < context_lens[:, None])[:, :, None, None]
    k = torch.cat([torch.where(held, keys[block_list].flatten(1, 2).to(q.dtype), 0), k], 1)
    v = torch.cat([torch.where(held, values[block_list].flatten(1, 2).to(q.dtype), 0), v], 1)
    if attn_bias is None and kernel_window is not None:
        visible = (query <= query[:, None]) & (query > query[:, None] - kernel_window)
        attn_bias = torch.where(visible, 0.0, -torch.inf)[None, None]
    if soft_cap is None and slopes is None and sinks is None:
        q, k, v, mask = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attn_bias
        mask = None if mask is None else mask.to(q.dtype)
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        return out.transpose(1, 2)

    bias = None
    if slopes is not None:
        positions = context_lens[:, None] + query
        k_positions = torch.cat([column.expand(len(q), -1), positions], 1)
        bias = slopes[:, None, None] * (k_positions[:, None, None] - positions[:, None, :, None])
    visible = (query <= query[:, None])[None] if attn_bias is None else attn_bias[:, 0] == 0
    return attend(q, k, v, visible, scale, soft_cap, bias, sinks)


def attend_blocks(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    block_list: Tensor,
    block_mapping: Tensor,
    block_distances: Tensor,
    attn_bias: Tensor,
    scale: float,
    soft_cap: float | None,
    slopes: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """One query a request, [B, heads, D]. Each block is attended alone, and `block_mapping` [N, B] joins them."""
    blocks, page = attn_bias.shape
    heads, kv_heads = q.shape[1], keys.shape[2]
    held = ((attn_bias == 0) & (block_mapping.sum(1, keepdim=True) > 0))[:, :, None, None]
    k, v = (torch.where(held, pool[block_list].float(), 0) for pool in (keys, values))
    block_queries = (block_mapping @ q.flatten(1).float()).view(blocks, kv_heads, heads // kv_heads, -1)
    scores = torch.einsum("ngrd,npgd->ngrp", block_queries, k).reshape(blocks, heads, page) * scale
    if soft_cap is not None:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if slopes is not None:
        scores = scores + slopes[:, None] * (block_distances[:, None, None] + torch.arange(page, device=q.device))
    scores = scores + attn_bias[:, None]

    # Padding requests have no block, and padding blocks no request: both get a peak of 0 and stay finite.
    block_peaks = torch.where(block_mapping[:, :, None] > 0, scores.amax(-1)[:, None], -torch.inf)
    maxima = block_peaks.amax(0).nan_to_num(neginf=0)
    weights = torch.exp(scores - (block_mapping @ maxima)[:, :, None])
    exp_sum = block_mapping.T @ weights.sum(-1)
    if sinks is not None:
        exp_sum = exp_sum + torch.exp(sinks.float() - maxima)
    attn_output = torch.einsum("ngrp,npgd->ngrd", weights.view(blocks, kv_heads, -1, page), v)
    return ((block_mapping.T @ attn_output.flatten(1)).view(len(q), heads, -1) / exp_sum.clamp(min=1)[:, :, None]).to(
        q.dtype
    )
