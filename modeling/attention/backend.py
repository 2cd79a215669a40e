"""The contract that every attention backend meets."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, Generic

import torch
from typing_extensions import TypeVar

from modeling.attention.batch import ForwardBatch
from modeling.attention.spec import Spec
from modeling.attention.state import LayerState, StatePart

SpecT = TypeVar("SpecT", bound=Spec, default=Any)


class Capture(IntEnum):
    """The steps that a backend can run inside a captured graph."""

    NEVER = 0
    DECODE = 1
    ALWAYS = 2


class Backend(ABC, Generic[SpecT]):
    """Stores a layer's new tokens and computes its output. It sees specs and tensors, never a model or the runtime.

    `attention_options` are the keyword arguments of the constructor.
    """

    @abstractmethod
    def unsupported(self, spec: SpecT, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Every reason why this backend cannot run `spec` exactly as written. Empty if it can."""

    @abstractmethod
    def plan(self, spec: SpecT, batch: ForwardBatch, into: Any = None) -> Any:
        """The work that all layers of `spec` share in this step, done without waiting for the device.

        `into` is the plan of a captured graph, to be refilled and returned; `Plan.place` does that.
        """

    @abstractmethod
    def run(self, spec: SpecT, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        """One layer: rotate, store the new tokens in `state`, and return the output. `inputs` stay unchanged."""

    def extra_state(self, spec: SpecT) -> tuple[StatePart, ...]:
        """Parts that this backend keeps beside those of the spec. They count when the pool is sized."""
        return ()

    def page_size(self, spec: SpecT) -> int:
        """The number of tokens in a page must be a multiple of this."""
        return 1

    def capture(self, spec: SpecT) -> Capture:
        return Capture.NEVER

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        """Called once before the first step, with the spec of every layer of the model, in order."""
