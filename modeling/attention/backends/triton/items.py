"""Cuts a batch into the work items of the layers that carry a state from token to token."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, running_total, spread
from modeling.attention import Backend, Capture, ForwardBatch, Plan, copied, matched
from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.conv import ITEM_SIZE

MAX_CONV_KERNEL = 16


class ItemsPlan(Plan):
    linear_state_indices: Tensor = copied()
    items: Tensor = copied()
    sizes: tuple[int, int, int] = matched()

    def lists(self) -> tuple[Tensor, ...]:
        """Requests of one token, the other requests, and the blocks of those."""
        return self.items.split_with_sizes(self.sizes)


class InItems(Backend):
    """The base for specs that have a `conv_kernel`."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        length = spec.conv_kernel
        return [f"a convolution over {length} tokens exceeds {MAX_CONV_KERNEL}"] if length > MAX_CONV_KERNEL else []

    def capture(self, spec: Any) -> Capture:
        return Capture.ALWAYS

    def plan(self, spec: Any, batch: ForwardBatch, into: ItemsPlan | None = None) -> ItemsPlan:
        q_lens, starts = batch.q_lens_host, running_total(batch.q_lens_host)
        has_initial_state = batch.kv_lens_host > q_lens

        def items(request: Array, offset: Array | int = 0, room: int = 0) -> Array:
            rows = np.zeros((max(len(request), room), ITEM_SIZE), np.int32)
            columns = request, starts[request], offset, q_lens[request], has_initial_state[request]
            for place, column in enumerate(columns):
                rows[: len(request), place] = column
            return rows

        single = (q_lens == 1) & (batch.decode or not batch.static)
        request, index = spread(ceil_div(q_lens, BLOCK) * ~single)
        room = len(batch.positions) // BLOCK + len(q_lens) if batch.static and not batch.decode else 0
        lists = items(np.flatnonzero(single)), items(np.flatnonzero(~single)), items(request, index * BLOCK, room)
        return ItemsPlan(
            linear_state_indices=batch.rows,
            items=torch.from_numpy(np.concatenate(lists)),
            sizes=(len(lists[0]), len(lists[1]), len(lists[2])),
        ).place(batch.device, into)
