"""Whether the CPU's kernels can run, and whether Triton works on a GPU, for which it needs a C compiler too."""

import functools
import importlib
import importlib.util
import sys

import torch
from packaging.version import Version

OLDEST_TRITON = (3, 6)
OLDEST_LLVMLITE = (0, 45)
_MODULES = ("linear", "experts", "sampling", "attention.prefill")


@functools.cache
def cpu_kernels_problem() -> str | None:
    """Why the kernels of `kernels.cpu` cannot run on this machine."""
    if sys.platform != "linux" or torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return "they need Linux and an x86 processor with AVX2"
    try:
        import llvmlite

        if Version(llvmlite.__version__).release < OLDEST_LLVMLITE:
            return f"llvmlite {llvmlite.__version__} is older than {OLDEST_LLVMLITE[0]}.{OLDEST_LLVMLITE[1]}"
        importlib.import_module("modeling.kernels.cpu.compiler").link_openmp()
    except (ImportError, OSError) as error:
        return f"llvmlite cannot be used ({error})"
    except AttributeError:
        return "this build of torch has no OpenMP"
    return None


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
