"""What the devices that queue their work have in common."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

T = TypeVar("T")


def fall_back(dtype: torch.dtype, reason: str) -> tuple[torch.dtype, str]:
    """A `choose_dtype` result that the user is told about."""
    warnings.warn(f"Computing in {str(dtype).removeprefix('torch.')}, because {reason}.", stacklevel=2)
    return dtype, reason


def download_until(arrived: Any, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
    """`download`, given a new event of the device."""
    copy = tensor.to("cpu", non_blocking=True)
    arrived.record()

    def wait() -> torch.Tensor:
        arrived.synchronize()
        return copy

    return wait


def replaying(graph: Any, result: T) -> Callable[[], T]:
    """The result of `capture`, given the graph and the tensors that it writes."""

    def replay() -> T:
        graph.replay()
        return result

    return replay
