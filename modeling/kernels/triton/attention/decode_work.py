"""The work items of a decode step, computed on the GPU, for a host engine that keeps its KV lengths only there."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.attention.paged import FIELDS, ITEM_FIELDS
from modeling.kernels.triton.launch import pow2

MAX_SPLITS = 64
UNSORTED_REQUESTS = 16
"""More requests than this are taken longest first, so that short ones fill the last wave."""
_ALIGNMENT = tl.constexpr(64)
_BLOCK = tl.constexpr(16)


@triton.jit(do_not_specialize=["requests", "slots", "table_stride"])
def _plan_decode(
    kv_lens, order, items, spans, requests, slots, table_stride, WINDOW: tl.constexpr, REQUESTS: tl.constexpr
):
    request = tl.arange(0, REQUESTS)
    exists = request < requests
    if order is not None:
        request = tl.load(order + request, exists, 0).to(tl.int32)
    end = tl.load(kv_lens + request, exists, 0).to(tl.int32)
    keys = end if WINDOW is None else tl.minimum(end, WINDOW)
    even = tl.maximum(tl.cdiv(tl.sum(keys), slots), 1)
    step = tl.maximum(tl.cdiv(keys, tl.maximum(keys // even, 1) * _ALIGNMENT), 1) * _ALIGNMENT
    splits = tl.cdiv(keys, step)
    first = tl.cumsum(splits, 0) - splits
    stores_span = exists & (tl.program_id(0) == 0)
    tl.store(spans + 2 * request, first, stores_span)
    tl.store(spans + 2 * request + 1, tl.where(splits > 1, splits, 0), stores_span)

    # [items, requests]: an item belongs to one request, or to none if it is padding.
    item = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    split = item[:, None] - first[None, :]
    owned = ((split >= 0) & (split < splits[None, :])).to(tl.int32)
    start = (end - keys)[None, :] + split * step[None, :]
    token, stored = tl.sum(owned * request[None, :], 1), item < requests + slots
    items += item * FIELDS
    tl.store(items, token, stored)
    tl.store(items + 1, tl.sum(owned, 1), stored)
    tl.store(items + 2, tl.sum(owned * (end - 1)[None, :], 1), stored)
    tl.store(items + 3, token * table_stride, stored)
    tl.store(items + 4, tl.sum(owned * start, 1), stored)
    tl.store(items + 5, tl.sum(owned * tl.minimum(start + step[None, :], end[None, :]), 1), stored)
    tl.store(items + 6, tl.sum(owned * tl.where(splits[None, :] > 1, split, -1), 1), stored)
    tl.store(items + 7, 0, stored)


def plan_decode(kv_lens: Tensor, table_stride: int, window: int | None, slots: int) -> tuple[Tensor, Tensor]:
    """The items and spans for `paged.attend` over a block table, with request i as token i. A length of 0 is padding.

    Long requests are cut evenly, until the GPU has about `slots` items.
    """
    requests = len(kv_lens)
    slots = min(slots, MAX_SPLITS * requests)
    items = kv_lens.new_empty(requests + slots, len(ITEM_FIELDS), dtype=torch.int32)
    spans = items.new_empty(requests, 2)
    order = kv_lens.argsort(descending=True) if requests > UNSORTED_REQUESTS else None
    _plan_decode[(triton.cdiv(len(items), _BLOCK.value),)](
        kv_lens, order, items, spans, requests, slots, table_stride, window, pow2(requests, 64)
    )  # fmt: skip
    return items, spans
