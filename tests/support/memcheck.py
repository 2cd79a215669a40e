"""Runs the kernels' tests on a GPU under compute-sanitizer's memcheck.

    python -m tests.support.memcheck [PYTEST OPTIONS, such as -n 4]

It fails if a planted fault goes unseen, if a test or an access fails, or if some kernel never ran.
Each tensor gets an allocation of its own, which graphs do not allow, so the tests of whole models are left out.
A worker can take 30 GiB of the GPU.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/kernels",
    "tests/precision/test_kernels.py",
    "tests/testing/test_check_backend.py::test_triton_passes_on_a_gpu",
]
SANITIZER = [
    *("compute-sanitizer", "--tool=memcheck", "--target-processes=all", "--error-exitcode=9", "--padding=256"),
    *("--report-api-errors=no", "--destroy-on-device-error=kernel", "--print-limit=40"),
]


def pytest_configure():
    """As a plug-in, this module writes down each kernel that is launched."""
    run, seen = triton.JITFunction.run, set()

    def noted(self, *arguments, **options):
        if (name := f"{self.fn.__module__}.{self.fn.__name__}") not in seen:
            seen.add(name)
            with open(os.environ["MEMCHECK_LAUNCHED"], "a") as file:
                print(name, file=file)
        return run(self, *arguments, **options)

    triton.JITFunction.run = noted


def kernels():
    """The compiled functions that are launched: by their own module, or if they are public, by any."""
    sources = {path: path.read_text() for path in ROOT.glob("modeling/**/*.py")}
    for path, source in sources.items():
        for name in re.findall(r"^@\w+\.jit.*\ndef (\w+)", source, re.MULTILINE):
            if re.search(rf"\b{name}\[", source if name[0] == "_" else "".join(sources.values())):
                yield ".".join([*path.relative_to(ROOT).with_suffix("").parts, name])


@triton.jit
def _copy(source, target, SIZE: tl.constexpr):
    tl.store(target + tl.arange(0, SIZE), tl.load(source + tl.arange(0, SIZE)))


def read_past_the_end():
    _copy[(1,)](torch.ones(31, device="cuda"), torch.empty(32, device="cuda"), 32)
    torch.cuda.synchronize()


def main():
    every = set(kernels())
    kernel_names = "|".join([*sorted({name.rpartition(".")[2] for name in every}), "_copy"])
    command = [*SANITIZER, "--kernel-name", f"regex=^({kernel_names})$", sys.executable]
    with tempfile.NamedTemporaryFile("r") as launched:
        settings = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "MEMCHECK_LAUNCHED": launched.name}

        def checked(*arguments, **options):
            return subprocess.run([*command, *arguments], cwd=ROOT, env=settings, **options)

        fault = f"import {__spec__.name} as m; m.read_past_the_end()"
        planted = checked("-c", fault, capture_output=True, text=True)
        if "Invalid __global__ read" not in planted.stdout:
            sys.exit(f"A planted fault went unseen:\n{planted.stdout}{planted.stderr}")
        print("A planted fault was found.", flush=True)
        status = checked("-m", "pytest", "-q", "-p", __spec__.name, *TESTS, *sys.argv[1:]).returncode
        missed = every - set(launched.read().split())
    print(f"{len(every) - len(missed)} of {len(every)} kernels ran.", *sorted(missed), sep="\nNot run: ")
    sys.exit(status or bool(missed))


if __name__ == "__main__":
    main()
