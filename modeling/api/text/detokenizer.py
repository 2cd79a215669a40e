"""Output text, as the tokenizer decodes it after the prompt: whole, or token by token."""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import numpy as np

from modeling.arrays import Array
from modeling.errors import ModelingError

REPLACEMENT = "\ufffd"


def checked_stops(name: str, value: Any) -> list[str]:
    stops = [value] if isinstance(value, str) else value
    if not isinstance(stops, list | tuple) or not all(isinstance(text, str) and text for text in stops):
        raise ModelingError(f"{name} must be a non-empty string or a list of them, not {value!r:.60}.")
    return list(stops)


@functools.cache
def _backend_decodes(kind: Any) -> bool:
    """Whether this class of tokenizer adds nothing to its backend's text. Its wrappers take twice as long as that."""
    from transformers import PreTrainedTokenizerFast as stock

    return all(getattr(kind, name, None) is getattr(stock, name) for name in ("decode", "_decode"))


def decode(tokenizer: Any, tokens: Array, special_tokens: bool = False) -> str:
    if _backend_decodes(type(tokenizer)):  # type: ignore[arg-type]
        return tokenizer.backend_tokenizer.decode(tokens.tolist(), not special_tokens)
    return tokenizer.decode(tokens, skip_special_tokens=not special_tokens, clean_up_tokenization_spaces=False)


def _is_byte_fallback(tokenizer: Any, token: int) -> bool:
    """Such tokens are decoded a whole run at a time: one invalid byte changes the text of all its neighbours."""
    return bool(re.fullmatch(r"<0x[0-9A-F]{2}>", tokenizer.convert_ids_to_tokens(int(token)) or ""))


class Continuation:
    """Decodes tokens in the context of those `before` them.

    Decoded alone they would lose their first space under SentencePiece, and the rest of a character that has begun.
    """

    def __init__(self, tokenizer: Any, before: Array) -> None:
        self._tokenizer, size = tokenizer, 2
        while True:  # Go back to visible text that starts with a whole character.
            self._context = before[-size:].copy()
            self._known = decode(tokenizer, self._context)
            if size >= len(before) or (
                self._known.strip()
                and self._known[0] != REPLACEMENT
                and not _is_byte_fallback(tokenizer, before[-size])
            ):
                break
            size *= 2

    def text(self, tokens: Array) -> str:
        whole = decode(self._tokenizer, np.concatenate([self._context, tokens]))
        known = self._known
        while known.endswith(REPLACEMENT) and not whole.startswith(known):
            known = known[:-1]
        return whole[len(known) :]

    def after(self, tokens: Array) -> "Continuation":
        return Continuation(self._tokenizer, np.concatenate([self._context, tokens]))


class Spelling(Protocol):
    def text(self, tokens: Array) -> str: ...

    def after(self, tokens: Array) -> "Spelling": ...


class Detokenizer:
    """Follows a request's output as text, any number of tokens at a time. As a stop condition, it seeks `stop`.

    `switch` may give a place in the output, with another spelling for the tokens from there on.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop: Sequence[str],
        prompt: Array,
        switch: Callable[[Array], tuple[int | None, Spelling]] | None = None,
    ) -> None:
        self._tokenizer, self._stop, self._switch = tokenizer, stop, switch
        self._longest_stop = max(map(len, stop), default=1)
        self._prompt = prompt
        self._continuation: Spelling | None
        # The text of the first `done` tokens is settled. One assignment changes all three, whatever interrupts it.
        self._settled, self._done, self._continuation = "", 0, None
        self._unsettled = ""
        self._end: int | None = None

    def __call__(self, output: Array) -> bool:
        self._continuation = self._continuation or Continuation(self._tokenizer, self._prompt)
        searched = max(len(self._settled) - self._longest_stop, 0)
        if self._switch and isinstance(self._continuation, Continuation):
            idx, spelling = self._switch(output)
            if idx is not None:
                before = self._settled + self._continuation.text(output[self._done : idx])
                self._settled, self._done, self._continuation = before, max(idx, self._done), spelling
        pending = output[self._done :]
        new = self._continuation.text(pending)
        text = self._settled + new
        self._end = min((idx for stop in self._stop if (idx := text.find(stop, searched)) >= 0), default=self._end)
        if self._is_final(self._continuation, pending, new):
            after = self._continuation.after(pending)
            self._settled, self._done, self._continuation, self._unsettled = text, len(output), after, ""
        else:
            self._unsettled = new
        return self._end is not None

    def _is_final(self, spelling: Spelling, pending: Array, new: str) -> bool:
        """Whether no later token can change `new`, the text of `pending`."""
        if not new or new.endswith(REPLACEMENT) or _is_byte_fallback(self._tokenizer, pending[-1]):
            return False
        return len(pending) == 1 or new != spelling.text(pending[:-1])  # A special token does not end a run of bytes.

    @property
    def text(self) -> str:
        """All the text, up to the first stop string."""
        return (self._settled + self._unsettled)[: self._end]

    @property
    def certain(self) -> str:
        """The text without a partial character at its end, or what may be the start of a stop string."""
        if self._end is not None:
            return self.text
        text = self._settled
        held = (size for stop in self._stop for size in range(len(stop)) if text.endswith(stop[:size]))
        return text[: len(text) - max(held, default=0)]
