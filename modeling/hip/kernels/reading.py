"""Reads a token's key or value in Triton: from the GPU's bank of offloaded tokens if it is there, else the cache."""

import functools
import os
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from modeling.hip.offload import Bank
from modeling.hip.refresh import FIELDS

COLUMNS = tl.constexpr(len(FIELDS))


def padded(size: int) -> int:
    """`size` rounded up to a power of two that `tl.dot` accepts."""
    return max(triton.next_power_of_2(size), 16)


@functools.cache
def has_large_tiles(device: torch.device) -> bool:
    """Whether a block can have over 200 KB of shared memory."""
    if device.type != "cuda" or torch.version.hip or os.environ.get("MODELING_PORTABLE_KERNELS") == "1":
        return False
    return torch.cuda.get_device_capability(device)[0] in (9, 10)


def bank_arguments(bank: Bank | None) -> tuple[Any, ...]:
    return bank[:4] if bank else (None,) * 4


@triton.jit
def locate(pages, position, table, owners, PAGE: tl.constexpr):
    """The page and place of each position, and its row in the bank, which is negative if it has none."""
    page, offs = tl.load(pages + position.to(tl.uint32) // PAGE), (position.to(tl.uint32) % PAGE).to(tl.int32)
    row = offs
    if table is not None:
        slot = page * PAGE + offs
        row = tl.load(table + slot)
        row = tl.where(tl.load(owners + tl.maximum(row, 0)) == slot, row, -1)
    return page, offs, row


@triton.jit
def read(
    cache, banked, page, offs, row, kv_head,
    STRIDES: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """[tokens, WIDTH] of one KV head."""
    head, channel = kv_head.to(tl.int64), tl.arange(0, WIDTH)[None, :]
    first = cache + (page.to(tl.int64) * STRIDES[0] + offs.to(tl.int64) * STRIDES[1] + head * STRIDES[2])
    if banked is not None:  # AMD's compiler cannot choose between pointers into two tensors, only between integers.
        bank_row = banked + (row.to(tl.int64) * KV_HEADS + head) * SIZE
        if is_cuda():
            first = tl.where(row >= 0, bank_row, first)
        else:
            first = tl.where(row >= 0, bank_row.to(tl.int64), first.to(tl.int64)).to(first.dtype)
    return tl.load(first[:, None] + channel, channel < SIZE, 0.0)


@triton.jit
def soft_capped(scores, CAP: tl.constexpr):
    return CAP - 2 * CAP / (tl.exp(scores * (2 / CAP)) + 1)


@triton.jit(do_not_specialize=["count"])
def _fetch(
    source, target, slots, rows, count,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr,
    TOKENS: tl.constexpr,
):  # fmt: skip
    entry, channel = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS), tl.arange(0, WIDTH)[None, :]
    row, slot = tl.load(rows + entry, entry < count, -1).to(tl.int64), tl.load(slots + entry, entry < count, 0)
    if tl.max(row) < 0:
        return
    wanted = (row >= 0)[:, None] & (channel < SIZE)
    source += (slot // PAGE * STRIDES[0] + slot % PAGE * STRIDES[1])[:, None] + channel
    target += row[:, None] * (KV_HEADS * SIZE) + channel
    for _ in range(KV_HEADS):
        tl.store(target, tl.load(source, wanted), wanted)
        source += STRIDES[2]
        target += SIZE


def fetch(source: Tensor, target: Tensor, slots: Tensor, rows: Tensor) -> None:
    (_, page, kv_heads, size), tokens = source.shape, 16
    _fetch[(triton.cdiv(len(slots), tokens),)](
        source, target, slots, rows, len(slots), source.stride()[:3], page, kv_heads, size, padded(size), tokens
    )
