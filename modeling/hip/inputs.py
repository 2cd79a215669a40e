"""The inputs of HiP for one layer: its paged KV cache, its RoPE tables and how it scores."""

from typing import NamedTuple

import torch
from torch import Tensor


class Cache(NamedTuple):
    """keys, values: [pages, page size, KV heads, size], contiguous in the last axis.

    Token p of a request lies in the page `pages[start + p // page size]`, where `start` is the request's page start.
    """

    keys: Tensor
    values: Tensor
    pages: Tensor

    def slots(self, start: int | Tensor, positions: Tensor) -> Tensor:
        size = self.keys.shape[1]
        return self.pages[start + positions // size].long() * size + positions % size


class RopeTables(NamedTuple):
    """Rotary positions as tables: x at position p becomes x * cos[p] + x[partner] * sin[p].

    cos, sin: [positions, head size]; partner: [head size]. The sines of two partners have opposite signs.
    """

    cos: Tensor
    sin: Tensor
    partner: Tensor

    def apply(self, x: Tensor, positions: int | slice) -> Tensor:
        """x is [tokens, heads, size]."""
        return torch.addcmul(x * self.cos[positions, None], x[..., self.partner], self.sin[positions, None])


class Scoring(NamedTuple):
    """score = soft_cap * tanh(scale * q.k / soft_cap) + slopes[head] * (key position - query position).

    `sinks` [heads] are logits that join the softmax with no value. With `rope`, queries and keys come unrotated, and
    are rotated as if the attended tokens were the whole sequence. The tables must cover `Config.most_attended`.
    """

    scale: float
    soft_cap: float | None = None
    slopes: Tensor | None = None
    sinks: Tensor | None = None
    rope: RopeTables | None = None
