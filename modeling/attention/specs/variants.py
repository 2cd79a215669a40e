"""Variants of dense attention: over the keys of the current chunk, or over those of another layer.

Each is a kind of its own, so a backend that was written for `AttentionSpec` refuses it.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from modeling import checks
from modeling.attention.batch import ForwardBatch
from modeling.attention.layer import RadixAttention, StatefulLayer
from modeling.attention.spec import Spec, Traits
from modeling.attention.specs.dense import AttentionSpec, in_heads
from modeling.attention.state import LastTokens, LayerState, StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class DenseWrapperSpec(Spec):
    """The base of specs whose heads, scores, RoPE and precision are those of the dense attention `dense`."""

    dense: AttentionSpec

    def __post_init__(self) -> None:
        if self.dense.sinks:
            raise ModelingError(f"Sinks are not implemented for {self.kind} layers.")

    @property
    def max_length(self) -> int | None:
        return self.dense.max_length

    @property
    def image_features(self) -> tuple[str, ...]:
        return self.dense.image_features

    @property
    def traits(self) -> Traits:
        return Traits(cache_dtype=self.dense.cache_dtype, invariant=self.dense.invariant)


@dataclass(frozen=True)
class ChunkedSpec(DenseWrapperSpec):
    """Llama 4's chunked attention: a query sees the keys from the last multiple of `chunk` on.

    Scores depend only on distances, so RoPE counts positions from the start of the chunk. It takes `AttentionInputs`.
    """

    kind: ClassVar[str] = "chunked"

    chunk: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("The size of an attention chunk", self.chunk, least=1)
        if self.dense.window:
            raise ModelingError("Attention cannot have both chunks and a sliding window.")

    def state(self) -> tuple[StatePart, ...]:
        return tuple(replace(part, lifetime=LastTokens(self.chunk)) for part in self.dense.state())

    def describe(self) -> str:
        return f"{self.dense.describe()}, in chunks of {self.chunk}"


@dataclass(frozen=True)
class SharedKVSpec(DenseWrapperSpec):
    """Attention over an earlier layer's KV cache, which has the keys and values of `dense`. It stores nothing."""

    kind: ClassVar[str] = "shared_kv"

    def state(self) -> tuple[StatePart, ...]:
        return ()

    def describe(self) -> str:
        return f"{self.dense.describe()}, on an earlier layer's KV cache"


class SharedKVInputs(NamedTuple):
    """What a backend gets for a `SharedKVSpec`."""

    q: Tensor
    """[tokens, heads, size], not yet rotated."""
    cache: LayerState
    """The earlier layer's KV cache, which already holds this step's tokens."""


class ChunkedAttention(StatefulLayer[ChunkedSpec]):
    """The sibling of `RadixAttention` for a `ChunkedSpec`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        return self.run(in_heads(self.spec.dense, q, k, v), batch).flatten(1)


class SharedKVAttention(StatefulLayer[SharedKVSpec]):
    """Attends to the keys and values of `source`, which must run earlier in each step."""

    source: RadixAttention

    def __init__(self, source: RadixAttention, spec: AttentionSpec | None = None) -> None:
        """A `spec` may have other query heads than that of `source`, or a shorter window."""
        super().__init__(SharedKVSpec(spec or source.spec))
        vars(self)["source"] = source  # Not as a submodule: it belongs to another block.

    def forward(self, q: Tensor, batch: ForwardBatch) -> Tensor:
        q = q.reshape(len(q), self.spec.dense.heads, -1)
        return self.run(SharedKVInputs(q, self.source.state), batch).flatten(1)
