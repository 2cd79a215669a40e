"""The attention of a block drafter: a block of queries over a cached context, and over the block itself."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from torch import Tensor

from modeling.attention.batch import ForwardBatch
from modeling.attention.layer import StatefulLayer
from modeling.attention.specs.dense import in_heads
from modeling.attention.specs.variants import DenseWrapperSpec
from modeling.attention.state import StatePart


@dataclass(frozen=True)
class BlockSpec(DenseWrapperSpec):
    """In a `verify` batch, each request's `size` tokens are a block. Any other batch only adds context.

    Unless `causal`, a token also sees the later tokens of its block. If `anchored`, all tokens of a block have the
    sliding window of the first.
    """

    kind: ClassVar[str] = "block"

    size: int
    causal: bool = False
    anchored: bool = False

    def state(self) -> tuple[StatePart, ...]:
        return self.dense.state()

    def describe(self) -> str:
        return f"{self.dense.describe()}, in {'causal ' * self.causal}blocks of {self.size}"


class ContextInputs(NamedTuple):
    """What a backend gets for a `BlockSpec` in place of `AttentionInputs`, to store without attending."""

    k: Tensor
    v: Tensor


class BlockAttention(StatefulLayer[BlockSpec]):
    """The sibling of `RadixAttention` for a `BlockSpec`."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        return self.run(in_heads(self.spec.dense, q, k, v), batch).flatten(1)

    def store(self, k: Tensor, v: Tensor, batch: ForwardBatch) -> None:
        """k and v are [tokens, KV heads, size]."""
        self.run(ContextInputs(k, v), batch)
