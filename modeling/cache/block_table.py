"""The block table: each running request's list of pages, and its tokens, in flat arrays."""

from bisect import bisect_left
from heapq import heappop, heappush

import numpy as np

from modeling.arrays import Array, ceil_div
from modeling.cache.layout import MAX_TOKENS, Layout

PADDING = 1024
"""The first entries stay 0, as the page list of row 0. No step has more padding tokens than this."""


class BlockTable:
    """Row r owns the entries of `pages` from `start[r]` on, and those of `tokens` from `start[r] * page_size` on.

    Its window pages, if there are any, lie `window_offset` entries further.
    """

    def __init__(self, layout: Layout, context: int) -> None:
        self.page_size = layout.page_size
        self.max_pages = longest = ceil_div(min(context, layout.longest_request) + 1, self.page_size)
        # A request with no token limit reserves a whole context. Beside a large pool, a larger table costs little.
        max_tokens = min(max(MAX_TOKENS, layout.bytes() // 256), 4 * MAX_TOKENS)
        self.entries = PADDING + max(min(layout.requests * longest, max_tokens // self.page_size), longest)
        self.window_offset = self.entries if layout.window else 0
        self.pages = np.zeros(self.entries + self.window_offset, np.int32)
        self.tokens = np.zeros(self.entries * self.page_size, np.int32)
        self.start = np.zeros(layout.requests + 1, np.int64)
        self.evicted = np.zeros(layout.requests + 1, np.int64) if layout.eviction else None
        """For each row, the first position that still has an entry. The pages before it have been freed."""
        self._sizes: dict[int, int] = {}
        """The number of entries of each open row."""
        self._free_rows = list(range(1, layout.requests + 1))
        """A heap."""
        self._gaps = [(PADDING, self.entries)]
        """The first and the end of each run of entries that no row owns, in order."""
        self._changed: list[Array] = []

    @property
    def rows_in_use(self) -> int:
        return len(self._sizes)

    def open(self, tokens: Array, limit: int) -> int | None:
        """A row that holds `tokens` and can grow to `limit` of them, or None while there is no room."""
        size = ceil_div(limit, self.page_size)
        idx = next((idx for idx, (start, end) in enumerate(self._gaps) if end - start >= size), None)
        if idx is None or not self._free_rows:
            return None
        row, (start, end) = heappop(self._free_rows), self._gaps[idx]
        self._gaps[idx : idx + 1] = [(start + size, end)] if start + size < end else []
        self.start[row], self._sizes[row] = start, size
        self.tokens_of(row, 0, len(tokens))[:] = tokens
        return row

    def close(self, row: int) -> None:
        heappush(self._free_rows, row)
        if self.evicted is not None:
            self.evicted[row] = 0
        gaps, start = self._gaps, self.start.item(row)
        end = start + self._sizes.pop(row)
        idx = bisect_left(gaps, (start, end))
        if idx < len(gaps) and gaps[idx][0] == end:
            end = gaps.pop(idx)[1]
        if idx and gaps[idx - 1][1] == start:
            gaps[idx - 1] = (gaps[idx - 1][0], end)
        else:
            gaps.insert(idx, (start, end))

    def tokens_of(self, row: int, first: int, end: int) -> Array:
        start = self.start.item(row) * self.page_size
        return self.tokens[start + first : start + end]

    def token_index(self, rows: Array, positions: Array) -> Array:
        return self.start[rows] * self.page_size + positions

    def pages_of(self, row: int, first: int, end: int) -> Array:
        start = self.start.item(row)
        return self.pages[start + first : start + end]

    def entries_of(self, row: int, first: int, end: int) -> Array:
        start = self.start.item(row)
        return np.arange(start + first, start + end)

    def write(self, entries: Array, pages: Array) -> None:
        self.pages[entries] = pages
        self._changed.append(entries)

    def take_changes(self) -> Array:
        """The entries of `pages` written since the last call, for a copy on the device to follow."""
        changed, self._changed = self._changed, []
        return np.concatenate(changed) if changed else np.zeros(0, np.int64)
