"""How many KV cache pages and rows a memory budget buys. Pure arithmetic: nothing is allocated here."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

import psutil
import torch

from modeling.arrays import ceil_div
from modeling.attention import BestTokens, EveryToken, Fixed, LastTokens, OnePer, PerImage, PerRequest, StatePart
from modeling.cache.eviction import INTERVAL, EvictionSchedule, Span
from modeling.errors import ModelingError

MAX_REQUESTS = 512
LARGE_POOL, LARGE_POOL_REQUESTS = 32 << 30, 1024
"""FP8 products gain from more requests a step. Their logits need the free memory that comes with a pool this large."""
MAX_TOKENS = 1 << 24
"""Bounds the host's bookkeeping for models whose state is tiny."""
ROW_SHARES = (0.4, 0.8)
"""Per-request state takes at most its share in a request of TOKENS_PER_ROW, within these bounds."""
TYPICAL_LENGTH = 8192
"""Window pages are sized for requests of this length, or of the model's context if that is less."""
WINDOW_SLACK = 2048
"""Tokens of window pages beyond those that requests hold, for the chunk that is being computed."""
SHORT_WINDOW_SHARE = 0.05
"""Short windows get pages for `MAX_REQUESTS` requests, as far as those cost this share of the other layers' bytes."""
TOKENS_PER_ROW = 2048
"""A pool of a given size gets one row of recurrent state for so many tokens."""
MIN_ROWS = 16
TOKENS_PER_EVICTING_ROW = 512
"""With eviction a request holds few tokens, so a pool gets one row for so many, or for each budget if that is less."""
IMAGE_SHARE = 0.25
"""The most of the budget that the KV cache of cross-attention takes."""
MAX_CROSS_IMAGES = 16
"""The most images in a request to a cross-attention model. A pool of a given size holds so many in all."""


def format_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if abs(count) < 1024:
            return f"{count:.4g} {unit}"
        count /= 1024
    return f"{count:.4g} TiB"


@dataclass(frozen=True)
class Layout:
    """The sizes of a cache. Page 0 of both kinds and row 0 are for padding, and come on top of these counts."""

    parts: tuple[StatePart, ...]
    """The parts of every layer."""
    dtype: torch.dtype
    page_size: int
    pages: int = 0
    window_pages: int = 0
    requests: int = 0
    snapshots: int = 0
    depends_on_chunking: bool = False
    """Whether a backend `approximates`."""
    bidirectional: bool = False
    """Whether an image's tokens attend both ways, so that they are computed in one step or not at all."""
    images: int = 0
    """How many images the `PerImage` parts hold."""
    extra_pages: int = 0
    """How many more pages the pool may borrow. No request can count on them."""
    eviction: EvictionSchedule | None = None
    """For `BestTokens` parts."""

    def most_held(self, span: Span) -> int:
        """The most tokens that a request has in the KV cache at a time."""
        return self.eviction.most_held(span) if self.eviction else span.total

    @property
    def longest_request(self) -> int:
        """The most tokens that a request with a short prompt can compute."""
        return sys.maxsize // 2 if self.most_held(Span(1, sys.maxsize)) <= self.tokens else self.tokens

    @property
    def tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def window(self) -> int:
        """The longest window. All window layers share one set of pages."""
        return max((part.lifetime.count for part in self.parts if isinstance(part.lifetime, LastTokens)), default=0)

    @property
    def recurrent(self) -> bool:
        return any(part.recurrent for part in self.parts)

    @property
    def image_tiles(self) -> int:
        return max((part.lifetime.tiles for part in self.parts if isinstance(part.lifetime, PerImage)), default=0)

    def shape(self, part: StatePart) -> tuple[int, ...]:
        match part.lifetime:
            case EveryToken():
                return (self.pages + 1, self.page_size, *part.shape)
            case OnePer(tokens):
                return (self.pages + 1, self.page_size // tokens, *part.shape)
            case LastTokens():
                return (self.window_pages + 1, self.page_size, *part.shape)
            case PerRequest(recurrent):
                return (1 + self.requests + recurrent * self.snapshots, *part.shape)
            case PerImage(tiles):
                return ((self.images + 1) * tiles, *part.shape)
            case Fixed():
                return part.shape

    def _bytes_of(self, part: StatePart) -> int:
        return math.prod(self.shape(part)) * (part.dtype or self.dtype).itemsize

    def bytes(self, *lifetimes: type) -> int:
        """The bytes on the device of the parts with these kinds of lifetime, or of all parts."""
        chosen = (part for part in self.parts if not lifetimes or isinstance(part.lifetime, lifetimes))
        return sum(self._bytes_of(part) for part in chosen if not part.on_host)

    @property
    def host_bytes(self) -> int:
        """torch pins memory in powers of two."""
        return sum(1 << (self._bytes_of(part) - 1).bit_length() for part in self.parts if part.on_host)

    @property
    def within_int32(self) -> bool:
        return all(math.prod(self.shape(part)) < 1 << 31 for part in self.parts if part.int32_offsets)

    def describe(self) -> str:
        sizes = [f"{self.tokens:,} tokens in pages of {self.page_size}", f"{self.requests} requests at once"]
        if self.eviction:
            sizes.append(f"a request keeps {self.eviction.budget:,} tokens")
        if self.extra_pages:
            sizes.append(f"up to {self.extra_pages * self.page_size:,} more tokens while requests wait")
        if self.window:
            sizes.append(f"{self.window_pages * self.page_size:,} tokens for window layers")
        if self.snapshots:
            sizes.append(f"{self.snapshots} snapshots")
        if self.images:
            sizes.append(f"{self.images} images")
        host = f", and {format_bytes(self.host_bytes)} on the host" if self.host_bytes else ""
        return f"{format_bytes(self.bytes())}{host}: {', '.join(sizes)}"


def _eviction(parts: Sequence[StatePart], chunk_tokens: int, tokens: int | None) -> EvictionSchedule | None:
    """A pool of a given size may shorten the chunks. One that is sized by the free memory must not change a result."""
    lifetimes = {part.lifetime for part in parts if isinstance(part.lifetime, EveryToken | OnePer)}
    budgets = [lifetime.budget for lifetime in lifetimes if isinstance(lifetime, BestTokens)]
    if not budgets:
        return None
    if len(lifetimes) > 1:
        raise ModelingError(
            f"One block table serves all layers, so they cannot keep both {' and '.join(map(str, lifetimes))}."
        )
    room = chunk_tokens if tokens is None else max(tokens - budgets[0], INTERVAL)
    return EvictionSchedule(budgets[0], min(chunk_tokens, room))


def plan_layout(
    parts: Sequence[StatePart],
    dtype: torch.dtype,
    page_size: int,
    context: int,
    budget: int,
    tokens: int | None = None,
    host_fraction: float = 0.5,
    chunk_tokens: int = INTERVAL,
) -> Layout:
    """The largest layout within `budget` bytes, or the one that holds `tokens`.

    Parts on the host take at most `host_fraction` of its free memory. Pinned memory is lost to every other program, so
    without `tokens` they hold no more than one whole context.
    """
    host_budget = int(psutil.virtual_memory().available * host_fraction)
    empty = Layout(tuple(parts), dtype, page_size, eviction=_eviction(parts, chunk_tokens, tokens))
    eviction, typical = empty.eviction, min(context, TYPICAL_LENGTH)
    window, recurrent, row_bytes = empty.window, empty.recurrent, empty.bytes(PerRequest)
    token_bytes, window_bytes = empty.bytes(EveryToken, OnePer) / page_size, empty.bytes(LastTokens) / page_size

    if image_bytes := empty.bytes(PerImage):
        max_images = MAX_REQUESTS if tokens is None else MAX_CROSS_IMAGES
        empty = replace(empty, images=max(min(int(IMAGE_SHARE * budget / image_bytes) - 1, max_images), 1))

    def holding(pages: int) -> Layout:
        length = pages * page_size
        held = length * min(window, typical) / empty.most_held(Span(1, typical))
        if window_bytes and length >= 1024 * MAX_REQUESTS:  # A smaller pool runs fewer requests at once anyway.
            affordable = SHORT_WINDOW_SHARE * length * token_bytes / window_bytes
            held = max(held, min(MAX_REQUESTS * (window + 2 * page_size), affordable))
        is_large = length * token_bytes + held * window_bytes >= LARGE_POOL
        max_requests = LARGE_POOL_REQUESTS if is_large else MAX_REQUESTS
        rows = max_requests * (1 + recurrent)
        if row_bytes:
            wanted = rows if tokens is None else max(length // TOKENS_PER_ROW, MIN_ROWS)
            if eviction:
                wanted = max(length // min(eviction.budget, TOKENS_PER_EVICTING_ROW), MIN_ROWS)
            share = min(max(row_bytes / (row_bytes + TOKENS_PER_ROW * token_bytes), ROW_SHARES[0]), ROW_SHARES[1])
            rows = max(min(rows, wanted, int(share * budget / row_bytes) - 1), 1 + recurrent)
        snapshots = max(rows // 4, 1) if recurrent else 0
        window_pages = ceil_div(int(held) + window + WINDOW_SLACK, page_size) + 2 if window else 0
        return replace(
            empty,
            pages=pages,
            window_pages=window_pages if eviction else min(pages, window_pages),
            requests=min(rows - snapshots, max_requests),
            snapshots=snapshots,
        )

    low, high = 1, ceil_div(max(min(MAX_REQUESTS * context, MAX_TOKENS), context), page_size)
    if tokens is not None:
        low = high = ceil_div(tokens, page_size)
    elif empty.host_bytes:
        high = ceil_div(context, page_size)
    smallest = holding(low)
    if not smallest.within_int32:
        raise ModelingError(
            f"A cache of {smallest.tokens:,} tokens is more than this backend can address. Lower max_cache_tokens."
        )
    for needed, available, where in (
        (smallest.bytes(), budget, ""),
        (smallest.host_bytes, host_budget, " on the host"),
    ):
        if needed > available:
            raise ModelingError(
                f"A cache of {smallest.tokens:,} tokens takes {format_bytes(needed)}{where}, but its budget is "
                f"{format_bytes(available)}. Raise memory_fraction, lower max_cache_tokens or free some memory."
            )
    while low < high:
        middle = (low + high + 1) // 2
        fits = (candidate := holding(middle)).bytes() <= budget and candidate.host_bytes <= host_budget
        low, high = (middle, high) if fits and candidate.within_int32 else (low, middle - 1)
    return holding(low)
