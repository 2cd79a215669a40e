"""Carries all of a step's inputs to the device in one copy."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, upload

_TORCH = {np.dtype(np.int32): torch.int32, np.dtype(np.int64): torch.int64, np.dtype(np.float32): torch.float32}
_ALIGNMENT = 16


class Staged:
    """A tuple of arrays, of None and of such tuples, on the device. `tensors` has the structure of `inputs`.

    Its tensors are views of one buffer. `refill` takes arrays of the same shapes to the same addresses.
    """

    def __init__(self, inputs: tuple[Any, ...], device: torch.device) -> None:
        arrays = list(_arrays(inputs))
        self._sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        self._buffer = upload(self._pack(inputs), device)
        buffers = zip(arrays, self._buffer.split(self._sizes), strict=True)
        self.tensors = _filled(
            inputs, (capacity[: a.nbytes].view(_TORCH[a.dtype]).view(a.shape) for a, capacity in buffers)
        )

    def refill(self, inputs: tuple[Any, ...]) -> None:
        upload(self._pack(inputs), self._buffer.device, into=self._buffer)

    def _pack(self, inputs: tuple[Any, ...]) -> Tensor:
        parts = [array.tobytes().ljust(size) for array, size in zip(_arrays(inputs), self._sizes, strict=True)]
        return torch.frombuffer(bytearray().join(parts), dtype=torch.uint8)


def _arrays(inputs: tuple[Any, ...]) -> Iterator[Array]:
    for value in inputs:
        if isinstance(value, tuple):
            yield from _arrays(value)
        elif value is not None:
            yield value


def _filled(inputs: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(inputs, tuple):
        values = [_filled(value, tensors) for value in inputs]
        return tuple(values) if type(inputs) is tuple else type(inputs)(*values)
    return None if inputs is None else next(tensors)
