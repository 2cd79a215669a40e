"""A device from another package: the CPU, with a kernel of its own. NumPy stands for a vendor's SDK."""

import importlib.util

import psutil

from modeling.devices import Device


class NumPy(Device):
    type = "cpu"
    kernels = "modeling_numpy.kernels"

    @classmethod
    def missing(cls) -> str | None:
        return None if importlib.util.find_spec("numpy") else "install numpy"

    def free_memory(self) -> int:
        return psutil.virtual_memory().available
