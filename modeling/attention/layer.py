"""The layers through which a model reaches its KV cache and other state."""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import nn

from modeling.attention.backend import Backend
from modeling.attention.batch import ForwardBatch
from modeling.attention.host_batches import HostBatches
from modeling.attention.spec import Spec
from modeling.attention.specs.dense import AttentionInputs, AttentionSpec, UnnormedInputs, in_heads
from modeling.attention.state import LayerState
from modeling.errors import ModelingError
from modeling.kernels.reference.qkv_norm import QKNorm

SpecT = TypeVar("SpecT", bound=Spec, covariant=True)


@dataclass(frozen=True, eq=False)
class Binding:
    """A backend, and the spec that it runs for a group of like layers."""

    backend: Backend
    spec: Spec

    @property
    def page_size(self) -> int:
        """The number of tokens in a page must be a multiple of this."""
        return math.lcm(self.spec.page_size, self.backend.page_size(self.spec))

    def plan(self, batch: ForwardBatch) -> Any:
        if self not in batch.plans:
            limit = self.spec.max_length and self.backend.context_length(self.spec, sys.maxsize)
            if limit and batch.kv_lens_host.max(initial=0) > limit:
                raise ModelingError(f"This model's rotary scaling is implemented for up to {limit} tokens.")
            has_images = batch.images.rope_positions is not None or batch.images.blocks_host is not None
            if has_images and (reasons := self.backend.unsupported_images(self.spec)):
                raise ModelingError(f"The batch has images, but its backend refuses: {', and '.join(reasons)}.")
            batch.plans[self] = self.backend.plan(self.spec, batch)
        return batch.plans[self]


class StatefulLayer(nn.Module, Generic[SpecT]):
    """A layer with a KV cache or recurrent state. Its backend and its storage are bound from outside."""

    def __init__(self, spec: SpecT) -> None:
        super().__init__()
        self.spec = spec
        self.binding: Binding | None = None
        self.state = LayerState(0, {})
        self.host_batches: HostBatches | None = None
        """Checks the batches of a host engine. `attach_state` sets it."""
        self.kv_quantiser: nn.Module | None = None
        """Rounds keys and values on their way to the backend, where a quantised checkpoint declares that."""

    def run(self, inputs: Any, batch: ForwardBatch) -> torch.Tensor:
        if self.kv_quantiser:
            return self.kv_quantiser(self._run_backend, inputs, batch)
        return self._run_backend(inputs, batch)

    def _run_backend(self, inputs: Any, batch: ForwardBatch) -> torch.Tensor:
        if self.binding is None:
            raise ModelingError("This layer has no backend: load its model with from_pretrained or load_model.")
        if self.state.page_size not in (None, batch.table.page_size):
            raise ModelingError(f"The batch has pages of {batch.table.page_size}, the cache of {self.state.page_size}.")
        if self.host_batches:
            self.host_batches.check(batch)
        backend, spec, plan = self.binding.backend, self.binding.spec, self.binding.plan(batch)
        if self in batch.unsettled:
            if backend.commits_later(spec):
                output, batch.unsettled[self] = backend.run_uncommitted(spec, inputs, self.state, plan)
                return output
            batch.unsettled[self] = inputs
        return backend.run(spec, inputs, self.state, plan)

    def extra_repr(self) -> str:
        return self.spec.describe()


def stateful_layers(model: nn.Module) -> Iterable[StatefulLayer[Spec]]:
    return (module for module in model.modules() if isinstance(module, StatefulLayer))


class RadixAttention(StatefulLayer[AttentionSpec]):
    """Causal attention over all of a request's tokens so far. It owns RoPE and the KV cache write."""

    def __init__(self, spec: AttentionSpec) -> None:
        super().__init__(spec)
        self.sinks = nn.Parameter(torch.empty(spec.heads), requires_grad=False) if spec.sinks else None

    def forward(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, batch: ForwardBatch) -> torch.Tensor:
        """q, k and v are [tokens, heads * size] or [tokens, heads, size]. Returns [tokens, heads * value size]."""
        return self.run(AttentionInputs(*in_heads(self.spec, q, k, v)[:3], self.sinks), batch).flatten(1)

    @property
    def fuses_qk_norm(self) -> bool:
        """Whether `with_qk_norm` can be called."""
        binding = self.binding
        return binding is not None and not self.kv_quantiser and binding.backend.fuses_qk_norm(binding.spec)

    def with_qk_norm(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, norm: QKNorm, batch: ForwardBatch
    ) -> torch.Tensor:
        """As `forward`, with `norm` applied to q and k first."""
        return self.run(UnnormedInputs(*in_heads(self.spec, q, k, v)[:3], self.sinks, norm), batch).flatten(1)
