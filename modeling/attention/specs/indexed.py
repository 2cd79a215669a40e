"""Indexed attention (DeepSeek Sparse Attention, DSA): a small indexer selects the top-k entries for each query."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from modeling import checks
from modeling.attention.spec import RotarySpec, Spec
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.attention.state import LastTokens, OnePer, StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class IndexerSpec:
    """score(query, entry) = sum over heads of weight * relu(q . key), with one key of `size` channels for each entry.

    All attention heads share a query's `top_k` best entries. Ties go to the earliest entry. `context` is the longest
    sequence, which bounds the room for a query's scores.
    """

    heads: int
    size: int
    top_k: int
    rotary: RotarySpec
    context: int

    def __post_init__(self) -> None:
        for name in ("heads", "size", "top_k", "context"):
            checks.integer(f"An indexer's {name}", getattr(self, name), least=1)
        if self.rotary.offset < 0 or self.rotary.offset + self.rotary.width > self.size:
            raise ModelingError(f"{self.rotary.width} rotary channels do not fit in an indexer head of {self.size}.")

    def describe(self) -> str:
        return f"the best {self.top_k} by an indexer with {self.heads} heads of {self.size}"


class IndexQueries(NamedTuple):
    q: Tensor
    """[tokens, heads, size], not yet rotated."""
    weights: Tensor
    """[tokens, heads]"""


@dataclass(frozen=True)
class IndexedSpec(Spec):
    """MLA over the tokens that an indexer selects. A token need not select itself."""

    kind: ClassVar[str] = "indexed"

    latent: LatentSpec
    indexer: IndexerSpec

    @property
    def max_length(self) -> int:
        return min(self.latent.max_length or self.indexer.context, self.indexer.context)

    def state(self) -> tuple[StatePart, ...]:
        return (*self.latent.state(), StatePart("index_keys", (self.indexer.size,)))

    def describe(self) -> str:
        return f"{self.latent.describe()}, over {self.indexer.describe()}"


@dataclass(frozen=True)
class ReusedIndexSpec(IndexedSpec):
    """MLA over the tokens that an earlier layer's `indexer` has selected in this step. It keeps no index keys."""

    kind: ClassVar[str] = "reused_index"

    def state(self) -> tuple[StatePart, ...]:
        return self.latent.state()

    def describe(self) -> str:
        return f"{self.latent.describe()}, over an earlier layer's best {self.indexer.top_k}"


@dataclass(frozen=True)
class PooledIndexSpec(IndexedSpec):
    """Tokens form groups of `ratio`. A query sees the complete groups that `indexer` selects, and its own open one.

    A group's index key is sum(softmax(gates + bias) * keys) over its tokens, with a softmax for each channel.
    """

    kind: ClassVar[str] = "pooled_index"

    ratio: int

    def __post_init__(self) -> None:
        checks.integer("The number of tokens in an indexer's group", self.ratio, least=1)
        if self.indexer.rotary.width:
            raise ModelingError("An indexer over pooled keys is not implemented with RoPE.")

    @property
    def page_size(self) -> int:
        return self.ratio

    def state(self) -> tuple[StatePart, ...]:
        """The last tokens' own [key | gate] are kept, so that a request can be cut back into the middle of a group."""
        members = StatePart("index_members", (2 * self.indexer.size,), LastTokens(self.ratio))
        return (*self.latent.state(), StatePart("index_keys", (self.indexer.size,), OnePer(self.ratio)), members)

    def describe(self) -> str:
        return f"{self.latent.describe()}, over groups of {self.ratio} tokens: {self.indexer.describe()}"


class Selection:
    """Where an indexed layer leaves its top-k selection for the layers that reuse it, in its backend's own form."""

    entries: Any = None


class ReusedIndexInputs(NamedTuple):
    """What a backend gets for a `ReusedIndexSpec`."""

    latent: LatentInputs
    selection: Selection


class IndexPooling(NamedTuple):
    gates: Tensor
    """[tokens, size]"""
    bias: Tensor
    """[ratio, size], by a token's place in its group."""


class IndexedInputs(NamedTuple):
    """What a backend gets for an `IndexedSpec`. It returns [tokens, heads, value size]."""

    latent: LatentInputs
    index_queries: IndexQueries
    index_key: Tensor
    """[tokens, size], not yet rotated."""
    selection: Selection | None = None
    pooling: IndexPooling | None = None
    """For a `PooledIndexSpec`."""
