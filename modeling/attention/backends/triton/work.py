"""Cuts a batch into the work items of the paged attention kernel, on the host: split-KV and shared prefixes.

For a static batch each list is padded to a bound that depends only on the batch's shape.
"""

import numpy as np
import torch

from modeling.arrays import Array, ceil_div, cumsum_from_zero, ranges, segment_indices
from modeling.attention import ForwardBatch, PageTable, Plan, copied, matched, rebound
from modeling.kernels.triton.attention.paged import BIDIRECTIONAL, ITEM_FIELDS

SPLIT_ALIGNMENT = 64
"""Key ranges are cut at multiples of this."""
MAX_SPLITS = 64
SHARED_GROUPS = 16
"""At most this many shared prefixes, those that save most, are attended once. Fewer items than this are split."""
SHARED_SPLITS = 4


def _requests(batch: ForwardBatch, table: PageTable) -> bytes:
    """What a work list holds of its requests, but for their lengths."""
    evicted = b"" if table.evicted_host is None else table.evicted_host.tobytes()
    return table.starts_host.tobytes() + batch.q_lens_host.tobytes() + evicted


class Work(Plan):
    """Three work lists and the spans of the partial results, in one tensor so that they take one upload."""

    packed: torch.Tensor = copied()
    sizes: tuple[int, int, int, int] = matched()
    partial_rows: int = matched()
    planned: tuple[bytes, Array, object] = rebound()
    """The `_requests`, KV lengths and shared prefixes that the lists were made for."""

    def still_fits(self, batch: ForwardBatch, table: PageTable) -> bool:
        """Whether the lists also serve `batch`: the same requests, a few decoded tokens later."""
        requests, lengths, shared = self.planned
        if not (batch.decode or batch.verify) or batch.shared is not shared:
            return False
        if _requests(batch, table) != requests:
            return False
        growth = batch.kv_lens_host - lengths
        return growth.min() >= 0 and growth.max() < SPLIT_ALIGNMENT // 2

    def lists(self) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
        """The work items of prefill, of decode and of shared prefixes; and each token's span of partial results."""
        prefill, decode, shared, tokens = self.sizes
        parts = self.packed.split([prefill, decode, shared, len(self.packed) - prefill - decode - shared])
        return parts[0], parts[1], parts[2], parts[3].view(-1, 2)[:tokens]


def work_items(capacity: int | None, **columns: Array | int) -> Array:
    """Rows of ITEM_FIELDS, padded to `capacity`, with the longest first so that short ones fill the last wave.

    Lengths count in whole blocks. That keeps a request's tiles together, and they find its keys in the L2 cache.
    """
    lengths = ceil_div(columns["key_end"] - columns["key_start"], 2 * SPLIT_ALIGNMENT)
    items = np.zeros((len(lengths) if capacity is None else capacity, len(ITEM_FIELDS)), np.int32)
    for name, column in columns.items():
        items[: len(lengths), ITEM_FIELDS.index(name)] = column
    items[: len(lengths)] = items[np.argsort(-lengths, kind="stable")]
    return items


def _cut_at_blocks(starts: Array, blocks: Array) -> tuple[Array, Array, Array, Array]:
    """Cut tokens at the edges of requests and images. Returns each run's request, start, length, and if in an image."""
    bounds = np.union1d(starts, blocks)
    first = bounds[:-1]
    return starts.searchsorted(first, "right") - 1, first, np.diff(bounds), np.isin(first, blocks[:, 0])


def _prefill(
    batch: ForwardBatch, table: PageTable, chosen: Array, window: int | None, tile: int, blocks: Array | None
) -> Array:
    q_lens, starts = batch.q_lens_host, cumsum_from_zero(batch.q_lens_host)
    whole = (np.arange(len(q_lens)), starts[:-1], q_lens, np.zeros(len(q_lens), bool))
    run_requests, first, lengths, in_block = whole if blocks is None else _cut_at_blocks(starts, blocks)
    run, index = segment_indices(ceil_div(lengths, tile) * chosen[run_requests])
    request, token, left = run_requests[run], first[run] + index * tile, lengths[run] - index * tile
    position, count = (batch.kv_lens_host - starts[1:])[request] + token, np.minimum(left, tile)
    key_start, key_end = table.first_keys(request, position, window), position + np.where(in_block[run], left, count)
    if window is None:  # Its position then matters only to the causal mask, so any kernel serves it.
        position = np.where(in_block[run], key_end, position)
    return work_items(
        len(batch.positions) // tile + len(q_lens) if batch.static else None,
        token=token,
        count=count,
        position=position,
        page_start=table.starts_host[request],
        key_start=key_start,
        key_end=key_end,
        split=-1,
        last=in_block[run] * BIDIRECTIONAL,
    )


def _shared(batch: ForwardBatch, table: PageTable, tile: int) -> tuple[Array, Array, Array]:
    """The items of a decode batch's shared prefixes, and for each request the keys and splits that they cover."""
    assert batch.shared is not None
    best = np.argsort((1 - batch.shared.counts) * batch.shared.lengths, kind="stable")[:SHARED_GROUPS]
    first, counts, lengths = (column[best] for column in batch.shared)
    tiles, requests = ceil_div(counts, tile), len(batch.q_lens_host)
    # These items compute, and the others read. Where those take longer, they get half of the GPU from the start.
    leaves_room = tiles @ lengths < batch.kv_lens_host.sum() - counts @ lengths
    most_splits = np.clip(SHARED_GROUPS // (1 + leaves_room) // tiles.sum(), 1, SHARED_SPLITS)
    step = ceil_div(lengths, most_splits * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
    splits = ceil_div(lengths, step)
    group, index = segment_indices(tiles * splits)
    offset, split = index // splits[group] * tile, index % splits[group]
    items = work_items(
        requests // tile + SHARED_GROUPS if batch.static else None,
        token=first[group] + offset,
        count=np.minimum(counts[group] - offset, tile),
        position=lengths[group],
        page_start=table.starts_host[first[group]],
        key_start=split * step[group],
        key_end=np.minimum((split + 1) * step[group], lengths[group]),
        split=split,
    )
    covered, shared_splits = np.zeros((2, requests), np.int64)
    members = ranges(first, counts)
    covered[members], shared_splits[members] = np.repeat(lengths, counts), np.repeat(splits, counts)
    return items, covered, shared_splits


def plan_unsplit_work(
    batch: ForwardBatch, table: PageTable, window: int | None, tile: int, blocks: Array | None = None
) -> Work:
    """Work for `deterministic=True`: only prefill items, with no split or shared keys, so no batch changes a result."""
    items = _prefill(batch, table, np.ones(len(batch.q_lens_host), bool), window, tile, blocks)
    planned = (_requests(batch, table), batch.kv_lens_host, None)
    return Work(packed=torch.from_numpy(items), sizes=(len(items), 0, 0, 0), partial_rows=0, planned=planned)


def plan_work(
    batch: ForwardBatch,
    table: PageTable,
    window: int | None,
    tile: int,
    slots: int,
    share: bool,
    blocks: Array | None = None,
    verify_tokens: int = 1,
) -> Work:
    """`tile` is the number of tokens in a prefill item. `slots` is the number of items that the GPU runs at once.

    With `share`, a prefix that requests have in common is attended once for all of them. `blocks` attend both ways.
    A verification is attended like a decode step, so that its keys are split over the GPU, `verify_tokens` to an item.
    """
    q_lens, kv_lens = batch.q_lens_host, batch.kv_lens_host
    planned = (_requests(batch, table), kv_lens.copy(), batch.shared)
    no_items = np.zeros((0, len(ITEM_FIELDS)), np.int32)
    single = (q_lens == 1) & (batch.decode or not batch.static) | batch.verify
    prefill = no_items if batch.decode or batch.verify else _prefill(batch, table, ~single, window, tile, blocks)
    per_item = verify_tokens if batch.verify else 1
    requests, index = segment_indices(ceil_div(q_lens, per_item) * single)
    if not len(requests):
        return Work(packed=torch.from_numpy(prefill), sizes=(len(prefill), 0, 0, 0), partial_rows=0, planned=planned)

    offset = index * per_item
    token, position = cumsum_from_zero(q_lens)[requests] + offset, (kv_lens - q_lens)[requests] + offset
    count = np.minimum(q_lens[requests] - offset, per_item)
    end = position + count
    shared = no_items
    start, shared_splits = table.first_keys(requests, position, window), np.zeros_like(end)
    if share and batch.shared is not None and window is None:
        shared, covered, shared_splits = _shared(batch, table, tile)
        start = np.maximum(start, covered)

    # Split long requests until the GPU is full. Each is cut evenly, so there are at most requests + slots items.
    keys = end - start
    runs = len(requests)
    if batch.static and per_item > 1:  # The most that a batch of this shape can have.
        runs = (len(batch.positions) + (per_item - 1) * len(q_lens)) // per_item
    slots = min(slots, MAX_SPLITS * runs)
    even = ceil_div(int(keys.sum()), slots)
    step = ceil_div(keys, np.maximum(keys // even, 1) * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
    splits = ceil_div(keys, step)
    partial = np.where(splits + shared_splits > 1, splits + shared_splits, 0)
    request, split = segment_indices(splits)
    capacity = runs + slots
    decode = work_items(
        capacity if batch.static else None,
        token=token[request],
        count=count[request],
        position=position[request],
        page_start=table.starts_host[requests[request]],
        key_start=start[request] + split * step[request],
        key_end=np.minimum(start[request] + (split + 1) * step[request], end[request]),
        split=np.where(partial[request] > 0, split + shared_splits[request], -1),
        last=split + 1 == splits[request],
    )

    if per_item > 1:
        token, partial = ranges(token, count), partial.repeat(count)
    tokens, spans_a_row = int(token[-1]) + 1, len(ITEM_FIELDS) // 2
    spans = np.zeros((ceil_div(tokens, spans_a_row) * spans_a_row, 2), np.int32)
    spans[token, 0], spans[token, 1] = cumsum_from_zero(partial)[:-1], partial
    most_rows = capacity * per_item + bool(len(shared)) * runs * SHARED_SPLITS
    partial_rows = most_rows if batch.static else int(partial.sum())
    packed = np.concatenate([prefill, decode, shared, spans.reshape(-1, len(ITEM_FIELDS))])
    return Work(torch.from_numpy(packed), (len(prefill), len(decode), len(shared), tokens), partial_rows, planned)
