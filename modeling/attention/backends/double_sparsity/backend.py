"""Double Sparsity: ranks tokens by a few key channels, kept in a label cache, and attends exactly to the top-k."""

import importlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch

from modeling import checks
from modeling.arrays import ceil_div, cumsum_from_zero, ranges, upload
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState, Plan, Spec, StatePart, copied
from modeling.attention.backends.approximate import Approximate, CacheWrite
from modeling.attention.backends.double_sparsity.channels import TYPES, ChannelFile
from modeling.errors import unknown
from modeling.kernels.reference import double_sparsity

HEAVY_CHANNELS = 32
EVERY_CHANNEL = "all"
SPLIT_TOKENS = 256
MAX_SPLITS = 32
LABEL_DTYPES = {"auto": None, "fp8_e4m3": torch.float8_e4m3fn}
_DENSE = "modeling.attention.backends.triton.dense"


class SparsityPlan(Plan):
    write: CacheWrite = copied()
    pages: torch.Tensor = copied()
    queries: torch.Tensor = copied()
    spans: torch.Tensor = copied()
    """`queries` and `spans` are as `listed` and `spans` in `double_sparsity.Queries`."""
    dense: Any = copied()
    """The exact backend's plan, in which a sparse request sees one token."""


class DoubleSparsity(Approximate):
    """Sparse top-k decoding by the heavy channels of keys. Prefill is dense, as is decode below `threshold` tokens."""

    exact_options: ClassVar[Mapping[str, Any]] = {"channels": EVERY_CHANNEL, "heavy_tokens": 128, "threshold": 16}

    def __init__(
        self,
        channels: str | os.PathLike[str] | Mapping[str, Any] | None = None,
        channel_type: str = "qk",
        heavy_channels: int | None = None,
        heavy_tokens: int = 256,
        threshold: int = 4096,
        share_tokens: bool = False,
        kernels: str = "auto",
        label_dtype: str = "auto",
    ) -> None:
        super().__init__(kernels)
        if not isinstance(channel_type, str) or channel_type not in TYPES:
            raise unknown("channel_type", channel_type, TYPES)
        if not isinstance(label_dtype, str) or label_dtype not in LABEL_DTYPES:
            raise unknown("label_dtype", label_dtype, LABEL_DTYPES)
        self._label_dtype = LABEL_DTYPES[label_dtype]
        self._asked_width = None if heavy_channels is None else checks.integer("heavy_channels", heavy_channels, 1)
        self._tokens = checks.integer("heavy_tokens", heavy_tokens, least=1)
        self._splits = min(ceil_div(self._tokens, SPLIT_TOKENS), MAX_SPLITS)
        self._threshold = checks.integer("threshold", threshold, least=0)
        self._shared = checks.flag("share_tokens", share_tokens)
        every_channel = isinstance(channels, str) and channels == EVERY_CHANNEL
        self._file = None if every_channel else ChannelFile(channels, channel_type)
        self._channels: dict[int, torch.Tensor] = {}

    def _width(self, spec: AttentionSpec) -> int:
        return min(self._asked_width or HEAVY_CHANNELS, spec.head_dim) if self._file else spec.head_dim

    def _unsupported(self, spec: AttentionSpec, device: torch.device) -> list[str]:
        if self._label_dtype and self._triton and not importlib.import_module(_DENSE).has_e4m3(device):
            return ["this GPU has no e4m3 instructions"]
        if self._asked_width in (None, self._width(spec)):
            return []
        return [f"heavy_channels is {self._asked_width}, but {self._width(spec)} channels are all that a head has"]

    def extra_state(self, spec: Any) -> tuple[StatePart, ...]:
        if not self.approximates(spec):
            return ()
        return (StatePart("labels", (spec.kv_heads, self._width(spec)), dtype=self._label_dtype),)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        super().prepare(specs, device, dtype)
        package = "triton.sparse" if self._triton else "reference"
        self._ops = importlib.import_module(f"modeling.kernels.{package}.double_sparsity")
        if self._triton:
            self._dense = importlib.import_module(_DENSE).Dense()
        if self._file:
            self._file.check_layers(len(specs))
        for layer, spec in enumerate(specs):
            if isinstance(spec, AttentionSpec) and self.approximates(spec):
                all_channels = torch.arange(spec.head_dim).repeat(spec.kv_heads, 1)
                order = self._file.order(layer, spec) if self._file else all_channels
                self._channels[layer] = order[:, : self._width(spec)].contiguous().to(device)

    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: SparsityPlan | None) -> SparsityPlan:
        q_lens, kv_lens, table = batch.q_lens_host, batch.kv_lens_host, batch.table
        sparse = (batch.decode_steps() >= 0) & (kv_lens >= self._threshold)
        queries = np.stack([cumsum_from_zero(q_lens)[:-1], kv_lens * sparse, table.starts_host], 1).astype(np.int32)
        queries = queries if batch.static else queries[sparse]
        spans = np.zeros((q_lens.sum(), 2), np.int32)
        spans[queries[:, 0]] = self._splits * np.stack([np.arange(len(queries)), queries[:, 1] > 0], 1)
        dense_lens = np.where(sparse, 1, kv_lens)
        dense_batch = replace(batch, kv_lens_host=dense_lens, shared=None)
        if self._triton:  # Its decode kernel follows the positions.
            positions = upload(ranges(dense_lens - q_lens, q_lens).astype(np.int32), batch.device)
            dense_batch = replace(dense_batch, positions=positions)
        return SparsityPlan(
            write=CacheWrite(batch.positions, table.slots),
            pages=table.pages,
            queries=torch.from_numpy(queries),
            spans=torch.from_numpy(spans),
            dense=self._exact.plan(spec, dense_batch, into and into.dense),
        ).place(batch.device, into)

    def _run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: SparsityPlan) -> torch.Tensor:
        q = self._write(inputs, state, plan.write, spec.rotary)
        if self._triton:
            out = self._dense.attend(spec, q, state, plan.dense, inputs.sinks)
        else:
            out = self._exact.run(spec, inputs, state, plan.dense)
        keys, labels, channels = state["keys"], state["labels"], self._channels[state.layer]
        self._ops.store_labels(keys, labels, channels, plan.write.slots)
        if len(plan.queries):
            scoring = (spec.scale, spec.soft_cap, self._slopes(spec, q.device))
            queries = double_sparsity.Queries(q, plan.queries, plan.pages, plan.spans, self._splits, *scoring)
            selected = self._ops.select_top_k(queries, labels, channels, self._tokens, self._shared)
            self._ops.attend_selected(queries, keys, state["values"], selected, inputs.sinks, out)
        return out
