"""The `flashinfer` backend."""

import importlib.util

import torch

from modeling.attention import Spec
from modeling.attention.backends.by_kind import ByKind
from modeling.attention.backends.triton import why_no_triton


class FlashInferBackend(ByKind):
    """FlashInfer's paged prefill, decode and MLA kernels, with decode in CUDA graphs."""

    name = "flashinfer"

    def turn_off_triton(self) -> list[str]:
        return ["it writes the KV cache with Triton, which triton=False turns off"]

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        needs = {
            "FlashInfer is not installed (the flashinfer extra brings it)": importlib.util.find_spec("flashinfer"),
            f"it runs on NVIDIA GPUs, not on {device.type}": device.type == "cuda" and torch.version.hip is None,
            f"it computes in 16 bits, not in {dtype}": dtype.itemsize == 2,
        }
        unmet = [reason for reason, met in needs.items() if not met]
        return unmet or why_no_triton(device, dtype) or super().unsupported(spec, device, dtype)
