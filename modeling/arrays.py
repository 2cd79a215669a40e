"""Host-side index arithmetic, and the way host arrays reach a device."""

import math
import mmap
import weakref
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
_PINNED = ("cuda", "xpu")


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def cumsum_from_zero(counts: Array) -> Array:
    """[0, counts[0], counts[0] + counts[1], ...]"""
    totals = np.zeros(len(counts) + 1, np.int64)
    totals[1:] = counts.cumsum()
    return totals


def segment_indices(counts: Array) -> tuple[Array, Array]:
    """For runs of `counts` items laid end to end: the run of each item, and its offset in that run."""
    run = np.arange(len(counts)).repeat(counts)
    return run, np.arange(len(run)) - (counts.cumsum() - counts)[run]


def ranges(starts: Array, counts: Array) -> Array:
    """The concatenation of range(start, start + count)."""
    shifts = (starts + counts - counts.cumsum()).repeat(counts)
    return shifts + np.arange(len(shifts))


def padded(values: Array, size: int) -> Array:
    """`values` with zeros at the end, up to `size`."""
    return values if len(values) == size else np.concatenate([values, np.zeros(size - len(values), values.dtype)])


def common_prefix(a: Array, b: Array) -> int:
    if not (size := min(len(a), len(b))):
        return 0
    differs = a[:size] != b[:size]
    first = int(differs.argmax())
    return first if differs[first] else size


def host_buffer(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Unwritten host memory from which `device` can copy without the host waiting."""
    return torch.empty(shape, dtype=dtype, device="cpu", pin_memory=device.type in _PINNED)


def host_table(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As `host_buffer`, for many gigabytes. torch would round the size up to a power of two, and never free it."""
    if device.type != "cuda":
        return host_buffer(shape, dtype, device)
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 2 * mmap.PAGESIZE, np.uint8)  # Whole pages are pinned, so none may be another's.
    table = torch.from_numpy(memory[-memory.ctypes.data % mmap.PAGESIZE :][:size])
    runtime: Any = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(table.data_ptr(), size, 0))
    weakref.finalize(memory, runtime.cudaHostUnregister, table.data_ptr()).atexit = False
    return table.view(dtype).view(shape)


def upload(source: Array | torch.Tensor, device: torch.device, into: torch.Tensor | None = None) -> torch.Tensor:
    """Copy to `device` without waiting for the work that is queued there."""
    tensor = torch.from_numpy(source) if isinstance(source, np.ndarray) else source
    if tensor.is_cpu and device.type in _PINNED:
        tensor = host_buffer(tensor.shape, tensor.dtype, device).copy_(tensor)
    if into is None:
        return tensor.to(device, non_blocking=True)
    return into.copy_(tensor, non_blocking=True)
