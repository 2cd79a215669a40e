"""The interpreter accepts kernels that the compiler does not, and knows no limit of shared memory.

These are samples. `make test-cards` compiles every kernel for every GPU, under the oldest and the newest Triton.
"""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.setups import needs_interpreter


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize(
    ("target", "case", "kernels"),
    [
        ("sm90", "llama", {"_attend_hopper", "_gemv", "_merge"}),
        ("sm90", "fp8-block", {"attend_pipelined", "_hopper_gemm", "_skinny_gemm"}),
        ("sm90", "nf4", {"_quantised_gemv", "_hopper_gemm", "_skinny_gemm"}),
        ("sm86", "llama", {"_attend"}),
        ("sm100", "deepseek_v32", {"_select"}),
        ("gfx942", "int4", {"_quantised_gemv", "_gemm"}),
    ],
)
def test_kernels_compile_and_fit(target, case, kernels):
    command = [sys.executable, "-m", "tests.support.cards", target, case]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert result.returncode == 0, result.stderr
    assert kernels <= {line.partition(":")[0] for line in result.stdout.splitlines()}
