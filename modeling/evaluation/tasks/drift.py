"""Drift, or how far a model has moved from another: the KL divergence of their next-token distributions."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.api.scoring import head_rows
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.multimodal.prompt import NO_KEYS, Image, PromptImages, find_images
from modeling.engine.request import Job, Request
from modeling.engine.scheduling.scheduler import not_finite
from modeling.evaluation.tasks.encoding import Span


class LoadedModel(NamedTuple):
    engine: Engine
    adapter: int
    """The slot of its adapter, or 0 for the base."""


class _Piece(NamedTuple):
    example: int
    tokens: Array
    context_length: int
    positions: Array
    images: PromptImages | None


def drift(
    model: LoadedModel,
    reference: LoadedModel,
    examples: Sequence[Sequence[Span]],
    images: Mapping[int, Image] = NO_KEYS,
) -> list[dict[str, float]]:
    """For each example: the sum of KL(model || reference) in nats over its scored tokens, and their number."""
    sums, counts = np.zeros(len(examples)), np.zeros(len(examples), np.int64)
    for group in _groups(examples, images, head_rows(model.engine)):
        owners = np.concatenate([np.full(len(piece.positions), piece.example) for piece in group])
        np.add.at(sums, owners, _divergences(model, reference, group))
        np.add.at(counts, owners, 1)
    return [{"kl": total, "kl_tokens": count} for total, count in zip(sums.tolist(), counts.tolist(), strict=True)]


def _groups(examples: Sequence[Sequence[Span]], images: Mapping[int, Image], size: int) -> Iterator[list[_Piece]]:
    """Groups of at most `size` positions. The reference's distributions at a whole group are held at once."""
    group, tokens_left = list[_Piece](), size
    for index, spans in enumerate(examples):
        for span in spans:
            tokens = np.concatenate([span.context, span.continuation]).astype(np.int32)
            positions = len(span.context) - 1 + np.arange(len(span.continuation))[span.mask]
            while len(positions):
                taken, positions = positions[:tokens_left], positions[tokens_left:]
                placed = find_images(tokens, images)
                group.append(_Piece(index, tokens[: taken[-1] + 1], len(span.context), taken, placed))
                if not (tokens_left := tokens_left - len(taken)):
                    yield group
                    group, tokens_left = [], size
    if group:
        yield group


def _divergences(model: LoadedModel, reference: LoadedModel, group: Sequence[_Piece]) -> Array:
    device, count = model.engine.device.torch, sum(len(piece.positions) for piece in group)
    reference_logprobs: list[Tensor] = []
    result = torch.empty(count, dtype=torch.float32, device=device)

    def keep(logprobs: Tensor, indices: Tensor) -> None:
        if not reference_logprobs:  # An adapter may have widened the vocabulary.
            reference_logprobs.append(logprobs.new_empty(count, logprobs.shape[1]))
        reference_logprobs[0][indices] = logprobs

    def compare(logprobs: Tensor, indices: Tensor) -> None:
        result[indices] = (logprobs - reference_logprobs[0][indices]).mul_(logprobs.exp()).sum(1)

    _read_logprobs(reference, group, keep)
    _read_logprobs(model, group, compare)
    if not result.isfinite().all():
        raise not_finite()
    return result.clamp(min=0).cpu().numpy()


def _read_logprobs(model: LoadedModel, group: Sequence[_Piece], use: Callable[[Tensor, Tensor], None]) -> None:
    def on_hidden_states(hidden: Tensor, output_indices: Array) -> None:
        use(model.engine.model.logits(hidden).float().log_softmax(1), upload(output_indices, hidden.device))

    model.engine.run(
        Job(
            [
                Request(
                    p.tokens,
                    output_positions=p.positions,
                    generated_from=p.context_length,
                    adapter=model.adapter,
                    images=p.images,
                )
                for p in group
            ],
            on_hidden_states,
        )
    )
