"""The `triton` backend."""

import importlib.util

import numpy as np
import torch
from packaging.version import Version

from modeling.attention import Spec
from modeling.attention.backends.by_kind import ByKind
from modeling.kernels.availability import triton_problem


def why_no_triton(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The reasons why no Triton kernel can run here."""
    if device.type in ("cuda", "xpu"):
        return [problem] if (problem := triton_problem(device)) else []
    if importlib.util.find_spec("triton") is None:
        return ["Triton is not installed"]
    import triton

    from modeling.kernels.triton.launch import INTERPRETED

    if not INTERPRETED:
        return [f"Triton does not run on {device.type}, except in its interpreter (TRITON_INTERPRET=1)"]
    if Version(triton.__version__).release < (3, 7) and Version(np.__version__).release >= (2, 4):
        return [f"the interpreter of Triton {triton.__version__} needs a numpy before 2.4, not {np.__version__}"]
    return ["Triton's interpreter gets bfloat16 products wrong"] if dtype == torch.bfloat16 else []


class TritonBackend(ByKind):
    """Paged Triton kernels that run inside CUDA graphs."""

    name = "triton"
    precise = True

    def turn_off_triton(self) -> list[str]:
        return ["triton=False turns it off"]

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return why_no_triton(device, dtype) or super().unsupported(spec, device, dtype)
