"""NVIDIA GPUs, and AMD GPUs under ROCm."""

import functools
import gc
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from modeling.devices.base import ResizableMemory
from modeling.devices.gpu import Gpu
from modeling.interrupts import signals_deferred

T = TypeVar("T")


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    """One stream for all models' captures, because cuBLAS keeps a workspace for each until the process ends."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        square = torch.ones(16, 16, dtype=torch.float16, device=device)
        torch.addmm(square[0], square @ square, square)
    return stream


@functools.cache
def _has_virtual_memory(device: torch.device) -> bool:
    """It takes NVIDIA's Python bindings, which come with torch's CUDA builds for Linux."""
    if torch.version.hip or not torch.cuda.is_available():
        return False
    try:
        from modeling.devices.virtual_memory import is_supported
    except ImportError:
        return False
    torch.cuda.mem_get_info(device)  # Starts the driver.
    return is_supported(device)


class Cuda(Gpu):
    type = "cuda"
    collectives = "nccl"
    graphs = True

    @classmethod
    def missing(cls) -> str | None:
        if torch.cuda.is_available():
            return None
        return "torch sees no CUDA device; it needs a CUDA or ROCm build of torch, a GPU and its driver"

    def free_memory(self) -> int:
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(self.torch)[0]

    def spare_memory(self) -> int | None:
        return torch.cuda.mem_get_info(self.torch)[0] if _has_virtual_memory(self.torch) else None

    def resizable_memory(self, capacity: int) -> ResizableMemory:
        from modeling.devices.virtual_memory import CudaVirtualMemory

        return CudaVirtualMemory(self.torch, capacity)

    def lacks_bfloat16(self) -> str | None:
        major, minor = torch.cuda.get_device_capability(self.torch)
        return f"sm{major}{minor} has no bfloat16" if major < 8 else None

    @signals_deferred()  # A capture that is left open fails every later CUDA call of the thread.
    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()

        def record(pool: Any) -> T:
            with torch.cuda.stream(_capture_stream(self.torch)):
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    return work()
                finally:
                    graph.capture_end()

        # A collection could destroy another model's graphs, which is illegal during a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            return self._graph_pool.add(graph, record)
        finally:
            if collecting:
                gc.enable()

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()
