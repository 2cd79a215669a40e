"""Intel GPUs. This class has not been run on one."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import psutil
import torch

from modeling.devices.gpu import Gpu
from modeling.devices.queued import download_until, replaying
from modeling.errors import ModelingError

T = TypeVar("T")


class Xpu(Gpu):
    type = "xpu"
    collectives = "xccl"
    graphs = hasattr(torch.xpu, "XPUGraph")

    def __init__(self, index: int | None = None) -> None:
        if index is not None and index >= torch.xpu.device_count():
            raise ModelingError(f"There is no xpu:{index}: this machine has {torch.xpu.device_count()} XPU devices.")
        super().__init__(torch.xpu.current_device() if index is None else index)
        self._graph_pool: torch.xpu._POOL_HANDLE | None = None

    @classmethod
    def missing(cls) -> str | None:
        if torch.xpu.is_available():
            return None
        return (
            "torch sees no Intel GPU; install the XPU build of torch, which brings Intel's Triton, and the GPU's driver"
        )

    @property
    def name(self) -> str:
        return f"{self.torch} ({torch.xpu.get_device_name(self.torch)})"

    def free_memory(self) -> int:
        """The driver's figure may not fall as memory is taken. An integrated GPU has none, and shares the host's."""
        torch.xpu.empty_cache()
        left = torch.xpu.get_device_properties(self.torch).total_memory - torch.xpu.memory_reserved(self.torch)
        try:
            return min(left, torch.xpu.mem_get_info(self.torch)[0])
        except RuntimeError:
            return min(left, psutil.virtual_memory().available)

    def lacks_bfloat16(self) -> str | None:
        with self.active():
            return None if torch.xpu.is_bf16_supported(including_emulation=False) else "this XPU has no bfloat16"

    def active(self) -> AbstractContextManager[object]:
        return torch.xpu.device(self.torch)

    def download(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        return download_until(torch.xpu.Event(), tensor)

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.xpu.XPUGraph()
        self._graph_pool = self._graph_pool or torch.xpu.graph_pool_handle()
        with torch.xpu.graph(graph, pool=self._graph_pool):
            result = work()
        return replaying(graph, result)

    def synchronize(self) -> None:
        torch.xpu.synchronize(self.torch)

    def release(self) -> None:
        self._graph_pool = None
        torch.xpu.empty_cache()
