"""Where a model's reasoning starts and ends."""

from bisect import bisect_left
from dataclasses import dataclass
from typing import Any

from modeling.api.text.detokenizer import Continuation, decode
from modeling.arrays import Array

_PROMPT_TAIL = 40
"""Enough tokens for a marker that is spelled byte by byte, with the whitespace after it."""


@dataclass(frozen=True)
class ReasoningFormat:
    """Markers as text, special tokens included. Reasoning lies between `start` and `end`.

    In a format with channels, `answer` is the header that opens the answer, with or without reasoning before it.
    """

    start: str
    end: str
    answer: str = ""

    def opened_by(self, tokenizer: Any, prompt: Array) -> bool:
        """Whether the prompt ends with `start`, so that the output begins inside the reasoning."""
        return _tail(tokenizer, prompt).endswith(self.start.strip())

    def closed_by(self, tokenizer: Any, prompt: Array) -> bool:
        """Whether the prompt ends where the answer begins, as it does with thinking turned off."""
        return _tail(tokenizer, prompt).endswith(self.answer or self.end)

    def split(self, tokenizer: Any, prompt: Array, output: Array, text: str) -> tuple[str | None, str]:
        """The reasoning, or None, and the content of `text`, which is `output` decoded up to any stop string.

        Output that ends inside its reasoning has no content.
        """
        marked = decode(tokenizer, output, special_tokens=True)
        lead = len(marked) - len(marked.lstrip())
        end = marked.find(self.end)
        start = self.start.strip()
        if marked.startswith(start, lead):
            first = lead + len(start)
        elif self.opened_by(tokenizer, prompt):
            first = 0
        elif not self.answer and end >= 0 and start not in marked[:end] and not self.closed_by(tokenizer, prompt):
            first = 0  # Some models leave out the opening marker.
        elif self.answer and self.answer in marked:
            first = end = 0
        else:
            return None, text

        def in_text(idx: int) -> int:
            """`text` lacks the special tokens, so a place is translated by the number of tokens before it."""
            count = bisect_left(
                range(len(output)), True, key=lambda n: decode(tokenizer, output[:n], True).startswith(marked[:idx])
            )
            past = len(decode(tokenizer, output[:count], True)) - idx
            return max(len(Continuation(tokenizer, prompt).text(output[:count])) - past, 0)

        if end < 0:
            return text[in_text(first) :].strip() or None, ""
        header = marked.find(self.answer, end) if self.answer else -1
        content = end + len(self.end) if header < 0 else header + len(self.answer)
        return text[in_text(first) : in_text(end)].strip() or None, text[in_text(content) :].lstrip()


THINK = ReasoningFormat("<think>", "</think>")
FORMATS = {
    "<|channel|>": ReasoningFormat("<|channel|>analysis<|message|>", "<|end|>", "<|channel|>final<|message|>"),
    "<|channel>": ReasoningFormat("<|channel>thought", "<channel|>"),
    "to=self": ReasoningFormat(" to=self<|message|>", "<|eom|>", "to=user<|message|>"),
    "<|content_thinking|>": ReasoningFormat("<|content_thinking|>", "<|end_message|>", "<|content_text|>"),
    "[THINK]": ReasoningFormat("[THINK]", "[/THINK]"),
    "<|START_THINKING|>": ReasoningFormat("<|START_THINKING|>", "<|END_THINKING|>"),
    "<seed:think>": ReasoningFormat("<seed:think>", "</seed:think>"),
    "<thought>": ReasoningFormat("<thought>", "</thought>"),
    "think>": THINK,
}
"""The known formats, by the text that gives each away in a chat template."""


def declared_format(tokenizer: Any) -> ReasoningFormat | None:
    """The format that the chat template writes or strips, if it knows of reasoning."""
    template = str(getattr(tokenizer, "chat_template", None))
    return next((found for sign, found in FORMATS.items() if sign in template), None)


def reasoning_format(tokenizer: Any) -> ReasoningFormat:
    """Fine-tunes learn to reason in <think> tags under templates that know nothing of them, so that is the default."""
    return declared_format(tokenizer) or THINK


def _tail(tokenizer: Any, prompt: Array) -> str:
    return decode(tokenizer, prompt[-_PROMPT_TAIL:], special_tokens=True).rstrip()
