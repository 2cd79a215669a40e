"""A vocabulary as the bytes that each token spells, which is how a grammar sees it."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from modeling.arrays import Array
from modeling.errors import ModelingError

_CACHE: "WeakKeyDictionary[Any, dict[Any, TokenBytes]]" = WeakKeyDictionary()
_WORD_SLICES = ["[a-z]{1,30}", "[a-z ]{1,30}", "[A-Za-z ]{1,30}"]
"""Where a grammar allows every token of a slice, llguidance need not try them one by one. Its own slices suit JSON."""


class TokenBytes:
    """Added and special tokens spell their text like any other, but for `eos` and those that a grammar has `named`.

    The attributes are those that llguidance's `TokenizerWrapper` reads.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Any, vocabulary: int, eos: Sequence[int], named: Sequence[int]) -> None:
        import llguidance.hf

        try:
            self._plain = llguidance.hf.from_tokenizer(tokenizer, eos_token=eos[0], slices=[])
        except ValueError as error:
            raise ModelingError(f"Structured output cannot use this model's tokenizer: {error}") from error
        added, count = tokenizer.added_tokens_decoder, self._plain.vocab_size
        self.tokens = [added[i].content.encode() if i in added else self._plain.decode_bytes([i]) for i in range(count)]
        self.tokens += [b"<padding %d>" % i for i in range(count, vocabulary)]
        self.eos_token_id = eos[0]
        self.special_token_ids = sorted({*eos, *named, *range(count, vocabulary)})
        slices = [*_WORD_SLICES, *llguidance.LLTokenizer.general_slices()]
        self.llguidance = llguidance.LLTokenizer(llguidance.TokenizerWrapper(self), eos_token=list(eos), slices=slices)

    def __call__(self, text: bytes) -> list[int]:
        return self._plain.tokenize_bytes(text)

    def text(self, tokens: Array) -> str:
        """Like `Continuation.text`, with special tokens spelled out."""
        return b"".join([self.tokens[token] for token in tokens.tolist()]).decode(errors="replace")

    def after(self, tokens: Array) -> "TokenBytes":
        return self


def token_bytes(tokenizer: Any, vocabulary: int, eos: Sequence[int], named: Sequence[int]) -> TokenBytes:
    """Cached, since it takes about a second."""
    known, key = _CACHE.setdefault(tokenizer, {}), (len(tokenizer), vocabulary, tuple(eos), tuple(named))
    if key not in known:
        known[key] = TokenBytes(tokenizer, vocabulary, eos, named)
    return known[key]
