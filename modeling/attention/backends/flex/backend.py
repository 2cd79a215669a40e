"""Sends each attention layer to FlexAttention with its mods, and recurrent layers to an exact backend."""

from collections.abc import Sequence

import torch

from modeling.attention import Backend, Spec
from modeling.attention.backends.by_kind import ByKind
from modeling.attention.backends.flex.base import ATTENTION_KINDS
from modeling.attention.backends.flex.eager import EagerFlex
from modeling.attention.backends.flex.mods import ModsByLayer
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.triton import TritonBackend, why_no_triton
from modeling.plugins import imported

RECURRENT_KINDS = ("recurrent", "channel_decay", "mamba2", "conv")
_COMPILED = "modeling.attention.backends.flex.compiled:CompiledFlex"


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
            flex = imported(_COMPILED, "FlexAttention") if compiles else EagerFlex
            self._kinds = {
                "attention": flex(self._masks, self._scores),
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
