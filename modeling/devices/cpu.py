"""The host processor."""

import functools
import math
import os
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from modeling.devices.base import Device, T
from modeling.interrupts import interruptible
from modeling.kernels.availability import cpu_kernels_problem

_CGROUP = Path("/sys/fs/cgroup")


def _cgroup_free_bytes() -> float:
    """The bytes left under this process's control group, not counting file cache."""
    for folder, limit, used in ((_CGROUP, "memory.max", "anon"), (_CGROUP / "memory", "memory.limit_in_bytes", "rss")):
        with suppress(OSError, ValueError, KeyError):
            usage = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return int((folder / limit).read_text()) - int(usage[used])
    return float("inf")


def _ulimit_free_bytes() -> float:
    """The bytes left under `ulimit -v` and `-d`, which count the KV pool from the start, filled or not."""
    if not hasattr(process := psutil.Process(), "rlimit"):
        return float("inf")
    used = process.memory_info()
    limits = ((process.rlimit(psutil.RLIMIT_AS)[0], used.vms), (process.rlimit(psutil.RLIMIT_DATA)[0], used.data))
    return min((max(limit - taken, 0) for limit, taken in limits if limit >= 0), default=float("inf"))


def _cgroup_cores() -> float:
    """The cores' worth of time that this process's control group may use, as under `docker run --cpus`."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((_CGROUP / file).read_text() for file in files).split())
            return quota / period if quota > 0 else math.inf
    return math.inf


@functools.cache
def _follow_cpu_quota() -> None:
    """torch counts the cores that the process may run on, but threads beyond a quota spend it on waiting."""
    if "OMP_NUM_THREADS" not in os.environ and (cores := _cgroup_cores()) < torch.get_num_threads():
        torch.set_num_threads(max(int(cores), 1))


class Cpu(Device):
    type = "cpu"
    backends = ("cpu", "torch")
    graphs, pads_graphs, graph_backends = True, False, ("cpu",)
    step_tokens = 1024  # Larger activations leave the caches, and the allocator maps fresh pages for each.

    def __init__(self, index: int | None = None) -> None:
        super().__init__(None)
        self._recorded: deque[Any] = deque()
        _follow_cpu_quota()

    @classmethod
    def missing(cls) -> None:
        return None

    def free_memory(self) -> int:
        return int(min(psutil.virtual_memory().available, _cgroup_free_bytes(), _ulimit_free_bytes()))

    @property
    def kernels(self) -> str:
        return "reference" if cpu_kernels_problem() else "cpu"

    def capture(self, work: Callable[[], T]) -> Callable[[], T]:
        from modeling.kernels.cpu.graphs import Graph

        return Graph(interruptible(work), self._recorded)

    def choose_dtype(self, asked: torch.dtype | None, stored: torch.dtype) -> tuple[torch.dtype, str]:
        return (torch.float32, "the default on the CPU") if asked is None else (asked, "as asked")
