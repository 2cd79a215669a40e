"""Perplexity of whole texts, in windows where they are longer than the model's context."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from modeling import checks
from modeling.api.calls import Call
from modeling.api.scoring import Scored, token_logprobs
from modeling.api.text.boundary import encode_text
from modeling.api.text.detokenizer import Continuation
from modeling.api.text.prompts import Prompt, PromptEncoder
from modeling.arrays import cumsum_from_zero
from modeling.engine.engine import Engine
from modeling.errors import ModelingError


def exp_or_infinity(x: float) -> float:
    return math.exp(x) if x < 709 else math.inf


@dataclass(frozen=True)
class Perplexity:
    """The perplexity of all scored tokens together. `bits_per_byte` is None for ids when there is no tokenizer."""

    perplexity: float
    bits_per_byte: float | None
    tokens: int
    text_logprobs: list[float] = field(repr=False)
    """The log-probability of each text."""
    text_tokens: list[int] = field(repr=False)


def checked_windows(context: int, window: int | None, stride: int | None) -> tuple[int, int]:
    window = context if window is None else checks.integer("window", window, least=1)
    stride = window if stride is None else checks.integer("stride", stride, least=1)
    if window > context:
        raise ModelingError(f"window={window} is more than the model's context length of {context}.")
    if stride > window:
        raise ModelingError(f"stride={stride} is more than the window of {window}, which would skip tokens.")
    return window, stride


def windows(sequence: Scored, window: int, stride: int) -> Iterator[Scored]:
    """Cut `sequence` so that each token is scored once, after at most `window` others."""
    tokens, done = sequence.tokens, sequence.start
    while done < len(tokens):
        end = min(max(done + stride, window + 1), len(tokens))
        first = max(end - window - 1, 0)
        yield Scored(tokens[first:end], done - first, sequence.adapter)
        done = end


def _encode(encoder: PromptEncoder, text: Prompt, what: str) -> tuple[Scored, int]:
    """The sequence, and the bytes that its scored tokens stand for."""
    if isinstance(text, str):
        return encode_text(encoder, text, what), len(text.encode())
    if len(ids := encoder.ids(text, what)) < 2:
        raise ModelingError(f"{what} needs at least two token ids, since the first is only context.")
    size = 0 if encoder.tokenizer is None else len(Continuation(encoder.tokenizer, ids[:1]).text(ids[1:]).encode())
    return Scored(ids, 1, encoder.adapter), size


def perplexity(
    engine: Engine, encoders: Sequence[PromptEncoder], texts: Sequence[Prompt], window: int | None, stride: int | None
) -> Call[Perplexity]:
    if not texts:
        raise ModelingError("Perplexity needs at least one text.")
    window, stride = checked_windows(engine.context, window, stride)
    encoders[0].prepare(text for encoder, text in zip(encoders, texts, strict=True) if encoder is encoders[0])
    encoded = [
        _encode(encoder, text, f"text {i}") for i, (encoder, text) in enumerate(zip(encoders, texts, strict=True))
    ]
    parts = [part for whole, _ in encoded for part in windows(whole, window, stride)]
    logprobs, _ = yield from token_logprobs(engine, parts)
    counts = np.array([len(whole.tokens) - whole.start for whole, _ in encoded])
    sums = np.add.reduceat(logprobs.astype(np.float64), cumsum_from_zero(counts)[:-1])
    loss = -float(sums.sum())
    size = sum(size for _, size in encoded)
    bits = loss / math.log(2) / size if size else None
    return Perplexity(exp_or_infinity(loss / len(logprobs)), bits, len(logprobs), sums.tolist(), counts.tolist())
