"""What the compiled and the eager FlexAttention share: each layer's mods, and the variants of dense attention."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks

from modeling.arrays import upload
from modeling.attention import AttentionSpec, Backend, ForwardBatch, LayerState, Spec
from modeling.attention.backends import longrope
from modeling.attention.backends.flex.mods import Mod, Mods, ModsByLayer, checked_mods
from modeling.attention.specs.variants import ChunkedSpec, SharedKVSpec

ATTENTION_KINDS = ("dense", "chunked", "shared_kv")


@cache
def dense_form(spec: Any) -> AttentionSpec:
    """The dense attention that runs `spec`. Chunked attention is a sliding window, narrowed by `_same_chunk`."""
    if isinstance(spec, ChunkedSpec):
        return replace(spec.dense, window=spec.chunk)
    return spec.dense if isinstance(spec, SharedKVSpec) else spec


def _same_chunk(chunk: int) -> Mod:
    return lambda b, h, q_idx, kv_idx: q_idx // chunk == kv_idx // chunk


class FlexAttention(Backend):
    """Runs all of `ATTENTION_KINDS`. The methods of a subclass get their `dense_form`."""

    def __init__(self, masks: ModsByLayer, scores: ModsByLayer) -> None:
        self._masks, self._scores = masks, scores
        self._mods: dict[int, Mods] = {}

    @abstractmethod
    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: Any) -> Any: ...

    @abstractmethod
    def _store(self, spec: AttentionSpec, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        """Write the step's keys and values. Returns the rotated queries."""

    @abstractmethod
    def _rotate(self, spec: AttentionSpec, q: Tensor, plan: Any) -> Tensor: ...

    @abstractmethod
    def _attend(
        self, spec: AttentionSpec, mods: Mods, q: Tensor, state: LayerState, plan: Any, sinks: Tensor | None
    ) -> Tensor: ...

    def unsupported_images(self, spec: Spec) -> list[str]:
        return []

    def context_length(self, spec: Spec, trained: int) -> int:
        return longrope.context_length(dense_form(spec), trained)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        @cache  # Layers with the same functions share their block lists and their compiled kernels.
        def mods(spec: Spec, mask: Mod | None, score: Mod | None) -> Mods:
            checked = checked_mods(mask, score, dense_form(spec).heads, device)
            if isinstance(spec, ChunkedSpec):
                return checked._replace(mask=and_masks(*filter(None, (mask, _same_chunk(spec.chunk)))))
            return checked

        for layer, spec in enumerate(specs):
            if spec.kind in ATTENTION_KINDS:
                self._mods[layer] = mods(spec, self._masks[layer], self._scores[layer])

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        if isinstance(spec, ChunkedSpec):  # Its RoPE counts from the start of the chunk.
            positions = batch.positions_host() % spec.chunk
            batch = replace(batch, positions=upload(positions.astype(np.int32), batch.device))
        return self._plan(dense_form(spec), batch, into)

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        dense, mods = dense_form(spec), self._mods[state.layer]
        if isinstance(spec, SharedKVSpec):
            return self._attend(dense, mods, self._rotate(dense, inputs.q, plan), inputs.cache, plan, None)
        return self._attend(dense, mods, self._store(dense, inputs, state, plan), state, plan, inputs.sinks)
