"""A batch's attention metadata as other engines and kernel libraries lay it out. Fields are derived on first use."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, ranges, segment_indices, upload
from modeling.attention.batch import ForwardBatch, PageTable
from modeling.attention.spec import Spec
from modeling.attention.state import LastTokens


@dataclass(frozen=True, eq=False)
class _PagedRows:
    """Rows of KV lengths, each over the page list that begins at its start. Tensors are int32."""

    _table: PageTable
    _starts: Array
    _lengths: Array

    def _on_device(self, values: Array) -> Tensor:
        return upload(values.astype(np.int32), self._table.pages.device)

    @cached_property
    def _counts(self) -> Array:
        return ceil_div(self._lengths, self._table.page_size)

    @cached_property
    def _pages(self) -> Array:
        return self._table.pages_host[ranges(self._starts, self._counts)]

    @cached_property
    def kv_seq_lens(self) -> Tensor:
        """Cached plus new tokens."""
        return self._on_device(self._lengths)

    @cached_property
    def kv_seq_lens_host(self) -> Tensor:
        return torch.from_numpy(self._lengths.astype(np.int32, copy=False))

    @property
    def kv_seq_lens_host_values(self) -> list[int]:
        return self._lengths.tolist()

    @cached_property
    def paged_kv_indptr(self) -> Tensor:
        """The running count of pages, from 0."""
        return self._on_device(cumsum_from_zero(self._counts))

    @cached_property
    def paged_kv_indices(self) -> Tensor:
        """The pages that each row's length needs, row after row."""
        return self._on_device(self._pages)

    @cached_property
    def paged_kv_last_page_len(self) -> Tensor:
        """From 1 to the page size."""
        return self._on_device((self._lengths - 1) % self._table.page_size + 1)

    @cached_property
    def block_table(self) -> Tensor:
        """[rows, most pages], padded with 0."""
        table = np.zeros((len(self._counts), self._counts.max()), np.int32)
        table[segment_indices(self._counts)] = self._pages
        return self._on_device(table)


def _per_token(name: str) -> Any:
    return property(lambda self: getattr(self._rows, name) if self._rows else None)


@dataclass(frozen=True, eq=False)
class ExpandedDecode:
    """A step of many tokens as one decode row a token, whose length alone gives causality.

    In a step that is one token a request already, it is not `enabled` and its tensors are None.
    """

    _view: "MetadataView"

    @cached_property
    def _rows(self) -> _PagedRows | None:
        view, q_lens = self._view, self._view._batch.q_lens_host
        if not self.enabled:
            return None
        return _PagedRows(view._table, view._starts.repeat(q_lens), ranges(view._lengths - q_lens + 1, q_lens))

    @property
    def enabled(self) -> bool:
        return not self._view._batch.decode

    kv_seq_lens = _per_token("kv_seq_lens")
    kv_seq_lens_host = _per_token("kv_seq_lens_host")
    paged_kv_indptr = _per_token("paged_kv_indptr")
    paged_kv_indices = _per_token("paged_kv_indices")
    paged_kv_last_page_len = _per_token("paged_kv_last_page_len")

    @property
    def kv_seq_lens_host_values(self) -> list[int]:
        return self._rows.kv_seq_lens_host_values if self._rows else []

    @cached_property
    def block_table(self) -> Tensor | None:
        """Each token has its request's whole row."""
        if not self.enabled:
            return None
        return self._view.block_table.index_select(
            0, self._view._on_device(segment_indices(self._view._batch.q_lens_host)[0])
        )

    @property
    def paged_attention_tiling_data(self) -> None:
        """A launch plan that only Ascend's kernels have."""
        return None


class MetadataView(_PagedRows):
    """A read-only view of `batch` under the names of xLLM and FlashInfer. Tensors that the batch has are shared.

    A backend takes `MetadataView.of(spec, batch)`. The constructor describes `batch.table`, or another `table`, from
    each request's first token on. Lengths are per request on every device.
    """

    _batch: ForwardBatch

    def __init__(self, batch: ForwardBatch, table: PageTable | None = None) -> None:
        table = table or batch.table
        super().__init__(table, table.starts_host, batch.kv_lens_host)
        vars(self).update(_batch=batch, kv_seq_lens=batch.kv_lens)

    @classmethod
    def of(cls, spec: Spec, batch: ForwardBatch) -> Self:
        """The pages in which layers of `spec` keep their tokens.

        For a sliding window, a request's pages and KV length start at the first page that its queries can see, since
        earlier ones may be gone. Its queries are still its last tokens, and `batch.positions` has their true positions.
        """
        windows = [part.lifetime.count for part in spec.state() if isinstance(part.lifetime, LastTokens)]
        if not windows:
            return cls(batch)
        view, table = cls(batch, batch.window_table), batch.window_table
        released = np.maximum(batch.kv_lens_host - batch.q_lens_host - max(windows) + 1, 0) // table.page_size
        del vars(view)["kv_seq_lens"]
        vars(view).update(
            _starts=table.starts_host + released, _lengths=batch.kv_lens_host - released * table.page_size
        )
        return view

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"A MetadataView is read-only: {name} cannot be set.")

    @property
    def slot_mapping(self) -> Tensor:
        return self._table.slots

    @property
    def q_cu_seq_lens(self) -> Tensor:
        return self._batch.q_starts

    @property
    def qo_indptr(self) -> Tensor:
        return self._batch.q_starts

    @cached_property
    def kv_cu_seq_lens(self) -> Tensor:
        """The running count of KV tokens, from 0."""
        return self._on_device(cumsum_from_zero(self._lengths))

    @cached_property
    def q_seq_lens(self) -> Tensor:
        return self._on_device(self._batch.q_lens_host)

    @cached_property
    def q_seq_lens_host(self) -> Tensor:
        return torch.from_numpy(self._batch.q_lens_host.astype(np.int32, copy=False))

    @property
    def linear_state_indices(self) -> Tensor:
        return self._batch.rows

    @cached_property
    def has_initial_state(self) -> Tensor | None:
        """Whether each request continues from its row. None in a decode step, where all do."""
        if not (self.is_prefill or self.is_chunked_prefill):
            return None
        return upload(self._batch.kv_lens_host > self._batch.q_lens_host, self._batch.device)

    @property
    def dp_token_counts(self) -> list[int]:
        return list(self._batch.dp_token_counts)

    @property
    def dp_is_decode(self) -> list[int]:
        return [int(decodes) for decodes in self._batch.dp_is_decode]

    @cached_property
    def expanded_decode_metadata(self) -> ExpandedDecode:
        return ExpandedDecode(self)

    @property
    def is_prefill(self) -> bool:
        """Nothing is cached, so the step's own keys and values are all there are."""
        return bool((self._batch.kv_lens_host == self._batch.q_lens_host).all())

    @property
    def is_chunked_prefill(self) -> bool:
        """Prefill over cached tokens, or a mixed batch. With neither flag the step is a decode."""
        continues = self._batch.decode and (self._batch.kv_lens_host > 1).all()
        return not self.is_prefill and not continues
