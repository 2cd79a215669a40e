"""The paged KV cache inside a kernel, and the kernel that applies QK-norm and RoPE and writes to it."""

from typing import NamedTuple

import torch

from modeling.kernels.cpu.compiler import Address, Float, Int, kernel
from modeling.kernels.cpu.language import (
    LANES,
    Pointer,
    Value,
    constant,
    lane_indices,
    loop,
    shared_loop,
    thread_index,
    where,
)
from modeling.kernels.cpu.norm import NormArguments, normalised


class Heads(NamedTuple):
    """[tokens, heads, size], with the strides of the first two axes."""

    address: Address
    heads: Int
    size: Int
    token_stride: Int
    head_stride: Int


class Cache(NamedTuple):
    """[pages, page size, heads, size], with the strides of the first three axes."""

    address: Address
    page_size: Int
    heads: Int
    size: Int
    page_stride: Int
    token_stride: Int
    head_stride: Int

    def entry(self, dtype: torch.dtype, page: Value, place: Value) -> Pointer:
        """The first head of the token at `place` in a page."""
        return Pointer(self.address, dtype) + (page * self.page_stride + place * self.token_stride)


class Tables(NamedTuple):
    """What changes from one step to the next. It lies in memory, as int64, so that a recorded launch sees it.

    `pages` and `slots` are int32, `partials` float32, and the others int64. A row of `tokens` is the start of the
    request's pages, and the token's position, first key and last key. The attention kernels describe the others.
    """

    tokens: Address
    pages: Address
    slots: Address
    splits: Address
    split_count: Int
    merges: Address
    merge_count: Int
    partials: Address
    tiles: Address
    tile_count: Int


def read_tables(address: Value) -> Tables:
    return Tables(*(Pointer(address, torch.int64)[index] for index in range(len(Tables._fields))))


class Rope(NamedTuple):
    """A `CosSin`, or with `width` 0, none."""

    cos: Address
    sin: Address
    width: Int
    adjacent: Int
    offset: Int


class QKNormArguments(NamedTuple):
    """A `QKNorm`, or with `present` 0, none."""

    present: Int
    q_weight: Address
    k_weight: Address
    eps: Float


def _rotate(head: Pointer, rotated: Pointer, rope: Rope, token: Value) -> None:
    """Write the RoPE channels of `head` to the same places of `rotated`."""
    adjacent = rope.adjacent != 0
    distance = where(adjacent, 1, rope.width // 2)
    for offset in loop(0, rope.width, LANES):
        count, channels, at = rope.width - offset, lane_indices() + offset, rope.offset + offset
        leads = where(adjacent, (channels & 1) == 0, channels < distance)
        partner = where(leads, head.load(at + distance), head.load(at - distance))
        cos, sin = (Pointer(table).load(token * rope.width + offset, count) for table in (rope.cos, rope.sin))
        rotated.store(at, head.load(at, count) * cos + partner * sin, count)


@kernel
def rotate_and_store(
    dtype: torch.dtype,
    cache_dtype: torch.dtype,
    /,
    tokens: Int,
    q: Heads,
    k: Heads,
    v: Heads,
    qk_norm: QKNormArguments,
    rope: Rope,
    tables: Address,
    keys: Cache,
    values: Cache,
    queries: Address,
    workspace: Address,
) -> None:
    """Write the rotated q to the float32 `queries`, and k and v to the caches. Each thread has 4 heads of workspace."""
    head = Pointer(workspace) + (thread_index() * 4 + 1) * q.size
    rotated, none = head + 2 * q.size, constant(0, "i64")

    def prepare(source: Heads, token: Value, index: Value, weight: Value, target: Pointer) -> None:
        row = Pointer(source.address, dtype) + (token * source.token_stride + index * source.head_stride)
        norm = NormArguments(qk_norm.present, weight, qk_norm.eps, none, none, constant(0, "float"))
        for offset, vector in normalised(row, source.size, norm, dtype):
            head.store(offset, vector)
            target.store(offset, vector)
        _rotate(head, target, rope, token)

    slots = read_tables(tables).slots
    for token in shared_loop(tokens):
        for index in loop(0, q.heads):
            prepare(q, token, index, qk_norm.q_weight, Pointer(queries) + (token * q.heads + index) * q.size)
        slot = Pointer(slots, torch.int32)[token]
        key, value = (c.entry(cache_dtype, slot // c.page_size, slot % c.page_size) for c in (keys, values))
        for index in loop(0, k.heads):
            prepare(k, token, index, qk_norm.k_weight, rotated)
            for offset in loop(0, k.size, LANES):
                key.store(index * keys.head_stride + offset, rotated.load(offset))
            source = Pointer(v.address, dtype) + (token * v.token_stride + index * v.head_stride)
            for offset in loop(0, v.size, LANES):
                value.store(index * values.head_stride + offset, source.load(offset))
