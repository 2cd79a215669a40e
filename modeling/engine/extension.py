"""The one way by which images, speculation and LongRoPE reach the scheduler and the model runner."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from torch import Tensor

from modeling.attention import ForwardBatch
from modeling.engine.request import Request
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.step import StepPlan
from modeling.errors import ModelingError


class InputKind(IntEnum):
    """What an extension adds to the inputs of one step."""

    NONE = 0
    STATIC = 1
    """Arrays whose shapes follow from the step's, so that a CUDA graph can read them."""
    DYNAMIC = 2
    """The step runs eagerly."""


class ExtensionInputs(NamedTuple):
    arrays: tuple[Any, ...]
    """Host arrays, which go to the device in the same copy as the step's other inputs."""
    add_to: Callable[[ForwardBatch, Any], ForwardBatch]
    """Takes the batch, and `arrays` as tensors."""


class RequestsFailed(ModelingError):
    """Raised by an extension in mid-step. It fails the jobs of the affected requests, whichever thread was stepping."""

    def __init__(self, message: str, affects: Callable[[Request], bool]) -> None:
        super().__init__(message)
        self.affects = affects


class EngineExtension:
    """Every method does nothing by default. The list is closed: it is no plug-in system."""

    graphs: Sequence[Any] = ()
    """The extension's `CudaGraphs`, which are dropped with the runner's."""
    scratch: Sequence[Tensor] = ()
    """Tensors that may hold anything while no request runs. Sleep releases them."""
    reads_every_token = False
    """Whether `around_forward` needs the hidden states of all tokens, not only each request's last."""

    def weights(self) -> Iterable[Tensor]:
        """Tensors that sleep keeps on the host."""
        return ()

    def prepare(self, requests: Sequence[Request]) -> None:
        """Called before `requests` are queued. It may refuse them."""

    def cache_salt(self, request: Request, salt: Hashable) -> Hashable:
        """`salt`, with all else that two requests must have in common to share a prefix."""
        return salt

    def atomic_span(self, request: Request, length: int) -> tuple[int, int] | None:
        """The first and end position of the tokens that must be computed together, if `length` would cut them."""
        return None

    def can_admit(self, request: Request) -> bool:
        return True

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        """`request` has just been given `row`."""

    def release(self, row: int, request: Request) -> None:
        """`request` has left `row`: finished, preempted or cancelled."""

    def input_kind(self, plan: StepPlan, running: RunningBatch) -> InputKind:
        return InputKind.NONE

    def step_inputs(self, plan: StepPlan, running: RunningBatch) -> ExtensionInputs:
        """Called unless `input_kind` said NONE. By now `plan` may be padded to the shape of a CUDA graph."""
        raise NotImplementedError

    def around_forward(self, forward: Callable[[], Tensor], batch: ForwardBatch) -> Tensor:
        return forward()

    def reset(self) -> None:
        """Every request has lost its row at once, after a fault or a flush."""

    def forget(self, adapter: int | None) -> None:
        """Drop what was computed with the adapter in this slot, or with None from any weights."""
