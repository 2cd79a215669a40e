"""Log-probabilities of given tokens, with each distinct prefix computed once."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.api.calls import Call
from modeling.arrays import Array, common_prefix, cumsum_from_zero, ranges, upload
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
    """How many hidden states may go through the LM head at a time."""
    rows = max((CPU_LOGITS if engine.device.type == "cpu" else DEVICE_LOGITS) // engine.model.vocab_size, 1)
    return 1 << (rows.bit_length() - 1)


def _share_positions(sequences: Sequence[Scored], cache_salts: Sequence[Any]) -> tuple[list[int], Array, Array]:
    """Assign each scored token to the first sequence, in sorted order, with the same cache salt and earlier tokens.

    Returns that order; and for each scored token, which of them computes its logits, and where.
    """
    inputs = [sequence.tokens[:-1] for sequence in sequences]
    order = sorted(range(len(sequences)), key=lambda i: (cache_salts[i], inputs[i].tobytes()))
    owners: list[Array] = [np.zeros(0, np.int64)] * len(sequences)
    owner, before = np.zeros(max(map(len, inputs)), np.int64), -1
    for rank, index in enumerate(order):
        follows, length = rank and cache_salts[before] == cache_salts[index], len(inputs[index])
        owner[common_prefix(inputs[before], inputs[index]) if follows else 0 : length] = rank
        owners[index], before = owner[sequences[index].start - 1 : length].copy(), index
    positions = ranges(np.array([s.start - 1 for s in sequences]), np.array(list(map(len, owners))))
    return order, np.concatenate(owners), positions


def token_logprobs(
    engine: Engine, sequences: Sequence[Scored], images: Mapping[int, Image] = NO_KEYS
) -> Call[tuple[Array, Array]]:
    """The float32 log-probabilities of all scored tokens, end to end, and which tokens were the likeliest."""
    sequence_images = [find_images(sequence.tokens, images) for sequence in sequences]
    thresholds = engine.model.longrope_thresholds(engine.context)
    budget = engine.layout.eviction.budget if engine.layout.eviction else math.inf
    cache_salts = [
        (
            sequence.adapter,
            bisect_left(thresholds, len(sequence.tokens)),
            placed.salt if placed else (),
            sequence.start if sequence.start > budget else 0,  # Such a prompt is compacted at its end.
        )
        for sequence, placed in zip(sequences, sequence_images, strict=True)
    ]
    order, owners, positions = _share_positions(sequences, cache_salts)
    # Nothing predicts an image. Where one lies among scored tokens, the caller masks it.
    targets = np.concatenate([tokens[start:] for tokens, start, _ in sequences]).clip(min=0).astype(np.int64)
    # A read is one hidden state. Several scored tokens may hang on it, as the first tokens of rival choices do.
    keys = owners << 32 | positions
    by_read = np.argsort(keys, kind="stable")
    reads, first, counts = np.unique(keys[by_read], return_index=True, return_counts=True)
    ranks, bounds = np.unique(reads >> 32, return_index=True)
    read_positions, requests = reads & 0xFFFFFFFF, []
    for rank, (first_read, end) in zip(ranks.tolist(), pairwise([*bounds.tolist(), len(reads)]), strict=True):
        (tokens, start, adapter), length = sequences[order[rank]], read_positions.item(end - 1) + 1
        requests.append(
            Request(
                tokens[:length],
                output_positions=read_positions[first_read:end],
                adapter=adapter,
                num_skipped_tokens=len(tokens) - length,
                generated_from=start,
                images=sequence_images[order[rank]],
            )
        )

    device, size = engine.device.torch, head_rows(engine)
    logprobs = torch.empty(len(targets), dtype=torch.float32, device=device)
    likeliest = torch.empty(len(targets), dtype=torch.int32, device=device)

    def on_hidden_states(hidden: Tensor, output_indices: Array) -> None:
        for start in range(0, len(output_indices), size):
            chunk = output_indices[start : start + size]
            scored = by_read[ranges(first[chunk], counts[chunk])]
            row, target, offset = upload(
                np.stack([np.repeat(np.arange(len(chunk)), counts[chunk]), targets[scored], scored]), device
            )
            logits = engine.model.logits(hidden[start : start + size])
            best, total = engine.runner.sampler.summarise(logits)
            logprobs[offset], likeliest[offset] = logits[row, target].float() - total[row], best[row]

    yield Job(requests, on_hidden_states)
    best = likeliest.cpu().numpy()
    if (best < 0).any():
        raise not_finite()
    return logprobs.cpu().numpy(), best == targets


def score(engine: Engine, sequences: Sequence[Scored], images: Mapping[int, Image] = NO_KEYS) -> Call[list[Score]]:
    if not sequences:
        yield Job([])  # Other ranks may need this one's experts.
        return []
    logprobs, greedy = yield from token_logprobs(engine, sequences, images)
    cuts = cumsum_from_zero(np.array([len(tokens) - start for tokens, start, _ in sequences])).tolist()
    values, hits = logprobs.tolist(), greedy.tolist()
    return [
        Score(math.fsum(values[start:end]), values[start:end], all(hits[start:end])) for start, end in pairwise(cuts)
    ]
