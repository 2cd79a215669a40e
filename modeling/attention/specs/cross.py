"""Cross-attention: queries from the text, and keys and values from the tiles of its images."""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

from torch import Tensor

from modeling.attention.batch import ForwardBatch
from modeling.attention.layer import StatefulLayer
from modeling.attention.specs.variants import DenseWrapperSpec
from modeling.attention.state import PerImage, StatePart
from modeling.errors import ModelingError


@dataclass(frozen=True)
class CrossAttentionSpec(DenseWrapperSpec):
    """A query sees all `tile_tokens` keys of each tile that `ImageBatch.encoder` gives it. With none, its output is 0.

    An image has `tiles` of them. Their keys and values are computed once, however many requests have the image.
    """

    kind: ClassVar[str] = "cross"

    tiles: int
    tile_tokens: int

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dense.rotary or self.dense.window or self.dense.alibi:
            raise ModelingError("Cross-attention has no positions, and so no RoPE, window or ALiBi.")

    def state(self) -> tuple[StatePart, ...]:
        parts = self.dense.state()
        return tuple(replace(p, shape=(self.tile_tokens, *p.shape), lifetime=PerImage(self.tiles)) for p in parts)

    def describe(self) -> str:
        heads = self.dense.describe().replace("dense ", "cross-")
        return f"{heads}, over {self.tiles} tiles of {self.tile_tokens} tokens"


class CrossAttentionInputs(NamedTuple):
    """What a backend gets for a `CrossAttentionSpec`. All are [tokens, heads, size]."""

    q: Tensor
    k: Tensor | None
    """For the tokens of `EncoderBatch.new_pages`, if the step has any. They are stored before anything is read."""
    v: Tensor | None


class CrossAttention(StatefulLayer[CrossAttentionSpec]):
    """The sibling of `RadixAttention` for a `CrossAttentionSpec`. It runs only in steps with an `EncoderBatch`."""

    def forward(self, q: Tensor, k: Tensor | None, v: Tensor | None, batch: ForwardBatch) -> Tensor:
        return self.run(CrossAttentionInputs(q, k, v), batch).flatten(1)
