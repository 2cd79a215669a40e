"""Suffix decoding: what followed the same tokens before, in this request or in a finished output, may follow again."""

from collections.abc import Sequence

import numpy as np

from modeling.arrays import Array, common_prefix
from modeling.speculation import Drafter, DraftRequest, Drafts

LONGEST_MATCH = 24
HISTORY = 1 << 20
"""The last so many tokens of finished outputs are searched."""
_HASHED = (4, 2)
"""Finished outputs are indexed by hashes of runs of so many tokens. A match is at least as long as the shorter."""
_SEPARATOR = -1


def _hashes(tokens: Array, size: int) -> Array:
    """The hash of each run of `size` tokens."""
    runs = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.uint64), size)
    return (runs @ np.uint64(0x9E3779B97F4A7C15) ** np.arange(1, size + 1, dtype=np.uint64) >> np.uint64(40)) % HISTORY


class SuffixDrafter(Drafter):
    """Needs no weights: it matches in the prompt and in finished outputs.

    A match of n tokens is trusted for 2n more.
    """

    def __init__(self) -> None:
        self._history, self._written = np.full(HISTORY, _SEPARATOR, np.int32), 0
        self._ends = np.zeros((len(_HASHED), HISTORY), np.int32)
        """For each hash, where in the history those tokens last ended. The place may have been overwritten since."""

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        return Drafts.from_lists([self._continuation(request.tokens, request.limit) for request in requests])

    def release(self, key: int, output: Array) -> None:
        tokens = np.append(output[1 - HISTORY :], np.int32(_SEPARATOR))
        start = self._written if self._written + len(tokens) <= HISTORY else 0
        self._history[start : start + len(tokens)], self._written = tokens, start + len(tokens)
        for ends, size in zip(self._ends, _HASHED, strict=True):
            if len(tokens) > size + 1:
                ends[_hashes(tokens[:-2], size)] = np.arange(start + size, self._written - 1)

    def _continuation(self, tokens: Array, limit: int) -> Array:
        if not limit or len(tokens) < _HASHED[-1]:
            return tokens[:0]
        length, end = _longest_repeat(tokens)
        following = np.resize(tokens[end : end + limit], limit)  # A match that runs into its own end is a loop.
        for ends, size in zip(self._ends, _HASHED, strict=True):
            if len(tokens) >= size and self._written:
                end = int(ends[_hashes(tokens[-size:], size)[0]])
                if (matched := common_prefix(self._history[:end][::-1][:LONGEST_MATCH], tokens[::-1])) > length:
                    length, following = matched, self._history[end : end + limit]
                    following = following[: np.append(following, _SEPARATOR).argmin()]
        return following[: 2 * length if length >= _HASHED[-1] else 0]


def _longest_repeat(tokens: Array) -> tuple[int, int]:
    """The length of the longest suffix that occurs earlier too, and where its latest occurrence ends."""
    ends, length = np.flatnonzero(tokens[:-1] == tokens[-1]) + 1, 1
    if not len(ends):
        return 0, 0
    while length < LONGEST_MATCH:
        longer = ends[ends > length]
        longer = longer[tokens[longer - length - 1] == tokens[-length - 1]]
        if not len(longer):
            break
        ends, length = longer, length + 1
    return length, int(ends[-1])
