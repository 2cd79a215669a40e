"""Joins the processes that `torchrun` started, and gives each its GPU and its group."""

import atexit
import functools
import os
from collections.abc import Mapping
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from modeling import registry
from modeling.cache.layout import format_bytes
from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import ALONE, Ranks

T = TypeVar("T")
BALANCE = 0.9
"""The least share of the best-off rank's free memory that every rank must have before loading."""
LATE_RANK = timedelta(hours=6)
"""How long ranks wait for one that is alive but late, as in a long download, unless the script's group waits longer."""


class World(NamedTuple):
    all_ranks: Ranks = ALONE
    model: Ranks = ALONE
    """The neighbouring ranks that hold one copy of the weights between them."""
    tensor_parallel: bool = False
    """Whether those ranks all run the same requests, which under expert parallelism they do not."""

    @property
    def dp_rank_and_size(self) -> tuple[int, int]:
        """This rank's data-parallel rank, and the number of engines that take separate requests."""
        return self.all_ranks.rank // self.tp_group.size, self.all_ranks.size // self.tp_group.size

    @property
    def tp_group(self) -> Ranks:
        """The ranks that run this one's requests, and whose pools must therefore be alike."""
        return self.model if self.tensor_parallel else ALONE

    def agreed(self, value: T) -> T:
        """The first tensor-parallel rank's `value`, for a decision that depends on a clock or a random generator."""
        return self.tp_group.gather("a decision", value)[0]


def launched() -> tuple[int, int]:
    """This process's rank and the number of processes, whether or not they have been joined."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    try:
        return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    except ValueError as error:
        raise ModelingError(f"The environment's RANK and WORLD_SIZE must be numbers: {error}.") from error


def with_spare_ranks(options: Mapping[str, Any]) -> dict[str, Any]:
    """Load options for a command. Under torchrun, the ranks that one copy of the model does not need hold more."""
    ranks_per_copy = max(options.get("tensor_parallel", 1) * options.get("expert_parallel", 1), 1)
    copies = launched()[1] // ranks_per_copy if "TORCHELASTIC_RUN_ID" in os.environ else 1
    return {"data_parallel": copies, **options} if copies > 1 else dict(options)


def with_local_device(options: LoadOptions) -> LoadOptions:
    """With the device's index taken from the rank's number on its machine, unless one is given."""
    if options.processes == 1 or ":" in options.device or "LOCAL_RANK" not in os.environ:
        return options
    if not (device := registry.find_device(options.device)[0]).numbered:
        return options
    name = device.type if options.device == "auto" else options.device
    return options.replace(device=f"{name}:{os.environ['LOCAL_RANK']}")


def join(options: LoadOptions) -> World:
    """Starts the process group if there is none. All ranks must call it."""
    if options.processes == 1:
        return World()
    size = launched()[1]
    width = options.ranks_per_copy
    if size != options.processes:
        asked = ", ".join(f"{name}={count}" for name, count in options.parallel.items())
        advice = f"Start the script with `torchrun --nproc-per-node {options.processes}`"
        advice += f", or pass data_parallel={size // width}." if size > 1 and size % width == 0 else "."
        raise ModelingError(f"{asked} needs {options.processes} processes, but this run has {size}. {advice}")
    device = registry.find_device(with_local_device(options).device)[0]
    with device.active():
        if not dist.is_initialized():
            _start(device)
        all_ranks, model = _split(dist.group.WORLD, size, None), _split(dist.group.WORLD, width, device.torch)
    return World(all_ranks, model, options.tensor_parallel > 1)


def _start(device: Device) -> None:
    try:
        dist.init_process_group(device.collectives)
    except (RuntimeError, ValueError, AssertionError) as error:
        raise ModelingError(f"The {device.collectives} process group cannot be started: {error}") from error
    if device.collectives == "gloo":  # NCCL's would wait for every CUDA graph that holds one of its collectives.
        atexit.register(_stop)


def _stop() -> None:
    _split.cache_clear()
    if dist.is_initialized():
        dist.destroy_process_group()


@functools.cache
def _split(world: object, width: int, device: torch.device | None) -> Ranks:
    """This rank's run of `width` neighbours, in groups that carry nothing of the script's. `world` is only a key."""
    if width == 1:
        return ALONE
    group: Any = dist.group.WORLD
    timeout = max(LATE_RANK, *(group._get_backend(kind).options._timeout for kind in group._device_types))
    hosts, rank = dist.new_subgroups(width, backend="gloo", timeout=timeout)[0], dist.get_rank() % width
    if device is None:
        return Ranks(rank, width, hosts)
    ranks = Ranks(rank, width, hosts, dist.new_subgroups(width, backend="gloo" if device.type == "cpu" else None)[0])
    ranks.all_reduce(torch.zeros(1, device=device))  # The library takes its buffers now, before memory is measured.
    return ranks


def check_alike(ranks: Ranks, description: str) -> None:
    """Ranks that hold parts of different models, or run them differently, would exchange nonsense or wait for ever."""
    for rank, other in enumerate(described := ranks.gather("loading", description)):
        if other != described[0]:
            raise ModelingError(f"Rank 0 is loading {described[0]}, but rank {rank} is loading {other}.")


def check_balance(ranks: Ranks, device: Device) -> None:
    """Every rank's pool is as small as the smallest, so a GPU that something else has filled wastes the others."""
    if ranks.size == 1:
        return
    free = [free_bytes for (free_bytes,) in ranks.exchange("loading", device.free_memory())]
    if min(free) < BALANCE * max(free):
        raise ModelingError(
            f"The ranks' memory is unbalanced: rank {free.index(min(free))} has {format_bytes(min(free))} free, and "
            f"rank {free.index(max(free))} has {format_bytes(max(free))}. Is another process using one of the GPUs?"
        )


def least_free_memory(ranks: Ranks, device: Device) -> int:
    return min(free_bytes for (free_bytes,) in ranks.exchange("sizing the cache", device.free_memory()))
