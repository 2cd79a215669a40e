"""From a step's plan and the block table to a `ForwardBatch`."""

from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, padded, segment_indices
from modeling.attention import ForwardBatch, PageTable
from modeling.attention.batch import locate
from modeling.cache.block_table import BlockTable
from modeling.engine.runner.staging import Staged
from modeling.engine.speculation.verification import LastVerification
from modeling.engine.step import ForwardMode, StepPlan

T = TypeVar("T", Array, Tensor)


class PageInputs(NamedTuple, Generic[T]):
    starts: T
    slots: T


class BlockTableUpdates(NamedTuple, Generic[T]):
    """The entries of the block table that the host has written since the last step."""

    entries: T
    pages: T


class Advance(NamedTuple, Generic[T]):
    """How far positions move on, on the device: by `LastVerification.drafts_accepted[follows[request]]`."""

    request: T
    """[tokens]"""
    follows: T
    """[requests]"""


class BatchInputs(NamedTuple, Generic[T]):
    """The tensors of a `ForwardBatch`: arrays on the host, and tensors once they are staged."""

    positions: T
    q_starts: T
    kv_lens: T
    rows: T
    pages: PageInputs[T]
    window_pages: PageInputs[T] | None
    changes: BlockTableUpdates[T]
    advance: Advance[T] | None


class BatchBuilder:
    """Builds each step's `ForwardBatch`, and keeps the device's copy of the block table."""

    def __init__(self, table: BlockTable, device: torch.device) -> None:
        self._page_size = table.page_size
        self._pages = torch.from_numpy(np.zeros(len(table.pages), np.int32)).to(device)

    def inputs(
        self, plan: StepPlan, table: BlockTable, static: bool, follows: Array | None = None
    ) -> BatchInputs[Array]:
        """The host arrays of a step. With `static`, their shapes depend only on the numbers of tokens and requests."""
        request, offset_in_run = segment_indices(plan.query_lens)
        positions = plan.num_computed[request] + offset_in_run
        starts = table.start[plan.rows]

        def pages(offset: int) -> PageInputs[Array]:
            slots = locate(table.pages, starts[request] + offset, positions, table.page_size)
            return PageInputs((starts + offset).astype(np.int32), slots.astype(np.int32))

        changed = table.take_changes()
        if static:
            capacity = len(positions) * (2 if table.window_offset else 1)
            if len(changed) > capacity:
                self._write(Staged(BlockTableUpdates(changed, table.pages[changed]), self._pages.device).tensors)
                changed = changed[:0]
            changed = padded(changed, capacity)
        return BatchInputs(
            positions=positions.astype(np.int32),
            q_starts=cumsum_from_zero(plan.query_lens).astype(np.int32),
            kv_lens=(plan.num_computed + plan.query_lens).astype(np.int32),
            rows=plan.rows.astype(np.int32),
            pages=pages(0),
            window_pages=pages(table.window_offset) if table.window_offset else None,
            changes=BlockTableUpdates(changed, table.pages[changed]),
            advance=None if follows is None else Advance(request, follows),
        )

    def update(
        self, inputs: BatchInputs[Tensor], verified: LastVerification | None, rope_positions: Tensor | None = None
    ) -> None:
        """The first device work of every step: apply the block table's changes, and skip the accepted drafts."""
        self._write(inputs.changes)
        if inputs.advance and verified:
            request, size = inputs.advance.request, self._page_size
            accepted = verified.drafts_accepted[inputs.advance.follows]
            inputs.kv_lens.add_(accepted)
            positions = inputs.positions.add_(accepted[request])
            if rope_positions is not None:
                rope_positions.add_(accepted[request])
            for table in filter(None, (inputs.pages, inputs.window_pages)):
                pages = self._pages[table.starts[request] + (positions // size if size > 1 else positions)]
                table.slots.copy_(pages * size + positions % size if size > 1 else pages)

    def _write(self, changes: BlockTableUpdates[Tensor]) -> None:
        self._pages.index_copy_(0, changes.entries, changes.pages)

    def batch(
        self, plan: StepPlan, table: BlockTable, prompt_lens: Array | None, inputs: BatchInputs[Tensor], static: bool
    ) -> ForwardBatch:
        def page_table(pages: PageInputs[Tensor], offset: int) -> PageTable:
            return PageTable(
                page_size=table.page_size,
                pages=self._pages,
                starts=pages.starts,
                slots=pages.slots,
                pages_host=table.pages,
                starts_host=table.start[plan.rows] + offset,
                max_pages=table.max_pages,
                evicted_host=None if offset or table.evicted is None else table.evicted[plan.rows],
            )

        main, mode = page_table(inputs.pages, 0), plan.mode
        return ForwardBatch(
            positions=inputs.positions,
            q_starts=inputs.q_starts,
            kv_lens=inputs.kv_lens,
            rows=inputs.rows,
            q_lens_host=plan.query_lens,
            kv_lens_host=plan.num_computed + plan.query_lens,
            rows_host=plan.rows,
            prompt_lens_host=prompt_lens,
            table=main,
            window_table=page_table(inputs.window_pages, table.window_offset) if inputs.window_pages else main,
            decode=mode is ForwardMode.DECODE,
            verify=mode is ForwardMode.VERIFY,
            static=static,
            shared=plan.shared_prefixes,
        )
