"""Whether Triton works on a GPU. Besides importing, it needs a C compiler and a compiler backend for that GPU."""

import functools
import importlib
import importlib.util

import torch
from packaging.version import Version

OLDEST_TRITON = (3, 6)
_MODULES = ("linear", "experts", "sampling", "attention.prefill")


def triton_problem(device: torch.device) -> str | None:
    """Why the Triton kernels cannot run on a CUDA or XPU device. A device that this machine lacks counts as fit."""
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not torch.get_device_module(device).is_available():
        return None
    nvidia = device.type == "cuda" and not torch.version.hip
    if nvidia and (capability := torch.cuda.get_device_capability(device)) < (8, 0):
        return "Triton needs sm80 or later, and this GPU is sm{}{}".format(*capability)
    with torch.get_device_module(device).device(device):
        return trial(device)


@functools.cache
def trial(device: torch.device) -> str | None:
    """Import the kernels, and build and run one."""
    try:
        import triton

        if Version(triton.__version__).release < OLDEST_TRITON:
            return f"Triton {triton.__version__} is older than {OLDEST_TRITON[0]}.{OLDEST_TRITON[1]}"
        for name in _MODULES:
            importlib.import_module(f"modeling.kernels.triton.{name}")
        from modeling.kernels.triton import norm

        x = torch.full((1, 64), 3.0, dtype=torch.float32, device=device)
        error = float((norm.normalise(x, norm.Normalisation(None, 0.0)) - 1).abs().max())
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # Compilers, drivers and vendors' builds each fail in their own way.
        cause = str(failure).strip().rpartition("\n")[2]
        return f"Triton cannot build a kernel here ({type(failure).__name__}: {cause:.200})"
    return None if error < 1e-3 else "a trial kernel of Triton gave a wrong result"
