"""What the probes put in place of attention, and how they compare results."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from modeling.attention import AttentionSpec
from modeling.fallback import stand_ins
from modeling.fallback.interface import Call, Handler

TOLERANCE = 2e-4
Blocks: TypeAlias = Sequence[slice]
"""The ranges of tokens that attend both ways in a bidirectional layer."""


def _for_each_head(call: Call) -> tuple[Tensor, Tensor]:
    repeats = call.q.shape[1] // call.k.shape[1]
    return call.k.repeat_interleave(repeats, 1), call.v.repeat_interleave(repeats, 1)


def within_tokens(call: Call) -> Tensor:
    """Depends on q, k and v, but lets no token see another."""
    k, v = _for_each_head(call)
    return v + stand_ins.fold(call.q + k, v.shape[-1]).tanh()


def visible(tokens: int, window: int | None, blocks: Blocks) -> Tensor:
    """[queries, keys] of one request."""
    back = torch.arange(tokens)[:, None] - torch.arange(tokens)
    seen = back >= 0
    for block in blocks:
        seen[block, block] = True
    return seen & (back < (window or tokens))


def by_specs(specs: Sequence[AttentionSpec], blocks: Blocks = ()) -> Handler:
    """Attention over one request, for one pass of the model."""
    remaining = iter(specs)
    return lambda call: _by_spec(next(remaining), call, blocks)


def _by_spec(spec: AttentionSpec, call: Call, blocks: Blocks) -> Tensor:
    k, v = _for_each_head(call)
    scores = torch.einsum("qhd,khd->hqk", call.q, k) * spec.scale
    scores = spec.soft_cap * (scores / spec.soft_cap).tanh() if spec.soft_cap else scores
    scores = scores.masked_fill(~visible(len(k), spec.window, blocks if spec.bidirectional else ()), -torch.inf)
    if spec.sinks:
        scores = torch.cat([scores, call.keywords["s_aux"].view(-1, 1, 1).expand(-1, len(k), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(k)], v).contiguous()


def close(actual: Tensor, expected: Tensor) -> bool:
    """Whether the error is small beside how much the tokens differ from each other, which a common bias would hide."""
    possible = (expected > -1e30).all(0)  # Chameleon rules some tokens out with the least float.
    if (actual[:, ~possible] > -1e30).any():
        return False
    actual, expected = actual[:, possible], expected[:, possible]
    return bool(possible.any() and (actual - expected).norm() <= TOLERANCE * (expected - expected.mean(0)).norm())
