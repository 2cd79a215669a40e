"""Log-probabilities of given tokens, with each distinct prefix computed once."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, common_prefix, ranges, running_total, upload
from modeling.engine.engine import Engine
from modeling.engine.multimodal.prompt import NO_KEYS, Image, find_images
from modeling.engine.request import Job, Request
from modeling.engine.scheduling.scheduler import not_finite

CPU_LOGITS, DEVICE_LOGITS = 1 << 24, 1 << 28
"""The most logits that exist at a time."""


@dataclass(frozen=True)
class Score:
    """The log-probability of a continuation, that of each of its tokens, and whether each was the likeliest."""

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool


class Scored(NamedTuple):
    """A sequence whose tokens from `start` on are scored. `start` is at least 1."""

    tokens: Array
    start: int
    adapter: int = 0


def head_rows(engine: Engine) -> int:
    """How many rows the head may take at a time."""
    rows = max((CPU_LOGITS if engine.device.type == "cpu" else DEVICE_LOGITS) // engine.model.vocab_size, 1)
    return 1 << (rows.bit_length() - 1)


def _share_positions(sequences: Sequence[Scored], kinds: Sequence[Any]) -> tuple[list[int], Array, Array]:
    """Assign each scored token to the first sequence, in sorted order, with the same kind and earlier tokens.

    Returns that order; and for each scored token, which of them computes its logits, and where.
    """
    order = sorted(range(len(sequences)), key=lambda i: (kinds[i], sequences[i].tokens[:-1].tobytes()))
    inputs = [sequences[i] for i in order]
    owners: list[Array] = [np.zeros(0, np.int64)] * len(sequences)
    owner = np.zeros(max(len(sequence.tokens) for sequence in inputs), np.int64)
    for rank, (index, (tokens, start, _)) in enumerate(zip(order, inputs, strict=True)):
        follows = rank and kinds[order[rank - 1]] == kinds[index]
        owner[common_prefix(inputs[rank - 1].tokens[:-1], tokens[:-1]) if follows else 0 : len(tokens) - 1] = rank
        owners[index] = owner[start - 1 : len(tokens) - 1].copy()
    positions = ranges(np.array([s.start - 1 for s in sequences]), np.array([len(own) for own in owners]))
    return order, np.concatenate(owners), positions


def token_logprobs(
    engine: Engine, sequences: Sequence[Scored], images: Mapping[int, Image] = NO_KEYS
) -> tuple[Array, Array]:
    """For all the scored tokens, end to end: float32 log-probabilities, and which were the likeliest."""
    found, switches = [find_images(own.tokens, images) for own in sequences], engine.model.rope_switches(engine.context)
    kinds = [
        (own.adapter, bisect_left(switches, len(own.tokens)), seen.salt if seen else ())
        for own, seen in zip(sequences, found, strict=True)
    ]
    order, owners, positions = _share_positions(sequences, kinds)
    # Nothing predicts an image. Where one lies among scored tokens, the caller masks it.
    targets = np.concatenate([tokens[start:] for tokens, start, _ in sequences]).clip(min=0).astype(np.int64)
    # A read is one hidden state. Several scored tokens may hang on it, as the first tokens of rival choices do.
    keys = owners << 32 | positions
    by_read = np.argsort(keys, kind="stable")
    reads, first, counts = np.unique(keys[by_read], return_index=True, return_counts=True)
    ranks, bounds = np.unique(reads >> 32, return_index=True)
    wanted = np.split(reads & 0xFFFFFFFF, bounds[1:])
    chosen = ((sequences[order[rank]], found[order[rank]]) for rank in ranks)
    requests = [
        Request(tokens[: own[-1] + 1], wanted=own, adapter=adapter, omitted=len(tokens) - own[-1] - 1, images=seen)
        for ((tokens, _, adapter), seen), own in zip(chosen, wanted, strict=True)
    ]

    device, size = engine.device.torch, head_rows(engine)
    logprobs = torch.empty(len(targets), dtype=torch.float32, device=device)
    likeliest = torch.empty(len(targets), dtype=torch.int32, device=device)

    def reader(hidden: Tensor, numbers: Array) -> None:
        for start in range(0, len(numbers), size):
            own = numbers[start : start + size]
            scored = by_read[ranges(first[own], counts[own])]
            row, target, place = upload(
                np.stack([np.repeat(np.arange(len(own)), counts[own]), targets[scored], scored]), device
            )
            logits = engine.model.logits(hidden[start : start + size])
            best, total = engine.runner.sampler.summarise(logits)
            logprobs[place], likeliest[place] = logits[row, target].float() - total[row], best[row]

    engine.run(Job(requests, reader))
    best = likeliest.cpu().numpy()
    if (best < 0).any():
        raise not_finite()
    return logprobs.cpu().numpy(), best == targets


def score(engine: Engine, sequences: Sequence[Scored], images: Mapping[int, Image] = NO_KEYS) -> list[Score]:
    if not sequences:
        engine.run(Job([]))  # Other ranks may need this one's experts.
        return []
    logprobs, greedy = token_logprobs(engine, sequences, images)
    cuts = running_total(np.array([len(tokens) - start for tokens, start, _ in sequences]))[1:-1]
    return [
        Score(float(own.sum(dtype=np.float64)), own.tolist(), bool(hits.all()))
        for own, hits in zip(np.split(logprobs, cuts), np.split(greedy, cuts), strict=True)
    ]
