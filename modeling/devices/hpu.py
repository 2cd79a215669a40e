"""Intel Gaudi, in eager mode with attention compiled for each bucket. This class has not been run on one."""

import importlib
from typing import Any

import torch

from modeling.devices.base import Device
from modeling.errors import ModelingError


def _hpu() -> Any:
    """`torch.hpu`, which exists once Habana's package has been imported."""
    importlib.import_module("habana_frameworks.torch")
    return torch.hpu  # type: ignore[attr-defined]


class Hpu(Device):
    type = "hpu"
    backends = ("flat_paged", "torch")
    collectives = "hccl"

    def __init__(self, index: int | None = None) -> None:
        if importlib.import_module("habana_frameworks.torch").utils.internal.is_lazy():
            raise ModelingError("Gaudi's lazy mode has no torch.compile. Start Python with PT_HPU_LAZY_MODE=0.")
        if index:
            raise ModelingError(f"A process has one Gaudi, not hpu:{index}. Choose it with HABANA_VISIBLE_MODULES.")
        super().__init__(0)

    @classmethod
    def missing(cls) -> str | None:
        try:
            return None if _hpu().is_available() else "habana_frameworks sees no Gaudi device; check its driver"
        except ImportError:
            return "install Intel's Gaudi software, whose habana-torch-plugin provides habana_frameworks"
        except AssertionError as error:
            return f"Gaudi's bridge was built for another torch than {torch.__version__}; reinstall its own ({error})"

    def free_memory(self) -> int:
        return _hpu().mem_get_info()[0]

    def synchronize(self) -> None:
        _hpu().synchronize()
