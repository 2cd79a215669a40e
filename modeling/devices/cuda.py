"""NVIDIA GPUs, and AMD GPUs under ROCm."""

import functools
import gc
from collections.abc import Callable
from typing import TypeVar

import torch

from modeling.devices.base import ResizableMemory
from modeling.devices.gpu import Gpu, replaying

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

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.cuda.CUDAGraph()
        self._graph_pool = self._graph_pool or torch.cuda.graph_pool_handle()
        # A collection could destroy another model's graphs, which is illegal during a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            with torch.cuda.stream(_capture_stream(self.torch)):
                graph.capture_begin(self._graph_pool, capture_error_mode="thread_local")
                try:
                    result = work()
                finally:
                    graph.capture_end()
        except BaseException:
            self._graph_pool = None  # The pool dies with its last graph.
            raise
        finally:
            if collecting:
                gc.enable()
        return replaying(graph, result)

    def synchronize(self) -> None:
        torch.cuda.current_stream(self.torch).synchronize()
