"""The contract that every attention backend meets."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from functools import cached_property
from typing import Any, ClassVar, Generic, NamedTuple, TypeAlias

import torch
from typing_extensions import TypeVar

from modeling.arrays import Array, upload
from modeling.attention.batch import ForwardBatch
from modeling.attention.spec import Spec
from modeling.attention.state import LayerState, StatePart

SpecT = TypeVar("SpecT", bound=Spec, default=Any)
MAX_DRAFTS = 16
"""The most draft tokens that a step verifies for one request."""
Commit: TypeAlias = Callable[[torch.Tensor], None]
"""Moves a layer's recurrent state on by the first `accepted[i]` tokens of request i. They are int32, on the device."""


class Capture(IntEnum):
    """The steps that a backend can run inside a CUDA graph."""

    NEVER = 0
    DECODE = 1
    VERIFY = 2
    """Decode steps, and those that verify drafts."""
    ALWAYS = 3


class Compaction(NamedTuple):
    """R requests that each hold N tokens, more than the budget of their `BestTokens` parts. Arrays are on the host."""

    rows: Array
    """[R]"""
    slots: Array
    """[R, N], oldest first."""
    lengths: Array
    """[R]: the tokens that each has computed. Those of a request that was never compacted are N."""


class Backend(ABC, Generic[SpecT]):
    """Stores a layer's new tokens and computes its output. A backend sees specs and tensors, never a model.

    `attention_options` are the keyword arguments of the constructor.
    """

    precise: ClassVar[bool] = False
    """Whether the backend honours `kv_cache_dtype` and `deterministic`: the `cache_dtype` and `invariant` of specs."""
    exact_options: ClassVar[Mapping[str, Any]] = {}
    """For a backend that approximates: options with which `check-backend` can hold it to exact results."""
    exact_tokens: ClassVar[int] = 128
    """The longest sequence that those options cover."""

    @abstractmethod
    def unsupported(self, spec: SpecT, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Every reason why this backend cannot run `spec` exactly as written. Empty if it can."""

    @abstractmethod
    def plan(self, spec: SpecT, batch: ForwardBatch, into: Any = None) -> Any:
        """The work that all layers of `spec` share in this step, done without waiting for the device.

        `into` is the plan of a CUDA graph, to be refilled and returned; `Plan.place` does that.
        """

    @abstractmethod
    def run(self, spec: SpecT, inputs: Any, state: LayerState, plan: Any) -> torch.Tensor:
        """One layer: apply RoPE, write the KV cache in `state`, and return the output. `inputs` stay unchanged."""

    def unsupported_images(self, spec: SpecT) -> list[str]:
        """Every reason why this backend cannot run `spec` on a batch with images. It may still run text."""
        return [f"it does not implement {feature}" for feature in spec.image_features]

    def extra_state(self, spec: SpecT) -> tuple[StatePart, ...]:
        """Parts that this backend keeps beside those of the spec. They count when the pool is sized."""
        return ()

    def state(self, spec: SpecT) -> tuple[StatePart, ...]:
        """Every part that is stored for a layer. Override this to move the spec's parts to host memory."""
        return (*spec.state(), *self.extra_state(spec))

    def reads(self, dtype: torch.dtype) -> bool:
        """Whether a pool or a host may hold a part in `dtype`, when neither the layer nor this backend asked for it."""
        return dtype.is_floating_point and dtype.itemsize > 1

    def turn_off_triton(self) -> list[str]:
        """Called first under `triton=False`. Returns the reasons why this backend cannot do without."""
        return []

    def context_length(self, spec: SpecT, trained: int) -> int:
        """The longest sequence that this backend serves for `spec`, in a model made for `trained` positions."""
        return min(trained, spec.max_length or trained)

    def approximates(self, spec: SpecT) -> bool:
        """Whether a token's result depends on its being generated, or on the later tokens of its page.

        A scheduler then cuts prompts only between pages, computes generated tokens one at a time, and shares none.
        `BestTokens` parts have a schedule of their own in place of that.
        """
        return False

    def needs_all_heads(self, spec: SpecT) -> bool:
        """Whether a result would change if tensor parallelism gave this backend only some of a layer's heads."""
        return self.approximates(spec)

    def compact(self, spec: SpecT, states: Sequence[LayerState], compaction: Compaction) -> None:
        """For `BestTokens` parts, between two steps: move the entries to keep into the last of each request's slots.

        `states` are those of all layers of `spec`. Like `plan`, this must not wait for the device.
        """
        raise NotImplementedError

    def follows_positions(self, spec: SpecT) -> bool:
        """Whether the tensors of a `verify` or `decode` batch may be up to `MAX_DRAFTS` ahead of its host lengths.

        Then a verification of drafts is queued before the host knows how many the last one accepted.
        """
        return False

    def commits_later(self, spec: SpecT) -> bool:
        """Whether `run_uncommitted` is implemented. Otherwise recurrent state is copied before drafts, and put back."""
        return False

    def run_uncommitted(self, spec: SpecT, inputs: Any, state: LayerState, plan: Any) -> tuple[torch.Tensor, Commit]:
        """As `run` for a `verify` batch, but recurrent state stays as it is until the accepted tokens are known."""
        raise NotImplementedError

    def fuses_qk_norm(self, spec: SpecT) -> bool:
        """Whether `run` also takes `UnnormedInputs`, and applies their norm in the kernel that applies RoPE."""
        return False

    def page_size(self, spec: SpecT) -> int:
        """The number of tokens in a page must be a multiple of this."""
        return 1

    def capture(self, spec: SpecT) -> Capture:
        return Capture.NEVER

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        """Called once before the first step, with the spec of every layer of the model, in order."""

    def constant(self, values: tuple[float, ...], device: torch.device) -> torch.Tensor:
        """A spec's RoPE frequencies or ALiBi slopes as a float32 tensor, which is uploaded only once."""
        if (values, device) not in self._constants:
            self._constants[values, device] = upload(torch.tensor(values, dtype=torch.float32, device="cpu"), device)
        return self._constants[values, device]

    @cached_property
    def _constants(self) -> dict[tuple[tuple[float, ...], torch.device], torch.Tensor]:
        return {}
