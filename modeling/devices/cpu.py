"""The host processor."""

from pathlib import Path

import psutil
import torch

from modeling.devices.base import Device

_CGROUP = Path("/sys/fs/cgroup")


def _container_room() -> float:
    """What is left under this process's control group, not counting file cache."""
    try:
        usage = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return int((_CGROUP / "memory.max").read_text()) - int(usage["anon"])
    except (OSError, ValueError, KeyError):
        return float("inf")


class Cpu(Device):
    type = "cpu"
    step_tokens = 1024  # Larger activations leave the caches, and the allocator maps fresh pages for each.

    def __init__(self, index: int | None = None) -> None:
        super().__init__(None)

    @classmethod
    def missing(cls) -> None:
        return None

    def free_memory(self) -> int:
        return int(min(psutil.virtual_memory().available, _container_room()))

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        return (torch.float32, "the default on the CPU") if asked is None else (asked, "as asked")
