"""The KV cache manager: which pages and rows belong to whom. All on the host: the device sees only the block table."""

from collections.abc import Callable, Hashable, Mapping
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np

from modeling.arrays import Array, ceil_div, ranges
from modeling.attention import Compaction
from modeling.attention.batch import locate
from modeling.cache.allocator import Allocator
from modeling.cache.block_table import BlockTable
from modeling.cache.eviction import INTERVAL, Span
from modeling.cache.layout import Layout
from modeling.cache.radix_tree import Node, Path, RadixTree, pages_on
from modeling.cache.sliding_window import WindowPages
from modeling.cache.snapshots import Snapshots

_NEVER = 1 << 62


class Match(NamedTuple):
    """A cached prefix. It is valid until the cache next changes."""

    length: int
    """The longest prefix from which every part of the state can resume."""
    branch: int
    """The longest prefix that the tree has tokens for. With a snapshot there, it could have resumed."""
    pages: Array
    snapshot: Node | None
    path: Path


class ResizablePool(Protocol):
    """The storage of a KV cache that can have more pages than its layout."""

    pages: int

    def borrow(self) -> int:
        """Grow if that is possible. Returns the number of pages."""

    def resize(self, pages: int) -> None: ...


class CacheManager:
    """A request opens a row on a prefix match, allocates slots step by step, caches its full pages, and closes the row.

    Pages of given tokens may enter the prefix cache as soon as the step that writes them is scheduled, since whoever
    reads them runs no earlier. Those of drafts must wait until they are accepted.

    `copy_row(source, target)` copies recurrent state on the device, after all work that is already queued. So does
    `compact` move the entries that a request keeps of its `BestTokens`, whose other pages are then freed.
    """

    def __init__(
        self,
        layout: Layout,
        context: int,
        copy_row: Callable[[int, int], None],
        elastic: ResizablePool | None = None,
        compact: Callable[[Compaction], None] | None = None,
    ) -> None:
        self.layout = layout
        self._elastic, self._may_borrow = elastic, True
        self.page_size, self.window, self.recurrent = layout.page_size, layout.window, layout.recurrent
        self.table = BlockTable(layout, context)
        self.tree = RadixTree(self.page_size)
        self.allocator = Allocator(layout.pages)
        self.windows = WindowPages(layout.window_pages, layout.pages + layout.extra_pages) if self.window else None
        self.snapshots = Snapshots(layout.requests + 1, layout.snapshots)
        self._keys: dict[int, Array] = {}
        self._copy_row, self._uses_prefix_cache = copy_row, np.zeros(layout.requests + 1, bool)
        self._nodes: dict[int, Node] = {}
        self._duplicates: dict[int, list[tuple[Array, Array]]] = {}
        # For each row, in pages: how many it has, how many of those the tree owns, and the first with a window page.
        self._num_pages, self._num_cached_pages, self._window_start = np.zeros((3, layout.requests + 1), np.int64)
        self._compact = compact
        self._spans: dict[int, Span] = {}
        self._compact_at, self._shareable_len = np.full((2, layout.requests + 1), _NEVER, np.int64)

    @property
    def available(self) -> int:
        """Pages that are free or could be evicted."""
        return self.allocator.free + self.tree.unlocked_pages

    def is_short_of(self, tokens: int) -> bool:
        """Whether so many more tokens would not fit, and `borrow` may help."""
        return bool(self._elastic) and self._may_borrow and self.available * self.page_size < tokens

    def borrow(self) -> None:
        """Get more pages, until `return_borrowed`."""
        assert self._elastic
        pages = self._elastic.borrow()
        self._may_borrow = pages > self.allocator.capacity
        self.allocator.resize(pages)

    def return_borrowed(self) -> None:
        """Go back to the layout's pages. The prefixes that reach beyond them are lost. No row may be open."""
        pages, self._may_borrow = self.layout.pages, True
        if self._elastic and self._elastic.pages > pages:
            for node in self.tree.unlocked_under(lambda node: node.pages.max(initial=0) > pages):
                self._evict(node)
            self.allocator.resize(pages)
            self._elastic.resize(pages)

    def shareable_len(self, span: Span) -> int:
        """How many of a request's tokens may lie in the prefix cache. A compaction overwrites the pages of the rest."""
        eviction = self.layout.eviction
        return point - eviction.budget if eviction and (point := eviction.next_point(span)) else _NEVER

    def lasting_lens(self, rows: Array, lengths: Array) -> Array:
        """`lengths`, or 0 for the rows that will not keep their first pages for as long as they run."""
        return lengths * (self._shareable_len[rows] == _NEVER) if self._spans else lengths

    def match(self, cache_salt: Hashable, tokens: Array) -> Match:
        path = self.tree.match(cache_salt, tokens)
        pages, snapshots = pages_on(path), {}
        count = len(pages)
        if self.recurrent or self.windows:
            reached = zip(path, accumulate(shared for _, shared in path), strict=True)
            snapshots = {end: node for (node, shared), end in reached if node.snapshot and shared == len(node.pages)}
            ends = np.array([0, *snapshots]) if self.recurrent else np.arange(count + 1)
            if self.windows:
                missing = np.concatenate([[0], np.cumsum(self.windows.of[pages] == 0)])
                ends = ends[missing[ends] == missing[self._first_visible(ends * self.page_size)]]
            count = int(ends[-1])
        return Match(count * self.page_size, len(pages) * self.page_size, pages[:count], snapshots.get(count), path)

    def open(
        self,
        cache_salt: Hashable,
        tokens: Array,
        limit: int,
        match: Match,
        sharing: bool = True,
        keys: Array | None = None,
        span: Span | None = None,
    ) -> int | None:
        """A row that starts with the matched prefix and may reach `limit` tokens, or None while none is free.

        Without `sharing` it caches nothing. `keys` are what the tree knows its tokens by, if not by their ids.
        """
        if (row := self.table.open(tokens, limit)) is None:
            return None
        self._uses_prefix_cache[row] = sharing
        if span and self.layout.eviction:
            self._spans[row], self._compact_at[row] = span, self.layout.eviction.next_point(span) or _NEVER
            self._shareable_len[row] = self.shareable_len(span)
        if keys is not None and keys is not tokens:
            self._keys[row] = keys
        self._num_pages[row] = self._num_cached_pages[row] = count = len(match.pages)
        self._nodes[row], entries = self.tree.lock(cache_salt, match.path, count), self.table.entries_of(row, 0, count)
        if count:
            self.table.write(entries, match.pages)
        if self.windows:
            self._window_start[row] = first = int(self._first_visible(match.length))
            visible = self.windows.of[match.pages[first:]]
            self.windows.hold(visible)
            self.table.write(entries[first:] + self.table.window_offset, visible)
        return row

    def restore(self, row: int, match: Match) -> None:
        """Give a row that was just opened, and that is going to run, the recurrent state of its match."""
        if match.snapshot:
            self.snapshots.mark_branch(match.snapshot)
            self._copy_row(match.snapshot.snapshot, row)

    def can_allocate(self, lengths: Mapping[int, int], extra_pages: int = 0) -> bool:
        """Whether rows could reach their `lengths` chunk by chunk, and leave `extra_pages` pages."""
        needed = [ceil_div(length, self.page_size) - self._num_pages.item(row) for row, length in lengths.items()]
        in_window = self.window // self.page_size + 2
        if self.windows and sum(min(count, in_window) for count in needed) + extra_pages > self.windows.available:
            return False
        if self.layout.eviction:
            return self._pages_to_come(lengths) + extra_pages <= self.available
        return sum(needed) + extra_pages <= self.available

    def chunk_end(self, row: int, end: int) -> int:
        """`end`, or an earlier length at which a step of `row` must stop."""
        return min(end, self._compact_at.item(row))

    def max_allocatable_len(self, row: int) -> int:
        """The length that `row` could grow to now."""
        return (self._num_pages.item(row) + self._free_pages()) * self.page_size

    def allocate_slots(self, rows: Array, lengths: Array) -> bool:
        """Give `rows` the pages for `lengths` tokens, evicting as needed. If they do not all fit, nothing changes."""
        needed = np.maximum(ceil_div(lengths, self.page_size) - self._num_pages[rows], 0)
        if (total := int(needed.sum())) > self._free_pages():
            return False
        if total:
            self._fill(ranges(self.table.start[rows] + self._num_pages[rows], needed))
            self._num_pages[rows] += needed
        return True

    def grow(self, row: int, length: int) -> None:
        """As `allocate_slots` for one row, and a `length` up to its `max_allocatable_len`."""
        if (end := ceil_div(length, self.page_size)) > (first := self._num_pages.item(row)):
            self._fill(self.table.entries_of(row, first, end))
            self._num_pages[row] = end

    def truncate(self, rows: Array, lengths: Array) -> None:
        """Take back the pages that `rows` have beyond `lengths` tokens, none of which they have cached."""
        kept = ceil_div(lengths, self.page_size)
        if not (extra_pages := self._num_pages[rows] - kept).any():
            return
        entries = ranges(self.table.start[rows] + kept, extra_pages)
        if self.windows:
            self.windows.release(self.table.pages[entries + self.table.window_offset])
        self._free(self.table.pages[entries])
        self._num_pages[rows] = kept

    def cache_full_pages(self, row: int, length: int) -> None:
        """Offer the whole pages among the first `length` tokens of `row` to other requests."""
        first = self._num_cached_pages.item(row)
        end = min(length, self._shareable_len.item(row)) // self.page_size
        if end > first and self._uses_prefix_cache[row]:
            tokens = self.table.tokens_of(row, first * self.page_size, end * self.page_size)
            if row in self._keys:
                keys = self._keys[row][first * self.page_size : end * self.page_size]
                tokens = np.concatenate([keys, tokens[len(keys) :]])
            self._nodes[row], cached_pages = self.tree.extend(
                self._nodes[row], tokens, self.table.pages_of(row, first, end)
            )
            self._num_cached_pages[row] = end
            if len(cached_pages):
                entries = self.table.entries_of(row, first, first + len(cached_pages))
                self._duplicates.setdefault(row, []).append((entries, cached_pages))

    def free_unneeded_pages(self, rows: Array, lengths: Array) -> None:
        """After a step is queued: let go of pages that the tree had already, that left the window, or were evicted."""
        for row in list(self._duplicates):
            self._drop_duplicates(row)
        if self.windows:
            self._release_window(rows, self._first_visible(lengths))
        if self._spans and (due := lengths >= self._compact_at[rows]).any():
            self._keep_best(rows[due], lengths[due])

    def snapshot(self, row: int, length: int, at_branch: bool) -> None:
        """Keep the recurrent state of `row`, which must stand exactly after its `length` cached tokens."""
        node = self._nodes[row]
        if not self.recurrent or not length or length != self._num_cached_pages[row] * self.page_size:
            return
        if node.snapshot:
            if at_branch:
                self.snapshots.mark_branch(node)
        elif self.snapshots.add(node, at_branch):
            self._copy_row(row, node.snapshot)

    def close(self, row: int) -> None:
        """Return everything of `row` that is not in the prefix cache."""
        self._drop_duplicates(row)
        if self.windows:
            self._release_window(np.array([row]), self._num_pages[[row]])
        end = self._num_pages.item(row)
        if end > self._num_cached_pages.item(row) and end > (first := int(self._first_own_page(row))):
            self._free(self.table.pages_of(row, first, end))
        self._spans.pop(row, None)
        self.tree.unlock(self._nodes.pop(row))
        self.table.close(row)
        self._keys.pop(row, None)

    def forget(self, is_obsolete: Callable[[Hashable], bool]) -> None:
        """Free the cached prefixes of salts that no request will have again, so that their pages are used first."""
        for node in self.tree.unlocked_under(self.tree.roots(is_obsolete).__contains__):
            self._evict(node)

    def check(self) -> None:
        """Assert that every page, row and lock is accounted for."""
        rows = np.array(list(self._nodes), np.int64)
        private = int((self._num_pages[rows] - self._first_own_page(rows)).sum())
        assert self.allocator.free + self.tree.pages + private == self.allocator.capacity
        assert self.table.rows_in_use == len(rows)
        assert len(set(self.snapshots.rows) - {0}) == len(self.snapshots.rows) == self.layout.snapshots
        assert len(rows) or self.tree.unlocked_pages == self.tree.pages
        if self.windows:
            entries = ranges(
                self.table.start[rows] + self._window_start[rows], (self._num_pages - self._window_start)[rows]
            )
            held = np.unique(self.table.pages[entries + self.table.window_offset])
            assert len(held) == self.windows.held
            in_use = np.count_nonzero(np.union1d(held, self.windows.of))
            assert in_use + self.windows.allocator.free == self.layout.window_pages

    def _first_own_page(self, rows: Array | int) -> Array:
        """Earlier pages are the tree's, or have been freed by a compaction."""
        evicted = 0 if self.table.evicted is None else self.table.evicted[rows] // self.page_size
        return np.maximum(self._num_cached_pages[rows], evicted)

    def _pages_to_come(self, lengths: Mapping[int, int]) -> int:
        """The pages that rows take on their way to `lengths`, and those that compacted rows are about to take back."""
        eviction, evicted = self.layout.eviction, self.table.evicted
        assert eviction and evicted is not None
        ends = np.where(evicted > 0, evicted + eviction.budget + INTERVAL, 0)
        for row, length in lengths.items():
            ends[row] = min(length, evicted[row] + eviction.most_held(self._spans[row]))
        return int(np.maximum(ceil_div(ends, self.page_size) - self._num_pages, 0).sum())

    def _keep_best(self, rows: Array, lengths: Array) -> None:
        eviction, evicted, table = self.layout.eviction, self.table.evicted, self.table
        assert eviction and evicted is not None and self._compact
        held = lengths - evicted[rows]
        for count in np.unique(held).tolist():
            alike, ends = rows[held == count], lengths[held == count]
            slots = locate(table.pages, table.start[alike, None], ends[:, None] + np.arange(-count, 0), self.page_size)
            self._compact(Compaction(alike, slots, ends))
        first = self._first_own_page(rows)
        evicted[rows] = lengths - eviction.budget
        self._free(table.pages[ranges(table.start[rows] + first, self._first_own_page(rows) - first)])
        self._num_cached_pages[rows] = self._shareable_len[rows] = 0
        for row, length in zip(rows.tolist(), lengths.tolist(), strict=True):
            self.tree.unlock(self._nodes[row])  # Its prefix stays cached, for as long as there is room.
            self._nodes[row] = self.tree.lock(None, [], 0)
            self._compact_at[row] = eviction.next_point(self._spans[row], length) or _NEVER

    def _fill(self, entries: Array) -> None:
        """Write new pages to these entries of the block table."""
        while self.allocator.free < len(entries):
            self._evict()
        pages = self.allocator.take(len(entries))
        self.table.write(entries, pages)
        if self.windows:
            self.table.write(entries + self.table.window_offset, self.windows.take(pages))

    def _free_pages(self) -> int:
        return min(self.available, self.windows.available) if self.windows else self.available

    def _first_visible(self, lengths: Array | int) -> Array:
        """The first page that the window of the next token touches."""
        return np.maximum(lengths - self.window + 1, 0) // self.page_size

    def _release_window(self, rows: Array, ends: Array) -> None:
        assert self.windows
        first = self._window_start[rows]
        entries = ranges(self.table.start[rows] + self.table.window_offset + first, ends - first)
        self.windows.release(self.table.pages[entries])
        self._window_start[rows] = ends

    def _drop_duplicates(self, row: int) -> None:
        """Not before its step is queued, or that step would write to pages that others are reading."""
        for entries, cached_pages in self._duplicates.pop(row, ()):
            if self.windows:
                self.windows.transfer(self.table.pages[entries], cached_pages)
            self._free(self.table.pages[entries])
            self.table.write(entries, cached_pages)

    def _free(self, pages: Array) -> None:
        self.allocator.give_back(pages)
        if self.windows:
            self.windows.disown(pages)

    def _evict(self, node: Node | None = None) -> None:
        node = self.tree.evict(node)
        self._free(node.pages)
        if node.snapshot:
            self.snapshots.drop(node)
