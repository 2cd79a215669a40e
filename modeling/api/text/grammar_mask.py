"""The tokens that a grammar allows next. A model's reasoning stays free until it ends."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from modeling.api.text.detokenizer import decode
from modeling.api.text.reasoning import declared_format, reasoning_format
from modeling.arrays import Array, ceil_div, common_prefix
from modeling.errors import ModelingError


class Preamble(NamedTuple):
    """The reasoning that may come before the constrained text: everything up to the marker `end`."""

    tokenizer: Any
    opening: list[int]
    """The tokens with which the model may choose to start reasoning. Without any, it has begun in the prompt."""
    end: str
    breaks: Sequence[int] = ()
    """The tokens of line breaks, up to two of which may follow `end`."""

    @classmethod
    def after(cls, tokenizer: Any, prompt: Array) -> Self | None:
        form, opening = reasoning_format(tokenizer), []
        if not form.opened_by(tokenizer, prompt):
            if declared_format(tokenizer) is None or form.closed_by(tokenizer, prompt):
                return None
            # With channels, the answer's own header starts as the reasoning's does.
            opening = tokenizer.encode(form.start, add_special_tokens=False)[: 1 if form.answer else None]
        preamble = cls(tokenizer, opening, form.answer or form.end)
        return preamble._replace(breaks=preamble.single_tokens("\n", "\n\n"))

    def tail(self, output: Array) -> str:
        return decode(self.tokenizer, output[-len(self.end) :], special_tokens=True)

    def single_tokens(self, *texts: str) -> list[int]:
        encoded = (self.tokenizer.encode(text, add_special_tokens=False) for text in texts)
        return [ids[0] for ids in encoded if len(ids) == 1]


class _Rule(NamedTuple):
    """How a token mask is made. It starts from the grammar's mask, or else from `everything` or nothing."""

    grammar: bool
    everything: bool = False
    allowed: Sequence[int] = ()
    banned: Sequence[int] = ()


@functools.cache
def _threads() -> Any:
    from llguidance import LLExecutor

    return LLExecutor()


class GrammarMask:
    """A request's `Constraint`. It follows whatever output it is shown, backwards too, as rejected drafts need."""

    def __init__(self, matcher: Any, vocabulary: int, eos: Sequence[int], preamble: Preamble | None) -> None:
        self._fresh, self._vocabulary, self._eos, self._preamble = matcher, vocabulary, eos, preamble
        self._matcher: Any = None
        self._consumed: bytes | None = None
        """None unless the matcher is known to have taken exactly these int32 tokens."""
        self._searched: tuple[Array, bool] = (np.zeros(0, np.int32), False)
        """Output in which the preamble's end was sought, and whether it ends with it."""

    @classmethod
    def fill_masks(
        cls, constraints: Sequence[Self], outputs: Sequence[Array], masks: Array, places: Sequence[int]
    ) -> dict[int, ModelingError]:
        from llguidance.numpy import fill_next_token_bitmask_par

        rules = [constraint._rule(output) for constraint, output in zip(constraints, outputs, strict=True)]
        parsing = {index: constraint for index, constraint in enumerate(constraints) if rules[index].grammar}
        # llguidance writes masks as wide as the tokenizer, which may have more tokens than the model.
        for words in {ceil_div(constraint._vocabulary, 32) for constraint in parsing.values()}:
            chosen = [index for index, constraint in parsing.items() if ceil_div(constraint._vocabulary, 32) == words]
            grammar_masks = np.empty((len(chosen), words), np.int32)
            fill_next_token_bitmask_par(
                _threads(), [(parsing[i]._matcher, row) for row, i in enumerate(chosen)], grammar_masks
            )
            masks[[places[index] for index in chosen]] = grammar_masks[:, : masks.shape[1]]
        for rule, place in zip(rules, places, strict=True):
            mask = masks[place].view(np.uint32)
            if not rule.grammar:
                mask[:] = 0xFFFFFFFF * rule.everything
            for token in (token for token in (*rule.allowed, *rule.banned) if token // 32 < len(mask)):
                bit = np.uint32(1 << token % 32)
                mask[token // 32] = mask[token // 32] & ~bit if token in rule.banned else mask[token // 32] | bit
        return {
            index: ModelingError(
                f"The constraint failed after {len(outputs[index])} tokens: {constraint._matcher.get_error()}"
            )
            for index, constraint in parsing.items()
            if constraint._matcher.is_error()
        }

    def _rule(self, output: Array) -> _Rule:
        if (preamble := self._preamble) is None:
            return _Rule(self._follow(output))
        if (opened := common_prefix(output, np.array(preamble.opening))) < len(preamble.opening):
            undecided = opened == len(output)
            return _Rule(self._follow(output, undecided), allowed=preamble.opening[opened : opened + undecided])
        if (start := self._end_of_preamble(preamble, output)) is None:
            nearly = preamble.tail(output).endswith(preamble.end[:-1])
            closing = preamble.single_tokens(preamble.end[-1]) if nearly else []  # No token may run past the marker.
            return _Rule(False, everything=not closing, allowed=closing, banned=self._eos)
        answer = output[start:]
        skipped = next(
            (i for i, token in enumerate(answer[:2].tolist()) if token not in preamble.breaks), len(answer[:2])
        )
        return _Rule(self._follow(answer[skipped:]), allowed=preamble.breaks if skipped == len(answer) < 2 else ())

    def _end_of_preamble(self, preamble: Preamble, output: Array) -> int | None:
        searched, found = self._searched
        length = common_prefix(searched, output)
        found = found and length == len(searched)
        while not found and length < len(output):
            length += 1
            found = preamble.end in preamble.tail(output[:length])
        self._searched = output[:length].copy(), found
        return length if found else None

    def _follow(self, answer: Array, may_fail: bool = False) -> bool:
        """Bring the matcher to the end of `answer`. False if that `may_fail`, and the grammar rejects it."""
        consumed, self._consumed, wanted = self._consumed, None, answer.astype(np.int32, copy=False).tobytes()
        if consumed is None:
            self._matcher, consumed = self._fresh.deep_copy(), b""
        kept = len(consumed) // 4
        if not wanted.startswith(consumed):
            kept = common_prefix(np.frombuffer(consumed, np.int32), answer)
            self._matcher.rollback(len(consumed) // 4 - kept)
        new = answer[kept:].tolist()
        if may_fail and self._matcher.validate_tokens(new) < len(new):
            return False
        self._matcher.consume_tokens(new)
        self._consumed = wanted
        return True
