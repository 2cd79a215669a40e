"""A KV pool that borrows the device's spare memory while requests are short of pages, and then gives it back."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import StatePart
from modeling.cache.layout import Layout
from modeling.devices import Device
from modeling.devices.base import ResizableMemory
from modeling.interrupts import signals_deferred

RESERVE = 3 << 29
"""The bytes that borrowing leaves free, beyond what steps have taken so far."""
BORROWINGS = 4
"""The extra pages come in so many parts."""


class ElasticPool:
    """The `EveryToken` tensors of all layers. They keep their addresses, and have from `layout.pages` pages on."""

    def __init__(self, layout: Layout, device: Device) -> None:
        self._layout, self._device = layout, device
        self._tensors: list[tuple[StatePart, ResizableMemory, Callable[[Tensor], None]]] = []
        self.pages, self.page_bytes = layout.pages, 0

    def add(self, part: StatePart, replace_tensor: Callable[[Tensor], None]) -> None:
        """Allocate one part of one layer. `replace_tensor` gets its tensor now, and whenever its length changes."""
        capacity = self._bytes(part, self._layout.pages + self._layout.extra_pages)
        self._tensors.append((part, self._device.resizable_memory(capacity), replace_tensor))
        self._resize_one(*self._tensors[-1], self.pages)
        self.page_bytes += self._bytes(part, 0)

    def borrow(self) -> int:
        """Grow, if the device has memory to spare. Returns the number of pages."""
        layout, affordable = self._layout, max((self._device.spare_memory() or 0) - RESERVE, 0) // self.page_bytes
        pages = self.pages + min(-(-layout.extra_pages // BORROWINGS), affordable)
        with suppress(torch.OutOfMemoryError):  # Another process was faster.
            self.resize(min(pages, layout.pages + layout.extra_pages))
        return self.pages

    @signals_deferred()
    @torch.inference_mode(False)
    def resize(self, pages: int) -> None:
        """All or nothing. With 0, no memory is left."""
        try:
            for tensor in self._tensors:
                self._resize_one(*tensor, pages)
            self.pages = pages
        except torch.OutOfMemoryError:
            self.resize(self.pages)
            raise

    def _bytes(self, part: StatePart, pages: int) -> int:
        return replace(self._layout, parts=(part,), pages=pages).bytes()

    def _resize_one(
        self, part: StatePart, memory: ResizableMemory, replace_tensor: Callable[[Tensor], None], pages: int
    ) -> None:
        values = memory.resize(self._bytes(part, pages) if pages else 0).view(part.dtype or self._layout.dtype)
        replace_tensor(values.view(pages and pages + 1, *self._layout.shape(part)[1:]))
