"""Transformers' processors that only ban tokens, with the bans found on the host.

Each then takes one operation on the device, or none. Their own code takes up to a dozen, and the host needs longer to
launch those than a small model needs for its step.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, upload

_NO_END = 1 << 62


class TokenBans:
    """Bans `tokens` in every row while the batch's width is in `widths`, and the rows and tokens that `find` gives."""

    def __init__(
        self,
        tokens: Tensor | None,
        widths: range = range(_NO_END),
        find: Callable[[Array], tuple[Array, Array]] | None = None,
    ) -> None:
        self._tokens, self._widths, self._find = tokens, widths, find

    def __call__(self, ids: Array, scores: Tensor) -> Tensor:
        if self._tokens is not None and ids.shape[1] in self._widths:
            scores = scores.index_fill(1, self._tokens, -torch.inf)
        if self._find is None:
            return scores
        rows, tokens = self._find(ids)
        if not len(banned := (rows * scores.shape[1] + tokens)[(tokens >= 0) & (tokens < scores.shape[1])]):
            return scores
        return scores.flatten().index_fill(0, upload(banned, scores.device), -torch.inf).view(scores.shape)


def _repeating_ngrams(size: int, ids: Array) -> tuple[Array, Array]:
    """The rows and tokens that would complete an n-gram that the row has already."""
    matches = np.ones((len(ids), max(ids.shape[1] - size + 1, 0)), bool)
    for offset in range(size - 1 if matches.size else 0):
        matches &= ids[:, offset : offset + matches.shape[1]] == ids[:, offset + 1 - size, None]
    rows, starts = matches.nonzero()
    return rows, ids[rows, starts + size - 1]


class _Completions:
    """Finds the rows and tokens that would complete one of `sequences`."""

    def __init__(self, sequences: Iterable[Sequence[int]]) -> None:
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in sequences:
            self._last_tokens.setdefault(tuple(prefix), []).append(last)
        self._lengths = set(map(len, self._last_tokens))

    def __call__(self, ids: Array) -> tuple[Array, Array]:
        pairs = [
            (row, token)
            for length in self._lengths
            for row, prefix in enumerate(ids[:, -length:].tolist())
            for token in self._last_tokens.get(tuple(prefix), ())
        ]
        rows, tokens = np.array(pairs, np.int64).reshape(-1, 2).T
        return rows, tokens


def as_token_bans(processor: Any, vocabulary: int, device: torch.device) -> TokenBans | None:
    """What does the work of `processor`, if it is of one of those classes."""
    from transformers.generation import logits_process as lp

    def known(tokens: Any) -> Tensor | None:
        ids = [token for token in torch.as_tensor(tokens).flatten().tolist() if 0 <= token < vocabulary]
        return upload(np.array(ids, np.int64), device) if ids else None

    match type(processor):
        case lp.MinLengthLogitsProcessor:
            return TokenBans(known(processor.eos_token_id), range(processor.min_length))
        case lp.MinNewTokensLengthLogitsProcessor:
            end = processor.prompt_length_to_skip + processor.min_new_tokens
            return TokenBans(known(processor.eos_token_id), range(end))
        case lp.SuppressTokensLogitsProcessor:
            return TokenBans(known(processor.suppress_tokens))
        case lp.SuppressTokensAtBeginLogitsProcessor:
            begin = processor.begin_index
            return TokenBans(known(processor.begin_suppress_tokens), range(begin, begin + 1))
        case lp.NoRepeatNGramLogitsProcessor:
            return TokenBans(None, find=partial(_repeating_ngrams, processor.ngram_size))
        case lp.NoBadWordsLogitsProcessor:
            words = list(processor.sequence_bias)
            longer = _Completions(word for word in words if word[1:])
            return TokenBans(known([word[0] for word in words if not word[1:]]), find=longer)
    return None
