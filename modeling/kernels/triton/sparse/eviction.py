"""Moves tokens out of the KV caches of all layers and back, in one launch each. The reference has the shapes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pow2

TOKENS = 32


@triton.jit(
    do_not_specialize=["first_layer", "requests", "slots_stride", "count", "held"],
    do_not_specialize_on_alignment=["slots"],
)
def _move(
    caches, entries, chosen, slots, first_layer, requests, slots_stride, count, held,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    TOKENS: tl.constexpr, BLOCK_D: tl.constexpr,
):  # fmt: skip
    sequence = tl.program_id(0).to(tl.int64)
    head, request, layer = sequence % HEADS, sequence // HEADS % requests, first_layer + sequence // HEADS // requests
    cache = caches[0]
    for index in tl.static_range(1, len(caches)):
        if layer == index:
            cache = caches[index]
    token, channel = tl.program_id(1) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, BLOCK_D)[None, :]
    in_bounds = (token < count)[:, None] & (channel < DIM)
    slot = tl.load(slots + request * slots_stride + token, token < count, 0).to(tl.int64)
    paged = (cache + slot // PAGE * STRIDES[0] + slot % PAGE * STRIDES[1] + head * STRIDES[2])[:, None] + channel
    if chosen is None:
        tl.store(entries + (sequence * held + token)[:, None] * DIM + channel, tl.load(paged, in_bounds), in_bounds)
    else:
        source = tl.load(chosen + sequence * count + token, token < count, 0)
        tl.store(paged, tl.load(entries + (sequence * held + source)[:, None] * DIM + channel, in_bounds), in_bounds)


def _launch(caches: tuple[Tensor, ...], layers: range, slots: Tensor, entries: Tensor, chosen: Tensor | None) -> None:
    (requests, count), (_, page, heads, dim) = slots.shape, caches[0].shape
    _move[len(entries) * heads, triton.cdiv(count, TOKENS)](
        caches, entries, chosen, slots, layers.start, requests, slots.stride(0), count, entries.shape[2],
        caches[0].stride()[:3], page, heads, dim, TOKENS, pow2(dim),
    )  # fmt: skip


def gather_heads(caches: tuple[Tensor, ...], layers: range, slots: Tensor) -> Tensor:
    (requests, count), (heads, dim) = slots.shape, caches[0].shape[2:]
    entries = torch.empty(len(layers) * requests, heads, count, dim, dtype=caches[0].dtype, device=slots.device)
    _launch(caches, layers, slots, entries, None)
    return entries


def scatter_heads(caches: tuple[Tensor, ...], layers: range, slots: Tensor, entries: Tensor, chosen: Tensor) -> None:
    _launch(caches, layers, slots, entries.contiguous(), chosen.contiguous())
