"""What CUDA and XPU devices share: torch's device module, Triton where it works, and a dtype without bfloat16."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any, TypeVar
from weakref import WeakSet

import torch

from modeling.devices.base import Device, fall_back
from modeling.errors import ModelingError
from modeling.kernels.availability import triton_problem

T = TypeVar("T")


class GraphPool:
    """The memory that a device's graphs share. torch's pool dies with its last graph, and must not be used again."""

    def __init__(self, device_type: str) -> None:
        self._type, self._handle, self._replays = device_type, None, WeakSet[Callable[[], Any]]()

    def add(self, graph: Any, capture: Callable[[Any], T]) -> Callable[[], T]:
        """`capture` records `graph` in the pool whose handle it gets. The result is as for `Device.capture`."""
        alive, self._replays = list(self._replays), WeakSet()  # After a failure, the next graph starts a new pool.
        self._handle = self._handle if alive else getattr(torch, self._type).graph_pool_handle()
        result = capture(self._handle)

        def replay() -> T:
            graph.replay()
            return result

        self._replays = WeakSet([*alive, replay])
        return replay


class Gpu(Device):
    backends = ("triton", "torch")
    numbered = True
    asynchronous = True

    def __init__(self, index: int | None = None) -> None:
        if index is not None and index >= (count := self._module.device_count()):
            raise ModelingError(
                f"There is no {self.type}:{index}: this machine has {count} {self.type.upper()} devices."
            )
        super().__init__(self._module.current_device() if index is None else index)
        self._graph_pool = GraphPool(self.type)

    @property
    def _module(self) -> Any:
        """`torch.cuda` or `torch.xpu`."""
        return getattr(torch, self.type)

    @property
    def name(self) -> str:
        return f"{self.torch} ({self._module.get_device_name(self.torch)})"

    @cached_property
    def kernels(self) -> str:
        if problem := triton_problem(self.torch):
            warnings.warn(
                f"Layers and attention run in plain torch, which is slower: {problem}. Triton needs "
                "sm80 or later, a C compiler and Python.h. Pass triton=False to choose torch without this warning.",
                stacklevel=2,
            )
        return "reference" if problem else "triton"

    def turn_off_triton(self) -> None:
        self.kernels = "reference"

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        """bfloat16 that is asked for is emulated by torch."""
        if asked is None and stored == torch.bfloat16 and (reason := self.lacks_bfloat16()):
            return fall_back(torch.float16, reason)
        return super().choose_dtype(asked, stored)

    def active(self) -> AbstractContextManager[object]:
        return self._module.device(self.torch.index)

    def download(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        copy, arrived = tensor.to("cpu", non_blocking=True), self._module.Event()
        arrived.record(self._module.current_stream(self.torch.index))  # Finding the device takes as long as the copy.

        def wait() -> torch.Tensor:
            arrived.synchronize()
            return copy

        return wait

    def release(self) -> None:
        self._module.empty_cache()
