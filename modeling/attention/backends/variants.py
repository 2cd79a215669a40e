"""Chunked attention (Llama 4) and shared KV (Gemma 4), on top of a backend's dense attention."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import cumsum_from_zero, padded, ranges, segment_indices, upload
from modeling.attention import AttentionInputs, Backend, Capture, ForwardBatch, LayerState, Spec
from modeling.attention.specs.variants import ChunkedSpec, DenseWrapperSpec, SharedKVInputs, SharedKVSpec
from modeling.errors import ModelingError


class OnDense(Backend):
    """The base of backends for a `DenseWrapperSpec`."""

    dense_class: ClassVar[type[Any]]

    def __init__(self) -> None:
        self._dense = self.dense_class()

    def unsupported(self, spec: DenseWrapperSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return self._dense.unsupported(spec.dense, device, dtype)

    def capture(self, spec: DenseWrapperSpec) -> Capture:
        return self._dense.capture(spec.dense)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        self._dense.prepare(specs, device, dtype)


class SharedKVBackend(OnDense):
    def unsupported_images(self, spec: SharedKVSpec) -> list[str]:
        return self._dense.unsupported_images(spec.dense)

    def follows_positions(self, spec: SharedKVSpec) -> bool:
        return self._dense.follows_positions(spec.dense)

    def plan(self, spec: SharedKVSpec, batch: ForwardBatch, into: Any = None) -> Any:
        return self._dense.plan(spec.dense, batch, into)

    def run(self, spec: SharedKVSpec, inputs: SharedKVInputs, state: LayerState, plan: Any) -> Tensor:
        return self._dense.attend(spec.dense, self._dense.rotate(spec.dense, inputs.q, plan), inputs.cache, plan)


class ChunkedBackend(OnDense):
    def plan(self, spec: ChunkedSpec, batch: ForwardBatch, into: Any = None) -> Any:
        return self._dense.plan(spec.dense, chunks_as_requests(batch, spec.chunk), into)

    def run(self, spec: ChunkedSpec, inputs: AttentionInputs, state: LayerState, plan: Any) -> Tensor:
        return self._dense.run(spec.dense, inputs, state, plan)


def chunks_as_requests(batch: ForwardBatch, chunk: int) -> ForwardBatch:
    """The same tokens and pages, with each chunk that a request touches as a request that starts at position 0."""
    table, ends = batch.window_table, batch.kv_lens_host
    if chunk % table.page_size:
        raise ModelingError(f"Attention chunks of {chunk} tokens do not fit pages of {table.page_size}.")
    firsts = ends - batch.q_lens_host
    request, index = segment_indices((ends - 1) // chunk - firsts // chunk + 1)
    start = (firsts[request] // chunk + index) * chunk
    kv_lens = np.minimum(ends[request] - start, chunk)
    q_lens = kv_lens - np.maximum(firsts[request] - start, 0)
    columns = [q_lens, kv_lens, table.starts_host[request] + start // table.page_size, batch.rows_host[request]]
    if batch.static and not batch.decode:  # Empty requests keep their number a function of the batch's shape.
        columns = [padded(column, 2 * len(ends) + len(batch.positions) // chunk) for column in columns]
    q_lens, kv_lens, starts, rows = columns
    arrays = [ranges(kv_lens - q_lens, q_lens), cumsum_from_zero(q_lens), kv_lens, starts, rows]
    on_device = upload(np.concatenate(arrays).astype(np.int32), batch.device).split([len(array) for array in arrays])
    table = replace(table, starts=on_device[3], starts_host=starts)
    return ForwardBatch(
        positions=on_device[0],
        q_starts=on_device[1],
        kv_lens=on_device[2],
        rows=on_device[4],
        q_lens_host=q_lens,
        kv_lens_host=kv_lens,
        rows_host=rows,
        table=table,
        window_table=table,
        decode=batch.decode,
        verify=batch.verify,
        static=batch.static,
    )
