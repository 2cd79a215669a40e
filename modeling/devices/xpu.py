"""Intel GPUs. This class has not been run on one."""

from collections.abc import Callable
from typing import Any, TypeVar

import psutil
import torch

from modeling.devices.gpu import Gpu
from modeling.interrupts import signals_deferred

T = TypeVar("T")


class Xpu(Gpu):
    type = "xpu"
    collectives = "xccl"
    graphs = hasattr(torch.xpu, "XPUGraph")

    @classmethod
    def missing(cls) -> str | None:
        if torch.xpu.is_available():
            return None
        return (
            "torch sees no Intel GPU; install the XPU build of torch, which brings Intel's Triton, and the GPU's driver"
        )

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

    @signals_deferred()
    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        graph = torch.xpu.XPUGraph()

        def record(pool: Any) -> T:
            with torch.xpu.graph(graph, pool=pool):
                return work()

        return self._graph_pool.add(graph, record)

    def synchronize(self) -> None:
        torch.xpu.synchronize(self.torch)
