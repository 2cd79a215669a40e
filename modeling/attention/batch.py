"""One step's requests, as every model and backend sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from modeling.arrays import Array, ranges, running_total, upload
from modeling.attention.state import LastTokens, Lifetime
from modeling.errors import ModelingError


@dataclass(frozen=True, kw_only=True)
class PageTable:
    """Where tokens are stored: token p of request i lies in page `pages[starts[i] + p // page_size]`.

    A block table and a CSR page list are both of this form. `slots` holds page * page_size + p % page_size for each
    of the step's new tokens. Tensors are int32.
    """

    page_size: int
    pages: torch.Tensor
    starts: torch.Tensor
    slots: torch.Tensor
    pages_host: Array
    starts_host: Array

    def slots_host(self, requests: Array, positions: Array) -> Array:
        return locate(self.pages_host, self.starts_host[requests], positions, self.page_size)


def locate(pages: Array, starts: Array, positions: Array, page_size: int) -> Array:
    """The slot of each position, given the start of its request's page list."""
    return pages[starts + positions // page_size].astype(np.int64) * page_size + positions % page_size


class SharedPrefixes(NamedTuple):
    """Runs of neighbouring requests whose first `lengths` tokens lie in the same pages. A backend may ignore them."""

    first: Array
    counts: Array
    lengths: Array


@dataclass(frozen=True, kw_only=True)
class ForwardBatch:
    """B requests that add T tokens, packed request after request. Prefill and decode differ only in query length.

    KV lengths include the new tokens, and a request's queries are its last positions. Tensors are int32. Names that
    end in `_host` are numpy arrays, so that planning never waits for the device.
    """

    positions: torch.Tensor
    """[T]"""
    q_starts: torch.Tensor
    """[B + 1]: the running count of new tokens."""
    kv_lens: torch.Tensor
    """[B]"""
    rows: torch.Tensor
    """[B]: each request's row in per-request state. Row 0 is for padding and may appear many times."""
    q_lens_host: Array
    kv_lens_host: Array
    table: PageTable
    window_table: PageTable
    """For `LastTokens` parts. Pages that have left the window are gone, and their entries must not be followed."""
    decode: bool
    """Each request adds one token, and none reads another's. Otherwise a request may read what another one writes in
    this very step, so a backend stores all new tokens before it attends."""
    static: bool = False
    """The step runs in a captured graph: a plan's shapes may depend only on T, B, `decode` and `shared is None`."""
    shared: SharedPrefixes | None = None
    adapters: torch.Tensor | None = None
    """[T]: the adapter slot of each token, 0 for the base. None when every token uses the base."""
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Filled as layers ask for their plans."""

    @property
    def device(self) -> torch.device:
        return self.positions.device

    def table_for(self, lifetime: Lifetime) -> PageTable:
        return self.window_table if isinstance(lifetime, LastTokens) else self.table

    @classmethod
    def from_block_table(
        cls,
        block_table: torch.Tensor,
        q_lens: Sequence[int] | Array,
        kv_lens: Sequence[int] | Array,
        page_size: int,
        rows: Sequence[int] | Array | None = None,
    ) -> Self:
        """A batch over a [B, pages] table of page numbers, on that table's device."""
        count, width = block_table.shape
        new, total = np.asarray(q_lens, np.int64), np.asarray(kv_lens, np.int64)
        if not len(new) == len(total) == count:
            raise ModelingError(f"{count} block-table rows, {len(new)} q_lens and {len(total)} kv_lens must agree.")
        if ((new < 1) | (new > total) | (total > width * page_size)).any():
            raise ModelingError(f"Each request needs 1 <= q_len <= kv_len <= {width * page_size}, the table's room.")

        def on_device(values: Array) -> torch.Tensor:
            return upload(values.astype(np.int32), block_table.device)

        pages, starts = block_table.to(torch.int32).reshape(-1), np.arange(count) * width
        pages_host, positions = pages.cpu().numpy(), ranges(total - new, new)
        table = PageTable(
            page_size=page_size,
            pages=pages,
            starts=on_device(starts),
            slots=on_device(locate(pages_host, np.repeat(starts, new), positions, page_size)),
            pages_host=pages_host,
            starts_host=starts,
        )
        return cls(
            positions=on_device(positions),
            q_starts=on_device(running_total(new)),
            kv_lens=on_device(total),
            rows=on_device(np.arange(1, count + 1) if rows is None else np.asarray(rows)),
            q_lens_host=new,
            kv_lens_host=total,
            table=table,
            window_table=table,
            decode=bool((new == 1).all()),
        )
