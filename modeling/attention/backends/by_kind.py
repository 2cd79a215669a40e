"""A backend that consists of one class for each kind of layer, such as dense attention, MLA or Mamba-2."""

from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from modeling.attention import Backend, Capture, Compaction, ForwardBatch, LayerState, Spec, StatePart
from modeling.attention.backend import Commit
from modeling.attention.kinds import kind_of
from modeling.plugins import imported


class ByKind(Backend):
    """Hands each spec to the class that its `LayerKind` lists under `name`."""

    name: ClassVar[str]

    def __init__(self) -> None:
        self._kinds: dict[str, Backend] = {}

    def _for(self, spec: Spec) -> Backend:
        if spec.kind not in self._kinds:
            entry = kind_of(spec).backends[self.name]
            self._kinds[spec.kind] = imported(entry, f"The {self.name} backend of {spec.kind} layers")()
        return self._kinds[spec.kind]

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if self.name not in kind_of(spec).backends:
            return [f"it has no {spec.kind} layers"]
        return self._for(spec).unsupported(spec, device, dtype)

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        return self._for(spec).plan(spec, batch, into)

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        return self._for(spec).run(spec, inputs, state, plan)

    def unsupported_images(self, spec: Spec) -> list[str]:
        return self._for(spec).unsupported_images(spec)

    def extra_state(self, spec: Spec) -> tuple[StatePart, ...]:
        return self._for(spec).extra_state(spec)

    def state(self, spec: Spec) -> tuple[StatePart, ...]:
        """The parts that the kind's backend keeps, and any that a subclass adds in `extra_state`."""
        parts = self._for(spec).state(spec)
        return (*parts, *(part for part in self.extra_state(spec) if part not in parts))

    def context_length(self, spec: Spec, trained: int) -> int:
        return self._for(spec).context_length(spec, trained)

    def approximates(self, spec: Spec) -> bool:
        return self._for(spec).approximates(spec)

    def needs_all_heads(self, spec: Spec) -> bool:
        return self.approximates(spec) or self._for(spec).needs_all_heads(spec)

    def compact(self, spec: Spec, states: Sequence[LayerState], compaction: Compaction) -> None:
        self._for(spec).compact(spec, states, compaction)

    def follows_positions(self, spec: Spec) -> bool:
        return self._for(spec).follows_positions(spec)

    def commits_later(self, spec: Spec) -> bool:
        """A subclass with its own `run` would be bypassed."""
        return type(self).run is ByKind.run and self._for(spec).commits_later(spec)

    def run_uncommitted(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> tuple[torch.Tensor, Commit]:
        return self._for(spec).run_uncommitted(spec, inputs, state, plan)

    def fuses_qk_norm(self, spec: Spec) -> bool:
        """A subclass with its own `run` expects q and k after their norm."""
        return type(self).run is ByKind.run and self._for(spec).fuses_qk_norm(spec)

    def page_size(self, spec: Spec) -> int:
        return self._for(spec).page_size(spec)

    def capture(self, spec: Spec) -> Capture:
        return self._for(spec).capture(spec)

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        for backend in self._kinds.values():
            backend.prepare(specs, device, dtype)
