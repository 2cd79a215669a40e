"""Compiles kernels for a GPU that is not here, with the settings that it would get, and checks that they fit.

    python -m tests.support.cards TARGET [CASE ...]

Without cases it runs them all, and fails if one of the package's kernels was not reached. Other scripts can call
`compile_instead_of_launching()` first, and then any kernel wrapper on CPU tensors.
"""

import os
import re
import sys
from pathlib import Path
from types import SimpleNamespace

TARGETS = {
    "sm80": ("cuda", 80, 108, 163),
    "sm86": ("cuda", 86, 82, 99),
    "sm89": ("cuda", 89, 128, 99),
    "sm90": ("cuda", 90, 132, 227),
    "sm100": ("cuda", 100, 148, 227),
    "sm120": ("cuda", 120, 170, 99),
    "gfx942": ("hip", "gfx942", 304, 64),
}
"""Triton's backend and architecture, the SMs, and the KB of shared memory that a program can have."""
ONLY_SM90 = {"_attend_hopper", "attend_pipelined", "_hopper_gemm", "_skinny_gemm", "_permute"}
WITH_TMA = {"_gated_gemm", "_tma_gemm"}


def compile_instead_of_launching(target="sm90"):
    """Returns the kernels that are compiled from now on, by their hashes."""
    os.environ.pop("TRITON_INTERPRET", None)
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from modeling.kernels.triton import launch

    backend, arch, sms, kilobytes = TARGETS[target]
    info = launch.GpuInfo(sms, kilobytes << 10, arch // 10 if backend == "cuda" else 0)
    launch._probe = lambda device: info
    gpu = GPUTarget(backend, arch, 32 if backend == "cuda" else 64)
    driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu)
    )
    run, compiled = JITFunction.run, {}

    def compile_only(self, *arguments, grid, warmup, **options):
        kernel = run(self, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in compiled:
            compiled[kernel.hash] = SimpleNamespace(function=self, kernel=kernel)
            print(f"{kernel.name}: {kernel.metadata.shared} bytes of shared memory", flush=True)
        assert kernel.metadata.shared <= info.shared_memory, f"{kernel.name} needs {kernel.metadata.shared} bytes"

    JITFunction.run = compile_only
    return compiled


def launched_kernels():
    """The file and name of each kernel that the package launches."""
    import modeling

    sources = {path: path.read_text() for path in Path(modeling.__file__).parent.rglob("*.py")}
    launched = {name for text in sources.values() for name in re.findall(r"^ +(\w+)\[.*\]\(", text, re.MULTILINE)}
    defined = ((path, re.findall(r"\.jit.*\ndef (\w+)", text), text) for path, text in sources.items())
    kernels = ((path, name, text) for path, names, text in defined for name in names if name in launched)
    return {
        (path.parent.name if path.stem == "__init__" else path.stem, name)
        for path, name, text in kernels
        if f"{name}[" in text or not name.startswith("_")
    }


def root_cause(error):
    return root_cause(error.__cause__) if error.__cause__ else error


def main(target, *names):
    compiled = compile_instead_of_launching(target)
    from tests.support.card_cases import CASES

    failed = []
    for name in names or CASES:
        try:
            CASES[name](target)
        except Exception as error:
            failed.append(f"{name}: {type(error).__name__}: {str(root_cause(error))[-600:]}")
    reached = {(entry.function.__module__.rpartition(".")[2], entry.function.__name__) for entry in compiled.values()}
    absent = {"sm90": set(), "sm100": ONLY_SM90}.get(target, ONLY_SM90 | WITH_TMA)
    if not names and (missed := sorted(kernel for kernel in launched_kernels() - reached if kernel[1] not in absent)):
        failed.append(f"No case reaches {missed}.")
    return "\n".join(failed) or None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
