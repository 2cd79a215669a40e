"""CUDA memory that grows and shrinks at a fixed address, so that the CUDA graphs which read it stay valid."""

import weakref
from typing import Any

import torch
from cuda.bindings import driver
from torch import Tensor

from modeling.arrays import ceil_div
from modeling.devices.base import ResizableMemory


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status == driver.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise torch.OutOfMemoryError("The GPU has too little free memory for the KV cache.")
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"A call of CUDA's virtual memory failed: {status!r}")
    return values[0] if values else None


def is_supported(device: torch.device) -> bool:
    attribute = driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED
    return bool(_checked(driver.cuDeviceGetAttribute(attribute, device.index)))


def _unmap(device: torch.device, address: int, ends: list[int], size: int) -> None:
    """Free the last pieces, as long as `size` bytes stay."""
    while len(ends) > 1 and ends[-2] >= size:
        torch.cuda.synchronize(device)
        end = ends.pop()
        _checked(driver.cuMemUnmap(address + ends[-1], end - ends[-1]))


def _free(device: torch.device, address: int, ends: list[int], capacity: int) -> None:
    _unmap(device, address, ends, 0)
    _checked(driver.cuMemAddressFree(address, capacity))


class CudaVirtualMemory(ResizableMemory):
    """A range of addresses, with a piece of memory mapped to it for each time that it has grown."""

    def __init__(self, device: torch.device, capacity: int) -> None:
        self._device, self._properties, self._access = device, driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
        self._properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        for location in (self._properties.location, self._access.location):
            location.type, location.id = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, device.index
        least = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        self._granule = int(_checked(driver.cuMemGetAllocationGranularity(self._properties, least)))
        capacity = ceil_div(capacity, self._granule) * self._granule
        self._address = int(_checked(driver.cuMemAddressReserve(capacity, 0, 0, 0)))
        self._ends = [0]
        """Where each piece ends."""
        weakref.finalize(self, _free, device, self._address, self._ends, capacity).atexit = False

    def resize(self, size: int) -> Tensor:
        _unmap(self._device, self._address, self._ends, size)
        if (start := self._ends[-1]) < size:
            length = ceil_div(size - start, self._granule) * self._granule
            piece = _checked(driver.cuMemCreate(length, self._properties, 0))
            try:
                _checked(driver.cuMemMap(self._address + start, length, 0, piece, 0))
                self._ends.append(start + length)
            finally:
                _checked(driver.cuMemRelease(piece))  # It lives on while it is mapped.
            _checked(driver.cuMemSetAccess(self._address + start, length, [self._access], 1))
        if not size:
            return torch.empty(0, dtype=torch.uint8, device=self._device)
        # torch keeps `self` alive for as long as the tensor.
        self.__cuda_array_interface__ = {
            "shape": (size,),
            "typestr": "|u1",
            "data": (self._address, False),
            "version": 2,
        }
        return torch.as_tensor(self, device=self._device)
