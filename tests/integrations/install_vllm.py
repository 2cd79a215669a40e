"""`install_vllm.py VERSION [options of pip]` installs the makers' wheel into this environment, for the CPU.

The wheel lists its common requirements before torch, and those of CUDA after it. Only the first are installed, beside
the torch and Triton of constraints.txt.
"""

import subprocess
import sys
from importlib.metadata import requires
from itertools import takewhile
from pathlib import Path

PINS = [pin for pin in Path("constraints.txt").read_text().split() if pin.startswith(("torch==", "triton=="))]


def pip(*arguments):
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--no-warn-conflicts", *arguments], check=True)


if __name__ == "__main__":
    pip("--no-deps", f"vllm=={sys.argv[1]}")
    pip(*sys.argv[2:], *PINS, *takewhile(lambda line: not line.startswith("torch=="), requires("vllm")))
    pip(*sys.argv[2:], "-e", ".")
