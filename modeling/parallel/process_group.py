"""A process group and its collectives."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from modeling.errors import ModelingError

T = TypeVar("T")

MESSAGE_NUMBERS = 4


class RankLost(ModelingError):
    """A rank has lost its connections. Nothing that needs the process group can run after this."""


class Ranks:
    """A process group. Host values travel by gloo, so that agreeing never waits for the GPU. One rank sends nothing.

    Every exchange between hosts opens with a message of fixed size that names its topic. Ranks that are at different
    points of their scripts therefore get an error, not each other's bytes.
    """

    def __init__(self, rank: int = 0, size: int = 1, hosts: Any = None, devices: Any = None) -> None:
        self.rank, self.size = rank, size
        self._groups = {"hosts": hosts, "devices": devices}
        self.lost = False

    @classmethod
    def of(cls, group: Any) -> "Ranks":
        """Wrap a host engine's group, which carries only the layers' all-reduces and is never closed from here."""
        if not isinstance(group, dist.ProcessGroup):
            raise ModelingError(f"process_group must be a torch.distributed group that holds this rank, not {group!r}.")

        def all_reduce(tensor: Tensor) -> Tensor:
            dist.all_reduce(tensor, group=group)
            return tensor

        return HostRanks(group.rank(), group.size(), all_reduce)

    def capturable(self, device: torch.device) -> bool:
        """Whether a CUDA graph can hold the collectives. gloo takes a GPU's tensors through the host."""
        group = self._groups.get("devices")
        return group is None or device.type == "cpu" or dist.get_backend(group) != "gloo"

    def exchange(self, label: str, *numbers: int) -> list[list[int]]:
        """The `numbers` of each rank."""
        if self.size == 1:
            return [list(numbers)]
        message = torch.tensor(
            [zlib.crc32(label.encode()), *numbers, *[0] * (MESSAGE_NUMBERS - len(numbers))], device="cpu"
        )
        received = [torch.empty_like(message) for _ in range(self.size)]
        self._call(dist.all_gather, "hosts", received, message)
        messages = [tensor.tolist() for tensor in received]
        if out_of_step := [rank for rank, (checksum, *_) in enumerate(messages) if checksum != messages[self.rank][0]]:
            raise ModelingError(
                f"Rank {self.rank} is at {label}, but rank {out_of_step[0]} is not. Every rank must make the same "
                "calls."
            )
        return [values[: len(numbers)] for _, *values in messages]

    def gather(self, label: str, value: T) -> list[T]:
        """The `value` of each rank. It is pickled."""
        values = [value] * self.size
        if self.size > 1:
            self.exchange(label)
            self._call(dist.all_gather_object, "hosts", values, value)
        return values

    @contextmanager
    def fail_together(self, label: str) -> Iterator[None]:
        """A block that fails on every rank if it fails on one."""
        try:
            yield
        except Exception as error:
            with suppress(ModelingError):
                self.gather(label, str(error))
            raise
        for rank, problem in enumerate(self.gather(label, None)):
            if problem is not None:
                raise ModelingError(f"On rank {rank}: {problem}")

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place."""
        self._call(dist.all_reduce, "devices", tensor)
        return tensor

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite `tensor` with that of the first rank."""
        self._call(dist.broadcast, "devices", tensor, group_src=0)
        return tensor

    def all_to_all(self, rows: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Send `sent[r]` of the rows, in order, to each rank r. Returns the `received[r]` rows that each one sends."""
        out = rows.new_empty(sum(received), *rows.shape[1:])
        self._call(dist.all_to_all_single, "devices", out, rows, list(received), list(sent))
        return out

    def leave(self) -> None:
        """Close the connections, so that ranks which wait for this one get an error."""
        self.lost = True
        while self._groups:
            with suppress(RuntimeError, ValueError, AssertionError):
                if (group := self._groups.popitem()[1]) is not None:
                    (dist.destroy_process_group if dist.get_backend(group) == "gloo" else type(group).abort)(group)

    def _call(self, collective: Any, group: str, *arguments: Any, **options: Any) -> None:
        if self.lost:
            raise RankLost(f"Rank {self.rank} is no longer connected to the other ranks. Start the run again.")
        try:
            collective(*arguments, group=self._groups[group], **options)
            return
        except RuntimeError as error:
            cause = str(error).strip().partition("\n")[0]  # Its traceback would keep the connections open.
        self.leave()
        raise RankLost(f"Rank {self.rank} lost contact with another rank, which has died or failed: {cause}")


class HostRanks(Ranks):
    """The ranks of a host engine. Its `all_reduce` may return a new tensor."""

    def __init__(self, rank: int, size: int, all_reduce: Callable[[Tensor], Tensor]) -> None:
        super().__init__(rank, size)
        self._all_reduce = all_reduce

    def all_reduce(self, tensor: Tensor) -> Tensor:
        return self._all_reduce(tensor)


ALONE = Ranks()
