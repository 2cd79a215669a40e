"""One step's requests, as every model and backend sees them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np
import torch

from modeling.arrays import Array, cumsum_from_zero, ranges, upload
from modeling.attention.images import NO_IMAGES, ImageBatch
from modeling.attention.state import LastTokens, Lifetime
from modeling.errors import ModelingError

Lengths: TypeAlias = Sequence[int] | Array | torch.Tensor


@dataclass(frozen=True, kw_only=True)
class PageTable:
    """The KV cache's block table: token p of request i lies in page `pages[starts[i] + p // page_size]`.

    A block table and a CSR page list are both of this form. `slots` holds page * page_size + p % page_size for each
    of the step's new tokens. Tensors are int32.
    """

    page_size: int
    pages: torch.Tensor
    starts: torch.Tensor
    slots: torch.Tensor
    pages_host: Array
    starts_host: Array
    max_pages: int | None = None
    """The most pages that a request can have, if that is known."""
    evicted_host: Array | None = None
    """[B], for `BestTokens` parts: the first position that has an entry. Earlier pages are gone."""

    def first_keys(self, requests: Array, positions: Array, window: int | None) -> Array:
        """The position of the first key that a query at each of `positions` can read."""
        first = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
        return first if self.evicted_host is None else np.maximum(first, self.evicted_host[requests])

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
    rows_host: Array
    table: PageTable
    window_table: PageTable
    """For `LastTokens` parts. Pages that have left the window are gone, and their entries must not be followed."""
    default_rows: bool = False
    """A host gave no rows, so they are 1..B. That is right only while each request keeps its place in the batch."""
    decode: bool
    """Each request adds one token, and none reads another's. Otherwise a request may read what another one writes in
    this very step, so a backend stores all new tokens before it attends."""
    verify: bool = False
    """Each request adds its last token and a few drafts. A backend may treat it like any step that is not `decode`."""
    static: bool = False
    """The step runs in a CUDA graph: a plan's shapes may depend only on T, B, `decode`, `verify`, `shared is None`."""
    only_last_read: bool = False
    """Only the hidden state of each request's last token is read, so a model need not finish the others."""
    shared: SharedPrefixes | None = None
    prompt_lens_host: Array | None = None
    """[B], if known. A request's later tokens are generated ones, which a backend that approximates treats apart."""
    adapters: torch.Tensor | None = None
    """[T]: the adapter slot of each token, 0 for the base. None when every token uses the base."""
    images: ImageBatch = NO_IMAGES
    dp_token_counts: tuple[int, ...] = ()
    """When each rank has its own requests: the tokens of this step on every rank. Attention does not read it."""
    dp_is_decode: tuple[bool, ...] = ()
    plans: dict[Any, Any] = field(default_factory=dict, repr=False)
    """Filled as layers ask for their plans."""
    unsettled: dict[Any, Any] = field(default_factory=dict, repr=False)
    """For drafts: each layer among its keys leaves its `Commit` here, or if its backend gives none, its inputs."""

    def __post_init__(self) -> None:
        if len(self.dp_token_counts) != len(self.dp_is_decode):
            raise ModelingError("dp_token_counts and dp_is_decode must both have one entry for each rank.")

    @property
    def device(self) -> torch.device:
        return self.positions.device

    def splice(self, embeddings: torch.Tensor) -> torch.Tensor:
        """[T, hidden], with the vision tower's features written over the embeddings of image tokens."""
        features = self.images.features
        return embeddings if features is None else embeddings.index_copy_(0, features.token_indices, features.levels[0])

    def positions_host(self) -> Array:
        """[T]: each token's position, by the host's lengths."""
        return ranges(self.kv_lens_host - self.q_lens_host, self.q_lens_host)

    def last_visible(self) -> Array:
        """[T]: the position of the last key that each token sees, in a layer with bidirectional blocks."""
        last = self.positions_host()
        for first, end in () if self.images.blocks_host is None else self.images.blocks_host:
            last[first:end] = last[end - 1]
        return last

    def decode_steps(self) -> Array:
        """[B]: how many generated tokens each request has computed before this step, or -1 if it is in its prompt.

        Without prompt lengths, every lone query counts as the first generated token of its request.
        """
        before = 0 if self.prompt_lens_host is None else self.kv_lens_host - 1 - self.prompt_lens_host
        return np.where(self.q_lens_host == 1, np.maximum(before, -1), -1)

    def table_for(self, lifetime: Lifetime) -> PageTable:
        return self.window_table if isinstance(lifetime, LastTokens) else self.table

    @classmethod
    def from_block_table(
        cls,
        block_table: torch.Tensor,
        q_lens: Lengths,
        kv_lens: Lengths,
        page_size: int,
        rows: Lengths | None = None,
        window_table: torch.Tensor | None = None,
    ) -> Self:
        """A batch over a host's [B, pages] table of page numbers, on that table's device. `rows` default to 1..B.

        `window_table` is the same for sliding-window layers, if they have a separate KV pool.
        """
        if block_table.dim() != 2:
            raise ModelingError(f"A block table is [requests, pages], not {list(block_table.shape)}.")
        bounds = np.arange(len(block_table) + 1) * block_table.shape[1]
        return cls._over(block_table, window_table, bounds, _host(q_lens), _host(kv_lens), page_size, rows)

    @classmethod
    def from_csr(
        cls,
        qo_indptr: Lengths,
        kv_indptr: Lengths,
        kv_indices: torch.Tensor,
        last_page_len: Lengths,
        page_size: int,
        rows: Lengths | None = None,
        window_indices: torch.Tensor | None = None,
    ) -> Self:
        """A batch over page lists in FlashInfer's layout, on the device of `kv_indices`.

        `window_indices` are the same for sliding-window layers, if they have a separate KV pool.
        """
        bounds, last = _host(kv_indptr), _host(last_page_len)
        if len(last) != len(bounds) - 1 or ((last < 1) | (last > page_size)).any():
            raise ModelingError(f"last_page_len needs a value from 1 to {page_size} for each request, not {last}.")
        if bounds.min() < 0 or bounds.max() > len(kv_indices):
            raise ModelingError(f"kv_indptr leaves the {len(kv_indices)} pages of kv_indices.")
        kv_lens = (np.diff(bounds) - 1) * page_size + last
        return cls._over(kv_indices, window_indices, bounds, np.diff(_host(qo_indptr)), kv_lens, page_size, rows)

    @classmethod
    def from_positions(cls, positions: torch.Tensor) -> Self:
        """A batch that lists no requests, for a host whose attention has its own metadata."""
        empty, nothing = positions[:0], np.zeros(0, np.int64)
        table = PageTable(page_size=1, pages=empty, starts=empty, slots=empty, pages_host=nothing, starts_host=nothing)
        tensors = {"positions": positions, "q_starts": empty, "kv_lens": empty, "rows": empty}
        arrays = {"q_lens_host": nothing, "kv_lens_host": nothing, "rows_host": nothing}
        return cls(**tensors, **arrays, table=table, window_table=table, decode=False)  # type: ignore[arg-type]

    @classmethod
    def _over(
        cls,
        pages: torch.Tensor,
        window_pages: torch.Tensor | None,
        bounds: Array,
        q_lens: Array,
        kv_lens: Array,
        page_size: int,
        rows: Lengths | None,
    ) -> Self:
        if window_pages is not None and window_pages.shape != pages.shape:
            raise ModelingError(
                f"The window pages are {list(window_pages.shape)}, unlike the {list(pages.shape)} pages."
            )
        starts = bounds[:-1]
        state_rows = np.arange(1, len(bounds)) if rows is None else _host(rows)
        if not len(q_lens) == len(kv_lens) == len(state_rows) == len(starts) > 0:
            counts = f"{len(q_lens)} query lengths, {len(kv_lens)} KV lengths and {len(state_rows)} rows"
            raise ModelingError(f"There are pages for {len(starts)} requests, but {counts}.")
        if (wrong := (q_lens < 1) | (q_lens > kv_lens) | (kv_lens > np.diff(bounds) * page_size)).any():
            raise ModelingError(f"Request {wrong.argmax()} breaks 1 <= query length <= KV length <= room in its pages.")

        def on_device(values: Array) -> torch.Tensor:
            return upload(values.astype(np.int32), pages.device)

        def table_of(ids: torch.Tensor) -> PageTable:
            ids = ids.to(pages.device, torch.int32).contiguous().view(-1)
            on_host = ids.cpu().numpy()
            return PageTable(
                page_size=page_size,
                pages=ids,
                starts=on_device(starts),
                slots=on_device(locate(on_host, np.repeat(starts, q_lens), positions, page_size)),
                pages_host=on_host,
                starts_host=starts,
            )

        positions = ranges(kv_lens - q_lens, q_lens)
        table = table_of(pages)
        return cls(
            positions=on_device(positions),
            q_starts=on_device(cumsum_from_zero(q_lens)),
            kv_lens=on_device(kv_lens),
            rows=on_device(state_rows),
            q_lens_host=q_lens,
            kv_lens_host=kv_lens,
            rows_host=state_rows,
            table=table,
            window_table=table if window_pages is None else table_of(window_pages),
            default_rows=rows is None,
            decode=bool((q_lens == 1).all()),
        )


def _host(values: Lengths) -> Array:
    return np.array(values.tolist() if isinstance(values, torch.Tensor) else values, np.int64)
