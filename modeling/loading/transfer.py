"""Copies weights from mapped files to a device, as fast as the host's cores can read them."""

from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import host_buffer
from modeling.kernels.reference.packed import PackedWeight, plain

THREADS = 16
PIECE_BYTES = 16 << 20
_ALIGNMENT = 256


def copy_all(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Write each value to its target, which comes first. Threads read pieces at once, while earlier ones travel."""
    with ThreadPoolExecutor(min(THREADS, torch.get_num_threads())) as threads:
        for copy in [threads.submit(_copy, *piece) for pair in pairs for piece in _pieces(*pair)]:
            copy.result()


def to_device(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copies of `tensors`, in one allocation."""
    sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors]
    buffers = torch.empty(sum(sizes), dtype=torch.uint8, device=device).split(sizes)
    copies = [buffer[: t.nbytes].view(t.dtype).view(t.shape) for buffer, t in zip(buffers, tensors, strict=True)]
    copy_all(zip(copies, tensors, strict=True))
    return copies


def _pieces(target: Tensor, value: Tensor) -> Iterable[tuple[Tensor, Tensor]]:
    if isinstance(target, PackedWeight) or isinstance(value, PackedWeight) or not value.dim():
        return [(target, value)]
    rows = max(PIECE_BYTES * len(value) // max(value.nbytes, 1), 1)
    return zip(target.split(rows), value.split(rows), strict=True)


def _copy(target: Tensor, value: Tensor) -> None:
    """It waits for the device, so that each thread has one pinned buffer at a time."""
    if isinstance(target, PackedWeight):
        target.copy_(value)
        return
    if (value := plain(value)).is_cpu and not target.is_cpu:
        pinned = host_buffer(value.shape, value.dtype, target.device)
        if value.is_contiguous() and value.dim():  # torch would start more threads.
            np.copyto(pinned.view(torch.uint8).numpy(), value.view(torch.uint8).numpy())
        else:
            pinned.copy_(value)
        value = pinned
    target.copy_(value)
