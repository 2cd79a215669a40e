"""Checks a host engine's batches against the KV cache that it attached. Nothing is read from the device."""

from collections.abc import Mapping, Sequence

import numpy as np
from torch import Tensor

from modeling.arrays import Array, ranges
from modeling.attention.batch import ForwardBatch
from modeling.attention.state import EveryToken, Fixed, LastTokens, OnePer, PerRequest, StatePart
from modeling.errors import ModelingError


def _check_range(ids: Array, count: int, what: str, advice: str = "") -> None:
    if len(outside := ids[(ids < 0) | (ids >= count)]):
        raise ModelingError(f"The batch names {what} {outside[0]}, but only {count} were attached{advice}.")


class HostBatches:
    """The checker of one model's batches, which all its layers share."""

    def __init__(self, parts: Sequence[Sequence[StatePart]], tensors: Sequence[Mapping[str, Tensor]]) -> None:
        sized = [
            (part.lifetime, len(layer_tensors[part.name]))
            for layer_parts, layer_tensors in zip(parts, tensors, strict=True)
            for part in layer_parts
            if part.lifetime != Fixed()
        ]

        def smallest(*lifetimes: type) -> int | None:
            return min((size for lifetime, size in sized if isinstance(lifetime, lifetimes)), default=None)

        self._pages, self._window_pages = smallest(EveryToken, OnePer), smallest(LastTokens)
        self._rows = smallest(PerRequest)
        self._window = max((lifetime.count for lifetime, _ in sized if isinstance(lifetime, LastTokens)), default=0)
        self._row_fingerprints: dict[int, tuple[int, int]] = {}
        """By row: the length of the request that last had it, and the slot of its last token."""
        self._checked: ForwardBatch | None = None

    def check(self, batch: ForwardBatch) -> None:
        if batch is self._checked:
            return
        size, ends = batch.table.page_size, batch.kv_lens_host
        last = (ends - 1) // size
        if self._pages is not None:
            _check_range(batch.table.pages_host[ranges(batch.table.starts_host, last + 1)], self._pages, "page")
        if self._window_pages is not None:
            table = batch.window_table
            first = np.maximum(ends - batch.q_lens_host - self._window + 1, 0) // size
            advice = ". A smaller pool for window layers needs a table of its own" * (table is batch.table)
            pages = table.pages_host[ranges(table.starts_host + first, last + 1 - first)]
            _check_range(pages, self._window_pages, "window page", advice)
        if self._rows is not None:
            self._check_rows(batch, self._rows)
        self._checked = batch

    def _check_rows(self, batch: ForwardBatch, count: int) -> None:
        rows, ends, requests = batch.rows_host, batch.kv_lens_host, np.arange(len(batch.rows_host))
        _check_range(rows, count, "row", ". Row 0 is for padding")
        if len(set(not_padding := rows[rows > 0].tolist())) < len(not_padding):
            raise ModelingError(f"Two requests of the batch have the same row: {rows.tolist()}.")
        firsts = ends - batch.q_lens_host
        before, after = (batch.table.slots_host(requests, np.maximum(x - 1, 0)).tolist() for x in (firsts, ends))
        for request in np.flatnonzero(firsts).tolist() if batch.default_rows else ():
            fingerprint, row = (int(firsts[request]), before[request]), int(rows[request])
            if [other_row for other_row, other in self._row_fingerprints.items() if other == fingerprint] != [row]:
                raise ModelingError(
                    f"This model keeps state for each request, and row {row} is not known to hold that of request "
                    f"{request} of the batch. Pass rows= to give each request one row for as long as it runs."
                )
        fingerprints = list(zip(ends.tolist(), after, strict=True))
        taken = set(fingerprints)  # An old request's pages may have gone to one of these.
        self._row_fingerprints = {
            row: fingerprint for row, fingerprint in self._row_fingerprints.items() if fingerprint not in taken
        }
        self._row_fingerprints |= dict(zip(rows.tolist(), fingerprints, strict=True))
