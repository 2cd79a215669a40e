"""FlashInfer's wrapper objects, which hold a step's plan and are used again from step to step."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, ranges
from modeling.attention import ForwardBatch, PageTable

WORKSPACE_BYTES = 256 << 20


class Pages(NamedTuple):
    """A batch in FlashInfer's CSR layout, in pinned host memory, so that planning never waits for the device."""

    q_starts: Tensor
    starts: Tensor
    pages: Tensor
    last_page_lens: Tensor
    kv_lens: Tensor


def visible_pages(batch: ForwardBatch, table: PageTable, window: int | None) -> Pages:
    """Each request's pages, from the first one that its sliding window touches. Earlier ones may have been freed."""
    q_lens, kv_lens, size = batch.q_lens_host, batch.kv_lens_host, table.page_size
    first = np.maximum(kv_lens - q_lens - window + 1, 0) // size if window else np.zeros_like(kv_lens)
    lengths = kv_lens - first * size
    counts = ceil_div(lengths, size)
    pages: Array = table.pages_host[ranges(table.starts_host + first, counts)]
    arrays = (cumsum_from_zero(q_lens), cumsum_from_zero(counts), pages, (lengths - 1) % size + 1, lengths)
    return Pages(*(torch.from_numpy(array.astype(np.int32)).pin_memory() for array in arrays))


class Wrappers:
    def __init__(self) -> None:
        self._wrappers: dict[Hashable, tuple[Any, torch.cuda.Event]] = {}
        self._tensors: dict[Hashable, Tensor] = {}

    def buffer(self, key: Hashable, size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
        if (key, size, device) not in self._tensors:
            self._tensors[key, size, device] = torch.zeros(size, dtype=dtype, device=device)
        return self._tensors[key, size, device]

    @contextmanager
    def planning(self, key: Hashable, device: torch.device, make: Callable[[Tensor], Any]) -> Iterator[Any]:
        """The wrapper for `key`, ready to be planned. A new one is built by `make` from the workspace.

        A plan is uploaded through the wrapper's pinned buffer, so the last upload must have finished before the next is
        written. That upload was queued a whole step ago.
        """
        if (key, device) not in self._wrappers:
            workspace = self.buffer("workspace", WORKSPACE_BYTES, torch.uint8, device)
            self._wrappers[key, device] = make(workspace), torch.cuda.Event()
        wrapper, sent = self._wrappers[key, device]
        sent.synchronize()
        yield wrapper
        sent.record()
