"""When a generated answer ends, short of an EOS."""

from collections.abc import Sequence
from typing import Any

from modeling.api.text.detokenizer import Continuation, Detokenizer, decode
from modeling.api.text.reasoning import reasoning_format
from modeling.arrays import Array

LOOP_TOKENS, LOOP_REPEATS = 512, 4
"""An output is in a loop once so many of its last tokens are one piece, repeated at least so many times."""
LOOP_CHECK_INTERVAL = 32
_MARKER_TOKENS = 40


def ends_in_loop(output: Array, least: int) -> bool:
    """Whether the last `least` or more tokens have a period."""
    if len(output) < least:
        return False
    content, tail = output.tobytes(), output[-least // 2 :].tobytes()
    earlier = content.rfind(tail, 0, len(content) - 1)
    period, misaligned = divmod(len(content) - len(tail) - earlier, output.itemsize)
    span = max(least, LOOP_REPEATS * period)
    if earlier < 0 or misaligned or span > len(output):
        return False
    return bool((output[-span:-period] == output[period - span :]).all())


class Ending:
    """A request's stop condition: a stop string after the reasoning, or with `loop_tokens` an exact loop."""

    def __init__(self, tokenizer: Any, prompt: Array, stops: Sequence[str], loop_tokens: int | None) -> None:
        self._tokenizer, self._prompt, self._stops, self._loop_tokens = tokenizer, prompt, stops, loop_tokens
        self._detokenizer = Detokenizer(tokenizer, (), prompt) if stops else None
        self._searched = 0
        """How many characters of the output are final, and have been searched for stops."""
        self._reasoning_at: int | None = None
        """A length at which the output was still inside its reasoning."""
        self.looped = False

    def __call__(self, output: Array) -> bool:
        if self._stops and self._ends_with_a_stop(output) and self._answer_holds_a_stop(output):
            return True
        if self._loop_tokens and len(output) % LOOP_CHECK_INTERVAL == 0:
            self.looped = ends_in_loop(output, self._loop_tokens)
        return self.looped

    def _ends_with_a_stop(self, output: Array) -> bool:
        assert self._detokenizer
        self._detokenizer(output)
        text, searched = self._detokenizer.text, self._searched
        self._searched = len(self._detokenizer.certain)
        return any(text.find(stop, max(searched - len(stop) + 1, 0)) >= 0 for stop in self._stops)

    def _answer_holds_a_stop(self, output: Array) -> bool:
        markers = reasoning_format(self._tokenizer)
        if self._reasoning_at is not None:
            recent = output[max(self._reasoning_at - _MARKER_TOKENS, 0) :]
            if markers.end not in decode(self._tokenizer, recent, special_tokens=True):
                self._reasoning_at = len(output)
                return False
        text = Continuation(self._tokenizer, self._prompt).text(output)
        _, content = markers.split(self._tokenizer, self._prompt, output, text)
        has_ended = content or markers.end in decode(self._tokenizer, output, special_tokens=True)
        self._reasoning_at = None if has_ended else len(output)
        return any(stop in content for stop in self._stops)
