"""Which tokens could complete a stop string. Outputs need be decoded only after those, which are few."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from modeling.api.text.detokenizer import REPLACEMENT
from modeling.arrays import Array

_UNSEEN = -1
_VERDICTS: WeakKeyDictionary[Any, tuple[Any, Array]] = WeakKeyDictionary()
"""For each tokenizer, its last stop strings and size, with what has been found of each token for them."""


class StopStringFilter:
    """A `StopFilter`. It learns each token's text when it first meets it, and errs towards True."""

    def __init__(self, tokenizer: Any, stop: Sequence[str], vocabulary: int) -> None:
        self._tokenizer, self._stop = tokenizer, tuple(stop)
        key, verdicts = _VERDICTS.get(tokenizer, (None, np.zeros(0)))
        if key != (self._stop, vocabulary, len(tokenizer)):
            verdicts = np.full(vocabulary, _UNSEEN, np.int8)
            _VERDICTS[tokenizer] = (self._stop, vocabulary, len(tokenizer)), verdicts
        self._verdicts = verdicts

    def __call__(self, tokens: Array) -> Array:
        if len(unseen := tokens[self._verdicts[tokens] == _UNSEEN]):
            # A token may read differently at the start of a text, so it is also decoded after itself.
            pairs = [ids for token in unseen.tolist() for ids in ([token], [token, token])]
            texts = self._tokenizer.decode(pairs, skip_special_tokens=True, clean_up_tokenization_spaces=False)
            self._verdicts[unseen] = [
                self._may_complete(alone) or self._may_complete(twice[len(alone) :])
                for alone, twice in zip(texts[::2], texts[1::2], strict=True)
            ]
        return self._verdicts[tokens] > 0

    def _may_complete(self, piece: str) -> bool:
        """Part of a character may complete anything. Some decoders add or drop a space before a token."""
        if REPLACEMENT in piece:
            return True
        return any(
            stop in text or any(stop.endswith(text[:end]) for end in range(1, len(text) + 1))
            for stop in self._stop
            if stop[-1] in piece or stop[-1] == " "
            for text in (piece, piece.lstrip(" "), " " + piece)
        )
