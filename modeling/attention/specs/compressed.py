"""Compressed attention (CSA and HCA): a sliding window, and one pooled KV entry for each group of earlier tokens."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from modeling import checks
from modeling.attention.spec import RotarySpec, Spec, Traits
from modeling.attention.specs.indexed import IndexerSpec, IndexQueries
from modeling.attention.state import OnePer, PerRequest, StatePart
from modeling.errors import ModelingError

PAGE_TOKENS = 256
"""A page holds whole groups at every ratio, so that one page table serves all the layers."""


@dataclass(frozen=True)
class CompressedSpec(Spec):
    """Softmax attention with sinks, in which one vector of `size` channels is the key and the value of all heads.

    Query t sees the last `window` tokens. With a `ratio` it also sees each entry e < (t + 1) // ratio, or those of them
    that `indexer` selects. Entry e pools the `span` groups of `ratio` tokens that end with group e, and has the RoPE
    position of that group's first token. Each query head is scaled to a mean square of 1, and the output gets the
    inverse RoPE of t.
    """

    kind: ClassVar[str] = "compressed"

    heads: int
    size: int
    window: int
    rotary: RotarySpec
    eps: float
    ratio: int | None = None
    span: int = 1
    indexer: IndexerSpec | None = None

    def __post_init__(self) -> None:
        for name in ("heads", "size", "window", "span", *(["ratio"] if self.indexer or self.ratio is not None else [])):
            checks.integer(f"A compressed layer's {name}", getattr(self, name), least=1)
        if self.rotary.offset < 0 or self.rotary.offset + self.rotary.width > self.size:
            raise ModelingError(f"{self.rotary.width} rotary channels do not fit in a head of {self.size}.")

    @property
    def page_size(self) -> int:
        return math.lcm(PAGE_TOKENS, self.ratio) if self.ratio else 1

    @property
    def max_length(self) -> int | None:
        limits = (self.rotary.max_length, self.indexer.context if self.indexer else None)
        return min(filter(None, limits), default=None)

    @property
    def traits(self) -> Traits:
        return Traits(self.rotary, self.window, has_indexer=self.indexer is not None)

    def state(self) -> tuple[StatePart, ...]:
        """The window is a ring, with token t at t % window. An open entry is an online softmax: max, sum and output."""
        parts = [StatePart("window", (self.window, self.size), PerRequest())]
        for name, size in {"entries": self.size, **({"index_keys": self.indexer.size} if self.indexer else {})}.items():
            if self.ratio:
                parts.append(StatePart(name, (size,), OnePer(self.ratio)))
                parts.append(StatePart(f"open_{name}", (self.span, 3, size), PerRequest(), torch.float32))
        return tuple(parts)

    def describe(self) -> str:
        features = [f"compressed attention, {self.heads} heads on one vector of {self.size}, window {self.window}"]
        if self.ratio:
            features.append(f"one entry for {self.ratio} tokens")
        if self.indexer:
            features.append(self.indexer.describe())
        return ", ".join(features)


class Pooling(NamedTuple):
    """An entry is norm(sum(softmax(gates + bias) * values)), with a softmax over its tokens for each channel.

    A token has `span` sets of channels: the first for the last entry that pools it, and the last for its own group's.
    """

    values: Tensor
    """[tokens, span * size]"""
    gates: Tensor
    """[tokens, span * size]"""
    bias: Tensor
    """[ratio, span * size], by a token's place in its group."""
    norm: Tensor
    """[size]: the weight of the RMSNorm."""


class CompressedInputs(NamedTuple):
    """What a backend gets for a `CompressedSpec`. Nothing is normalised or rotated yet. It returns the shape of `q`."""

    q: Tensor
    """[tokens, heads, size]"""
    kv: Tensor
    """[tokens, size]"""
    kv_norm: Tensor
    """[size]: the weight of the RMSNorm of `kv`."""
    sinks: Tensor
    """[heads]"""
    entries: Pooling | None = None
    index_keys: Pooling | None = None
    index_queries: IndexQueries | None = None
