"""Qwen Sparse Attention (QSA): GQA over the groups of tokens that an indexer selects by their averaged keys."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import torch

from modeling import checks
from modeling.attention.spec import Traits
from modeling.attention.specs.dense import AttentionInputs
from modeling.attention.specs.indexed import IndexerSpec
from modeling.attention.specs.variants import DenseWrapperSpec
from modeling.attention.state import OnePer, StatePart
from modeling.errors import ModelingError
from modeling.kernels.reference.index_keys import IndexInputs


@dataclass(frozen=True)
class QSASpec(DenseWrapperSpec):
    """Tokens form groups of `ratio`. A query sees the complete groups that `indexer` selects, and its own open one.

    A group's index key is the mean of its tokens', normalised, with the RoPE position of its first token. The
    indexer's heads all have a weight of 1.
    """

    kind: ClassVar[str] = "qsa"

    indexer: IndexerSpec
    ratio: int

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("The number of tokens in an indexer's group", self.ratio, least=1)
        if self.dense.window or self.dense.alibi or self.dense.bidirectional:
            raise ModelingError("QSA is not implemented with a sliding window, ALiBi or bidirectional blocks.")

    @property
    def budget(self) -> int:
        """The tokens in a query's selected groups. In a sequence of no more, every query sees all earlier tokens."""
        return self.indexer.top_k * self.ratio

    @property
    def page_size(self) -> int:
        return self.ratio

    @property
    def max_length(self) -> int:
        return min(self.dense.max_length or self.indexer.context, self.indexer.context)

    @property
    def traits(self) -> Traits:
        return super().traits._replace(has_indexer=True)

    def state(self) -> tuple[StatePart, ...]:
        """Each token's own index key is kept too, so that a request can be cut back into the middle of a group."""
        token_keys = StatePart("token_index_keys", (self.indexer.size,))
        group_keys = replace(token_keys, name="index_keys", lifetime=OnePer(self.ratio))
        return (
            *self.dense.state(),
            token_keys,
            group_keys,
            StatePart("index_positions", (3,), OnePer(self.ratio), torch.int32),
        )

    def describe(self) -> str:
        return f"{self.dense.describe()}, over groups of {self.ratio} tokens: {self.indexer.describe()}"


class QSAInputs(NamedTuple):
    """What a backend gets for a `QSASpec`. It returns [tokens, heads, value size]."""

    attention: AttentionInputs
    indexer: IndexInputs
