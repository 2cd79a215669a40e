"""The sampling kernels alone, on normal random bfloat16 logits over Qwen3's vocabulary."""

from collections.abc import Iterator, Mapping

import torch

from benchmarks.measure import BF16, Figure, ceilings, kernel_seconds
from modeling.kernels.reference.sampling import SETTINGS

VOCABULARY, DRAWS = 151936, 10
_PLAIN = {"temperature": 1.0, "top_k": VOCABULARY, "top_p": 1.0, "min_p": 0.0}
CASES: dict[str, Mapping[str, float]] = {
    "greedy": {"temperature": 0.0},
    "temperature": {},
    "top_p=0.9": {"top_p": 0.9},
    "top_k=20, top_p=0.95": {"top_k": 20, "top_p": 0.95},
    "top_k=5000": {"top_k": 5000},
}


def draw_seconds(rows: int, options: Mapping[str, float]) -> float:
    """The mean of several draws in one CUDA graph, each with its own seeds."""
    from modeling.kernels.triton.sampling import draw

    logits = torch.randn(rows, VOCABULARY, **BF16)
    settings = torch.tensor([[options.get(name, _PLAIN[name]) for name in SETTINGS]] * rows, device="cuda")
    keys = torch.randint(1 << 31, (DRAWS, rows, 2), dtype=torch.int32, device="cuda")
    return kernel_seconds(lambda: [draw(logits, settings, draw_keys, True) for draw_keys in keys], 40) / DRAWS


def run() -> Iterator[Figure]:
    ceilings()
    for rows in (1, 16, 256):
        for name, options in CASES.items():
            yield Figure(f"sampling {rows} rows, {name}", draw_seconds(rows, options) * 1e6, "us")
