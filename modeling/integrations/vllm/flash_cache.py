"""Our kernels on the KV cache of vLLM's FlashAttention backend.

The kernel that applies RoPE also writes the cache. Decode steps attend on our kernel, which is the faster there.
FlashAttention takes the steps with prefill.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling.attention import AttentionSpec
from modeling.attention.backends.triton.dense import Dense
from modeling.integrations.hosted_attention import FusedRope, rotate_and_store
from modeling.kernels.triton.attention import paged
from modeling.kernels.triton.attention.decode_work import plan_decode
from modeling.kernels.triton.launch import gpu_info

MAX_REQUESTS = 1024
"""Each program of `plan_decode` holds all requests' lengths."""


class DecodePlan(NamedTuple):
    items: Tensor
    spans: Tensor
    tile: paged.Tile


def plan(spec: AttentionSpec, metadata: Any, tokens: int, dtype: torch.dtype) -> DecodePlan | None:
    """None unless the step is one for our kernel. Lengths are read on the GPU, so a CUDA graph may replay this."""
    kv_lens, device = metadata.seq_lens, metadata.seq_lens.device
    decodes = metadata.max_query_len == 1 and len(kv_lens) == tokens <= MAX_REQUESTS
    if not decodes or spec.alibi or Dense().unsupported(spec, device, dtype):
        return None
    tile = paged.choose_tile(spec.heads // spec.kv_heads, spec.head_dim, dtype, device, True, tokens)
    slots = max(gpu_info(device).sms * tile.resident // spec.kv_heads, 1)
    return DecodePlan(*plan_decode(kv_lens, metadata.block_table.stride(0), spec.window, slots), tile)


def attend(
    spec: AttentionSpec, inputs: Any, layer: Any, context: Any, rope: FusedRope, decode: DecodePlan | None
) -> Tensor:
    """`layer` is vLLM's, and its cache is [blocks, KV heads, block size, key and value]."""
    keys, values = layer.kv_cache.transpose(1, 2).split(spec.head_dim, -1)
    q = rotate_and_store(inputs, rope, keys, values, context.slot_mapping[layer.layer_name])
    if decode is None:
        return layer(q, None, None).view(q.shape)
    out, scoring = torch.empty_like(q), paged.Scoring(spec.scale, spec.window, spec.soft_cap, None, inputs.sinks)
    partials = paged.new_partials(decode.spans, len(decode.items), spec.heads, spec.head_dim)
    block_table = context.attn_metadata[layer.layer_name].block_table
    paged.attend(q, keys, values, out, decode.items, block_table, scoring, decode.tile, partials)
    paged.merge(out, partials, inputs.sinks)
    return out
