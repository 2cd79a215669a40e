"""Clocks, the GPU's copy and GEMM rates, and the form of a result."""

import functools
import gc
import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

BF16 = {"device": "cuda", "dtype": torch.bfloat16}
_random = random.Random(0)


@dataclass(frozen=True)
class Figure:
    """One result. `limit` is the best that the GPU could do, and `target` what we aim for. Both are in `unit`."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    target: float | None = None
    lower_is_better: bool = False
    note: str = ""

    @property
    def share(self) -> float | None:
        return self.limit and (self.limit / self.value if self.lower_is_better else self.value / self.limit)

    @property
    def met(self) -> bool | None:
        if self.target is None:
            return None
        return self.value <= self.target if self.lower_is_better else self.value >= self.target

    def __str__(self) -> str:
        share = f"{self.share:.1%} of {_number(self.limit)}" if self.limit else ""
        target = f"target {_number(self.target)} {'met' if self.met else 'MISSED'}" if self.target is not None else ""
        return f"{self.name:<44}{_number(self.value):>9} {self.unit:<12}{share:<18}{target:<22}{self.note}".rstrip()


def _number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


@dataclass(frozen=True)
class Ceilings:
    gpu: str
    copy: float
    """Bytes a second, read plus written."""
    matmul: float
    """bfloat16 operations a second, sustained."""

    def __str__(self) -> str:
        return f"{self.gpu}: copy {self.copy / 1e12:.2f} TB/s, bfloat16 matrix product {self.matmul / 1e12:.0f} TFLOP/s"


@functools.cache
def ceilings() -> Ceilings:
    if not torch.cuda.is_available():
        sys.exit("This suite needs a CUDA device.")
    from triton.testing import do_bench

    source, square = torch.randn(1 << 30, **BF16), torch.randn(8192, 8192, **BF16)
    target = torch.empty_like(source)
    # Outside a graph, where a copy would become a slower memcpy node.
    copy = 2 * source.nbytes / do_bench(lambda: target.copy_(source), return_mode="median") * 1e3
    return Ceilings(torch.cuda.get_device_name(), copy, 2 * 8192**3 / kernel_seconds(lambda: square @ square, 300))


def kernel_seconds(work: Callable[[], object], milliseconds: int = 100) -> float:
    """The median time of `work` as a CUDA graph, with the L2 cache emptied before each run."""
    from triton.testing import do_bench

    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return do_bench(graph.replay, warmup=milliseconds // 4, rep=milliseconds, return_mode="median") / 1e3


def wall_seconds(work: Callable[[], object]) -> float:
    wait = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    wait()
    start = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - start


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def random_tokens(count: int, vocabulary: int) -> list[int]:
    """Random token ids. They differ at each call, so that no prompt is in the prefix cache."""
    return _random.choices(range(10, vocabulary), k=count)
