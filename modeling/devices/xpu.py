"""Intel GPUs. This class has not been run on one."""

import importlib.util
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from modeling.devices.base import Device
from modeling.devices.queued import download_until, fall_back, replaying
from modeling.errors import ModelingError

T = TypeVar("T")


class Xpu(Device):
    type = "xpu"
    backends = ("triton", "torch")
    collectives = "xccl"
    numbered = True
    asynchronous = True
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

    @property
    def kernels(self) -> str:
        return "triton" if importlib.util.find_spec("triton") else "reference"

    def free_memory(self) -> int:
        torch.xpu.empty_cache()
        return torch.xpu.mem_get_info(self.torch)[0]

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        dtype, reason = super().choose_dtype(asked, stored)
        if dtype == torch.bfloat16 and not torch.xpu.is_bf16_supported():
            return fall_back(torch.float16, "this XPU has no bfloat16")
        return dtype, reason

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
