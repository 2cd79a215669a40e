"""The `cpu` backend."""

from typing import Any

import torch

from modeling.attention import ForwardBatch, LayerState, Spec
from modeling.attention.backends.by_kind import ByKind
from modeling.kernels.availability import cpu_kernels_problem


class CpuBackend(ByKind):
    """Compiled kernels for x86 processors, which read the KV cache and the recurrent state in place."""

    name = "cpu"

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if device.type != "cpu":
            return [f"it does not run on {device.type}"]
        if problem := cpu_kernels_problem():
            return [f"its kernels cannot run: {problem}"]
        return super().unsupported(spec, device, dtype)

    def reads(self, dtype: torch.dtype) -> bool:
        return dtype in (torch.float32, torch.bfloat16, torch.float16)

    def plan(self, spec: Spec, batch: ForwardBatch, into: Any = None) -> Any:
        plan = self._for(spec).plan
        return (torch.compiler.disable(plan) if torch.compiler.is_compiling() else plan)(spec, batch, into)

    def run(self, spec: Spec, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        """`torch.compile` must stay out: it would free a tensor of which only the address is still in use."""
        run = self._for(spec).run
        return (torch.compiler.disable(run) if torch.compiler.is_compiling() else run)(spec, inputs, state, plan)

    def fuses_qk_norm(self, spec: Spec) -> bool:
        return type(self).run is CpuBackend.run and self._for(spec).fuses_qk_norm(spec)
