"""A scenario's block table, laid out as the runtime's is, and the batches over it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, ranges, segment_indices
from modeling.attention import ForwardBatch, PageTable
from modeling.attention.batch import locate

PADDING = 64
"""The first entries stay 0, as the page list of padding requests."""
SPARE = 3
"""The number of pages and rows that no request owns."""


class Step(NamedTuple):
    """Request i computes the tokens [first[i], first[i] + counts[i]) of `sequences[i]`, which is -1 for padding."""

    sequences: Array
    first: Array
    counts: Array


class Pages:
    """Scattered pages and rows. The first `sharing` sequences have the pages of their first `shared` tokens in common.

    Window layers have other pages than the rest. One that has left every window is soon taken again, and the entries
    that named it stay as they are.
    """

    def __init__(
        self,
        lengths: Array,
        page_size: int,
        window: int,
        shared: int,
        sharing: int,
        first_page: int,
        device: torch.device,
    ) -> None:
        self.page_size, self._window = page_size, window
        random = np.random.default_rng(0)
        counts = ceil_div(lengths, page_size)
        self._sequence, self._index = segment_indices(counts)
        total, self._first = len(self._index), cumsum_from_zero(counts)[:-1]
        ids = first_page + random.permutation(total * (2 if window else 1) + SPARE)
        self.count = first_page + len(ids)
        self.owned, self._free = ids[:total], list(ids[total:-SPARE])
        common = (self._sequence < sharing) & (self._index < shared // page_size)
        self.owned[common] = self.owned[self._index[common]]
        self._window_page = np.zeros(self.count, np.int64)
        self.window_owned: set[int] = set()

        # The last of each belongs to padding.
        self.rows = np.append(1 + random.permutation(len(lengths) + SPARE)[: len(lengths)], 0)
        self._starts = np.append(PADDING + self._first + np.arange(len(lengths)), 0)
        self._window_offset = PADDING + total + len(lengths)
        self._host = np.zeros(2 * self._window_offset, np.int32)
        self._on_device = torch.zeros(len(self._host), dtype=torch.int32, device=device)

    def _in_window(self, num_computed: Array) -> Array:
        return (self._index + 1) * self.page_size > num_computed[self._sequence] - self._window + 1

    def reserve(self, num_computed: Array, ends: Array) -> None:
        """On the host, the pages for each sequence to go from `num_computed` to `ends`."""
        entries = self._starts[self._sequence] + self._index
        needed = self._index * self.page_size < ends[self._sequence]
        self._host[entries[needed]] = self.owned[needed]
        if self._window:
            needed &= self._in_window(num_computed)
            for page in np.unique(self.owned[needed & (self._window_page[self.owned] == 0)]):
                self._window_page[page] = self._free.pop()
                self.window_owned.add(int(self._window_page[page]))
            self._host[self._window_offset + entries[needed]] = self._window_page[self.owned[needed]]
        self._reserved = self._host.copy()

    def release(self, num_computed: Array) -> Array:
        """Let go of the window pages that no sequence can see any more, and return them."""
        released = np.setdiff1d(np.flatnonzero(self._window_page), self.owned[self._in_window(num_computed)])
        pages, self._window_page[released] = self._window_page[released], 0
        self._free += list(pages)
        return pages

    def upload(self) -> None:
        self._on_device.copy_(torch.from_numpy(self._host))

    def overwritten(self) -> bool:
        """Whether a backend has changed either copy of the block table since `reserve` and `upload`."""
        return not all(np.array_equal(table, self._reserved) for table in (self._host, self._on_device.cpu()))

    def arrays(self, step: Step) -> dict[str, Array]:
        """What the device needs of a step."""
        positions, starts = ranges(step.first, step.counts), self._starts[step.sequences]
        arrays = {
            "positions": positions,
            "q_starts": cumsum_from_zero(step.counts),
            "kv_lens": step.first + step.counts,
        }
        for name, page_starts in (("main", starts), ("window", starts + self._window_offset)):
            slots = locate(self._host, page_starts.repeat(step.counts), positions, self.page_size)
            arrays |= {f"{name}_starts": page_starts, f"{name}_slots": slots}
        return {name: x.astype(np.int32) for name, x in (arrays | {"rows": self.rows[step.sequences]}).items()}

    def batch(self, step: Step, tensors: dict[str, Tensor], **fields: Any) -> ForwardBatch:
        """`tensors` are the `arrays` on the device."""

        def table(name: str, offset: int) -> PageTable:
            return PageTable(
                page_size=self.page_size,
                pages=self._on_device,
                starts=tensors[f"{name}_starts"],
                slots=tensors[f"{name}_slots"],
                pages_host=self._host,
                starts_host=self._starts[step.sequences] + offset,
            )

        main = table("main", 0)
        return ForwardBatch(
            **{name: tensors[name] for name in ("positions", "q_starts", "kv_lens", "rows")},  # type: ignore[arg-type]
            q_lens_host=step.counts.copy(),
            kv_lens_host=step.first + step.counts,
            rows_host=self.rows[step.sequences],
            table=main,
            window_table=table("window", self._window_offset) if self._window else main,
            **fields,
        )


def step_of(num_computed: Array, counts: Array, padding: Sequence[int], backwards: bool) -> Step:
    live = np.flatnonzero(counts)[:: -1 if backwards else 1]
    none = np.zeros(len(padding), np.int64)
    return Step(
        np.append(live, none - 1),
        np.append(num_computed[live], none),
        np.append(counts[live], none + padding).astype(int),
    )
