"""A backend made of one module for each kind of layer."""

import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from modeling.attention import Backend, Capture, ForwardBatch, LayerState, Spec, StatePart


class ByKind(Backend):
    """Hands a spec of kind "dense" to the class `Dense` in the module `dense` of `package`, and so on."""

    package: ClassVar[str]

    def __init__(self) -> None:
        self._kinds: dict[str, Backend] = {}

    def _serves(self, spec: Spec) -> bool:
        return importlib.util.find_spec(f"{self.package}.{spec.kind}") is not None

    def _for(self, spec: Spec) -> Backend:
        if spec.kind not in self._kinds:
            module = importlib.import_module(f"{self.package}.{spec.kind}")
            self._kinds[spec.kind] = getattr(module, spec.kind.title())()
        return self._kinds[spec.kind]

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if not self._serves(spec):
            return [f"it has no {spec.kind} layers"]
        return self._for(spec).unsupported(spec, device, dtype)

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        return self._for(spec).plan(spec, batch, into)

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        return self._for(spec).run(spec, inputs, state, plan)

    def extra_state(self, spec: Spec) -> tuple[StatePart, ...]:
        return self._for(spec).extra_state(spec)

    def page_size(self, spec: Spec) -> int:
        return self._for(spec).page_size(spec)

    def capture(self, spec: Spec) -> Capture:
        return self._for(spec).capture(spec)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        for backend in self._kinds.values():
            backend.prepare(specs, device, dtype)
