"""The base of the sparse backends: the choice of kernels, the KV cache write, and the layers that stay exact."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch

from modeling.attention import AttentionInputs, AttentionSpec, Backend, Capture, ForwardBatch, LayerState, Plan, Spec
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.reference.dense import apply_rope_and_store
from modeling.attention.backends.triton import TritonBackend, why_no_triton
from modeling.attention.plan import copied
from modeling.attention.spec import RotarySpec
from modeling.errors import unknown
from modeling.kernels.reference.rotary import cos_sin

KERNELS = ("auto", "torch", "triton")


class CacheWrite(Plan):
    """The positions of a step's tokens, and the KV cache slots that they are written to."""

    positions: torch.Tensor = copied()
    slots: torch.Tensor = copied()


class Approximate(Backend):
    """Subclasses serve dense layers that see the whole sequence. Window and recurrent layers go to an exact backend."""

    def __init__(self, kernels: str) -> None:
        if not isinstance(kernels, str) or kernels not in KERNELS:
            raise unknown("kernels", kernels, KERNELS)
        self._kernels = kernels
        self._backends = {False: TorchBackend(), True: TritonBackend()}
        self._triton = kernels == "triton"

    @abstractmethod
    def _unsupported(self, spec: AttentionSpec, device: torch.device) -> list[str]: ...

    @abstractmethod
    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: Any) -> Any: ...

    @abstractmethod
    def _run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: Any) -> torch.Tensor: ...

    @property
    def _exact(self) -> Backend:
        return self._backends[self._triton]

    def _choose_kernels(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._kernels == "auto":
            self._triton = device.type == "cuda" and not why_no_triton(device, dtype)

    def turn_off_triton(self) -> list[str]:
        if self._kernels == "triton":
            return ["its option kernels='triton' contradicts triton=False"]
        self._kernels, self._triton = "torch", False
        return []

    def approximates(self, spec: Spec) -> bool:
        return isinstance(spec, AttentionSpec) and spec.window is None

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if spec.kind not in ("dense", "recurrent", "mamba2", "conv"):
            return [f"it has no {spec.kind} layers"]
        self._choose_kernels(device, dtype)
        reasons = [*self._exact.unsupported(spec, device, dtype)]
        if isinstance(spec, AttentionSpec) and self.approximates(spec):
            reasons += self._unsupported(spec, device)
        return reasons

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        self._choose_kernels(device, dtype)
        self._exact.prepare(specs, device, dtype)

    def capture(self, spec: Spec) -> Capture:
        return min(self._exact.capture(spec), Capture.DECODE)

    def plan(self, spec: Any, batch: ForwardBatch, into: Any = None) -> Any:
        return self._plan(spec, batch, into) if self.approximates(spec) else self._exact.plan(spec, batch, into)

    def run(self, spec: Any, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        return (self._run if self.approximates(spec) else self._exact.run)(spec, inputs, state, plan)

    def _slopes(self, spec: AttentionSpec, device: torch.device) -> torch.Tensor | None:
        return self.constant(spec.alibi, device) if spec.alibi else None

    def _write(
        self, inputs: AttentionInputs, state: LayerState, write: CacheWrite, rotary: RotarySpec | None
    ) -> torch.Tensor:
        """Store the step's keys and values, and return its queries. Queries and keys are rotated by `rotary`."""
        rope = None
        if rotary:
            frequencies = self.constant(rotary.frequencies, inputs.q.device)
            rope = (frequencies, rotary.mscale, rotary.adjacent, rotary.offset)
        if not self._triton:
            tables = rope and cos_sin(write.positions, *rope)
            return apply_rope_and_store(inputs, state, write.slots.long(), tables)[0]

        from modeling.kernels.triton.attention import rotary as fused

        where = (state["keys"], state["values"], write.positions, write.slots)
        return fused.apply_rope_and_store(*inputs[:3], *where, rope and fused.Rotary(*rope))
