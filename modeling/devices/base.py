"""The contract of a device."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import ClassVar, TypeVar

import torch

from modeling.errors import ModelingError

T = TypeVar("T")


def fall_back(dtype: torch.dtype, reason: str) -> tuple[torch.dtype, str]:
    """A result of `choose_dtype` that the user is warned of."""
    warnings.warn(f"Computing in {str(dtype).removeprefix('torch.')}, because {reason}.", stacklevel=2)
    return dtype, reason


class ResizableMemory(ABC):
    """Device memory whose address never changes. torch cannot resize the storage of its tensors."""

    @abstractmethod
    def resize(self, size: int) -> torch.Tensor:
        """Its first `size` bytes, which keep their values. It may raise `torch.OutOfMemoryError`.

        Shrinking waits for the device, and after it a longer tensor from an earlier call must not be read.
        """


class Device(ABC):
    """One device of one model. The defaults suit a device that computes as it is called."""

    type: ClassVar[str]
    """The torch device type."""
    backends: ClassVar[tuple[str, ...]] = ("torch",)
    """The backends that attention="auto" tries, in order."""
    collectives: ClassVar[str] = "gloo"
    numbered: ClassVar[bool] = False
    """Whether a process sees all of its machine's GPUs, so that each rank takes the one with its local rank."""
    asynchronous: ClassVar[bool] = False
    """Work is queued, so it pays to prepare the next step before this one's results are in."""
    graphs: ClassVar[bool] = False
    """Whether `capture` can record CUDA graphs, or the device's equivalent."""
    pads_graphs: ClassVar[bool] = True
    """Whether padding costs so little that a step takes the graph of a larger one."""
    graph_backends: ClassVar[tuple[str, ...] | None] = None
    """The only backends whose kernels `capture` can record, or None if it records any."""
    step_tokens: ClassVar[int | None] = None
    """The most tokens that are worth computing in one step, where more are slower."""

    def __init__(self, index: int | None = None) -> None:
        self.torch = torch.device(self.type) if index is None else torch.device(self.type, index)

    @classmethod
    @abstractmethod
    def missing(cls) -> str | None:
        """Why this machine has no such device, and what to install. None if it has one."""

    @abstractmethod
    def free_memory(self) -> int:
        """Bytes that could be allocated now."""

    @property
    def name(self) -> str:
        return str(self.torch)

    @property
    def kernels(self) -> str:
        """The layers' kernels: "reference", "triton", "cpu", or a package that mirrors `kernels.reference`."""
        return "reference"

    def turn_off_triton(self) -> None:
        """Called under `triton=False`, before `kernels` is read."""
        if self.kernels == "triton":
            raise ModelingError(f"triton=False cannot be honoured: {self.name} has no other kernels.")

    def lacks_bfloat16(self) -> str | None:
        """Why the device has no native bfloat16, or None if it has."""
        return None

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        """The dtype to compute in, and why."""
        return (stored, "as stored") if asked is None else (asked, "as asked")

    def active(self) -> AbstractContextManager[object]:
        """Makes this the device that kernels are launched on."""
        return nullcontext()

    def spare_memory(self) -> int | None:
        """The free bytes, less those that torch keeps for its next tensors. None if there is no `resizable_memory`."""
        return None

    def resizable_memory(self, capacity: int) -> ResizableMemory:
        """Memory of no bytes that can grow to `capacity`."""
        raise NotImplementedError(f"{self.name} has no virtual memory.")

    def download(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Start a copy to the host. The result waits for it, and for no work that is queued later."""
        copy = tensor.to("cpu", copy=True)
        return lambda: copy

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        """Record `work` without running it. The result runs it, and returns the same tensors each time."""
        raise NotImplementedError(f"{self.name} has no graphs.")

    def synchronize(self) -> None:  # noqa: B027
        """Wait for all queued work."""

    def release(self) -> None:  # noqa: B027
        """Hand back the memory that no tensor uses any more."""
