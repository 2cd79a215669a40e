"""Sends each attention layer to FlexAttention with its mods, and recurrent layers to an exact backend."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import and_masks

from modeling.arrays import ranges, upload
from modeling.attention import AttentionSpec, Backend, Capture, ForwardBatch, LayerState, Spec, StatePart
from modeling.attention.backends.by_kind import ByKind
from modeling.attention.backends.flex.eager import EagerFlex
from modeling.attention.backends.flex.mods import Mod, Mods, ModsByLayer, checked_mods
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.triton import TritonBackend, why_no_triton
from modeling.attention.specs.variants import ChunkedSpec, SharedKVSpec
from modeling.plugins import imported

ATTENTION_KINDS = ("dense", "chunked", "shared_kv")
RECURRENT_KINDS = ("recurrent", "channel_decay", "mamba2", "conv")
_COMPILED = "modeling.attention.backends.flex.compiled:CompiledFlex"


@cache
def _dense(spec: Any) -> AttentionSpec:
    """The dense attention that runs `spec`. Chunked attention is a sliding window, narrowed by `_same_chunk`."""
    if isinstance(spec, ChunkedSpec):
        return replace(spec.dense, window=spec.chunk)
    return spec.dense if isinstance(spec, SharedKVSpec) else spec


def _same_chunk(chunk: int) -> Mod:
    return lambda b, h, q_idx, kv_idx: q_idx // chunk == kv_idx // chunk


class _Attention(Backend):
    """All of `ATTENTION_KINDS`, on `EagerFlex` or `CompiledFlex`."""

    def __init__(self, flex: Any, masks: ModsByLayer, scores: ModsByLayer) -> None:
        self._flex, self._masks, self._scores = flex, masks, scores
        self._mods: dict[int, Mods] = {}

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return self._flex.unsupported(_dense(spec), device, dtype)

    def unsupported_images(self, spec: Spec) -> list[str]:
        return []

    def state(self, spec: Spec) -> tuple[StatePart, ...]:
        return self._flex.state(_dense(spec)) if spec.state() else ()

    def context_length(self, spec: Spec, trained: int) -> int:
        return self._flex.context_length(_dense(spec), trained)

    def fuses_qk_norm(self, spec: Spec) -> bool:
        return spec.kind == "dense" and self._flex.fuses_qk_norm(spec)

    def page_size(self, spec: Spec) -> int:
        return self._flex.page_size(_dense(spec))

    def capture(self, spec: Spec) -> Capture:
        return self._flex.capture(_dense(spec))

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        @cache  # Layers with the same functions share their block lists and their compiled kernels.
        def mods(spec: Spec, mask: Mod | None, score: Mod | None) -> Mods:
            checked = checked_mods(mask, score, _dense(spec).heads, device)
            if isinstance(spec, ChunkedSpec):
                return checked._replace(mask=and_masks(*filter(None, (mask, _same_chunk(spec.chunk)))))
            return checked

        self._flex.prepare(specs, device, dtype)
        for layer, spec in enumerate(specs):
            if spec.kind in ATTENTION_KINDS:
                self._mods[layer] = mods(spec, self._masks[layer], self._scores[layer])

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        if isinstance(spec, ChunkedSpec):  # Its RoPE counts from the start of the chunk.
            positions = ranges(batch.kv_lens_host - batch.q_lens_host, batch.q_lens_host) % spec.chunk
            batch = replace(batch, positions=upload(positions.astype(np.int32), batch.device))
        return self._flex.plan(_dense(spec), batch, into)

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        dense, mods = _dense(spec), self._mods[state.layer]
        if isinstance(spec, SharedKVSpec):
            return self._flex.attend_with(mods, dense, self._flex.rotate(dense, inputs.q, plan), inputs.cache, plan)
        q = self._flex.store(dense, inputs, state, plan)
        return self._flex.attend_with(mods, dense, q, state, plan, inputs.sinks)


class FlexBackend(ByKind):
    """Exact attention, narrowed by `mask_mod` and rescored by `score_mod`, which have FlexAttention's signatures."""

    name = "torch"

    def __init__(self, mask_mod: object = None, score_mod: object = None) -> None:
        super().__init__()
        self._masks, self._scores = ModsByLayer("mask_mod", mask_mod), ModsByLayer("score_mod", score_mod)
        self._may_compile = True

    def turn_off_triton(self) -> list[str]:
        self._may_compile = False
        return []

    def _compiles(self, device: torch.device, dtype: torch.dtype) -> bool:
        return self._may_compile and device.type == "cuda" and not why_no_triton(device, dtype)

    def _choose_kernels(self, device: torch.device, dtype: torch.dtype) -> None:
        if not self._kinds:
            compiles = self._compiles(device, dtype)
            flex = imported(_COMPILED, "FlexAttention")() if compiles else EagerFlex()
            self._kinds = {
                "attention": _Attention(flex, self._masks, self._scores),
                "recurrent": TritonBackend() if compiles else TorchBackend(),
            }

    def _for(self, spec: Spec) -> Backend:
        return self._kinds["attention" if spec.kind in ATTENTION_KINDS else "recurrent"]

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        self._choose_kernels(device, dtype)
        if spec.kind not in (*ATTENTION_KINDS, *RECURRENT_KINDS):
            return [f"it has no {spec.kind} layers"]
        return self._for(spec).unsupported(spec, device, dtype)

    def needs_all_heads(self, spec: Spec) -> bool:
        return bool(self._masks or self._scores)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        self._choose_kernels(device, dtype)
        for mods in (self._masks, self._scores):
            mods.check_layers([spec.kind in ATTENTION_KINDS for spec in specs])
        super().prepare(specs, device, dtype)
