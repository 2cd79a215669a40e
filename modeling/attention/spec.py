"""Frozen descriptions of what a stateful layer computes. Layers with equal specs share a backend and a plan."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch

from modeling.attention.state import StatePart
from modeling.kernels.reference.rotary import apply_rope, cos_sin

if TYPE_CHECKING:
    from modeling.attention.specs.dense import AttentionSpec


@dataclass(frozen=True)
class RotarySpec:
    """RoPE: rotates channel pair i of a head by position * frequencies[i].

    The pairs lie in the `width` channels from `offset` on: (2i, 2i + 1) if `adjacent`, else (i, i + width / 2).
    Cosine and sine are multiplied by `mscale`. The frequencies hold for sequences of up to `max_length` tokens.
    With LongRoPE, every token of a longer sequence takes the `long_frequencies`, on a backend that implements that.

    With M-RoPE, pair i takes its position from axis `axes[i]` of `ImageBatch.rope_positions`, where a step has those.
    """

    frequencies: tuple[float, ...] = field(repr=False)
    adjacent: bool = False
    offset: int = 0
    mscale: float = 1.0
    max_length: int | None = None
    long_frequencies: tuple[float, ...] | None = field(default=None, repr=False)
    axes: tuple[int, ...] | None = field(default=None, repr=False)

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)

    def apply(self, x: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """x [tokens, heads, size] rotated, in plain torch, for a backend that has no RoPE kernel of its own."""
        frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=x.device)
        return apply_rope(x, cos_sin(positions, frequencies, self.mscale, self.adjacent, self.offset))


class Traits(NamedTuple):
    """What the engine and the loader must know of a layer, whatever its kind."""

    rotary: RotarySpec | None = None
    window: int | None = None
    """The size of its sliding window."""
    cache_dtype: torch.dtype | None = None
    bidirectional: bool = False
    """Whether the tokens of an image see each other both ways."""
    invariant: bool = False
    """Whether a token's result must have the same bits in any batch."""
    has_indexer: bool = False


class Spec(ABC):
    """The base of every kind of stateful layer. Subclasses are frozen dataclasses."""

    kind: ClassVar[str]

    @abstractmethod
    def state(self) -> tuple[StatePart, ...]:
        """The parts that the layer keeps between steps."""

    @abstractmethod
    def describe(self) -> str:
        """One line for `explain`."""

    @property
    def page_size(self) -> int:
        """The number of tokens in a page must be a multiple of this."""
        return 1

    @property
    def max_length(self) -> int | None:
        """The longest sequence for which the layer is right, if there is one."""
        return rotary.max_length if (rotary := self.traits.rotary) else None

    @property
    def traits(self) -> Traits:
        return Traits()

    @property
    def image_features(self) -> tuple[str, ...]:
        """What the layer does differently in requests with images."""
        return ()

    def as_dense(self) -> "AttentionSpec | None":
        """The ordinary attention, with a key and a value per head, that gives the same results, if there is one."""
        return None
