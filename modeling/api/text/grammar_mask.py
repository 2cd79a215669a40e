"""The tokens that a grammar allows next. A model's reasoning stays free until it ends."""

import functools
import time
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any, NamedTuple, Self

import numpy as np

from modeling.api.text.detokenizer import decode
from modeling.api.text.reasoning import declared_format, reasoning_format
from modeling.api.text.token_bytes import TokenBytes
from modeling.arrays import Array, ceil_div, common_prefix

_CHEAP_MASK_SECONDS = 25e-6
"""While masks take less, one thread makes them sooner than many."""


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
        markers, opening = reasoning_format(tokenizer), []
        if not markers.opened_by(tokenizer, prompt):
            if declared_format(tokenizer) is None or markers.closed_by(tokenizer, prompt):
                return None
            # With channels, the answer's own header starts as the reasoning's does.
            opening = tokenizer.encode(markers.start, add_special_tokens=False)[: 1 if markers.answer else None]
        preamble = cls(tokenizer, opening, markers.answer or markers.end)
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


def _fill_grammar_masks(matchers: list[tuple[Any, int]], vocabulary: int, masks: Array) -> None:
    """llguidance writes masks as wide as the tokenizer's `vocabulary`, which may be larger than the model's."""
    from llguidance.numpy import fill_next_token_bitmask_par

    words = ceil_div(vocabulary, 32)
    written = masks if words == masks.shape[1] and masks.flags.c_contiguous else np.empty((len(masks), words), np.int32)
    address, size, deadline = written.ctypes.data, 4 * words, time.perf_counter() + 8 * _CHEAP_MASK_SECONDS
    for done, (matcher, row) in enumerate(matchers):
        if time.perf_counter() > (deadline := deadline + _CHEAP_MASK_SECONDS):
            fill_next_token_bitmask_par(_threads(), matchers[done:], written)
            break
        matcher.unsafe_compute_mask_ptr(address + row * size, size)
    if written is not masks:
        rows, shared = [row for _, row in matchers], min(words, masks.shape[1])
        masks[rows, :shared], masks[rows, shared:] = written[rows, :shared], 0


class CompiledGrammar(NamedTuple):
    matcher: Any
    """llguidance's, before any token."""
    tokens: TokenBytes
    eos: Sequence[int]
    """Allowed only once the output is whole."""
    stop_tokens: Sequence[int]
    """Ordinary tokens that also end the output. The grammar may allow one as text, which then cuts the output off."""
    check: Callable[[str], str | None] | None
    """Says what is wrong with a whole output, for what the matcher may let through."""


class GrammarMask:
    """A request's `Constraint`. It follows whatever output it is shown, backwards too, as rejected drafts need."""

    def __init__(self, grammar: CompiledGrammar, preamble: Preamble | None) -> None:
        self.grammar, self._preamble = grammar, preamble
        self._matcher: Any = None
        self._error = ""
        self._consumed: bytes | None = None
        """None unless the matcher is known to have taken exactly these int32 tokens."""
        self._followed: bytes | None = None
        """None unless `_consumed` is the constrained text of this whole output, which starts at token `_start`."""
        self._start = 0
        self._searched: tuple[Array, bool] = (np.zeros(0, np.int32), False)
        """Output in which the preamble's end was sought, and whether it ends with it."""

    @classmethod
    def fill_masks(
        cls, constraints: Sequence[Self], outputs: Sequence[Array], masks: Array, indices: Sequence[int]
    ) -> None:
        rules = dict[int, _Rule]()
        for i, (constraint, output) in enumerate(zip(constraints, outputs, strict=True)):
            followed, constraint._followed, whole = constraint._followed, None, output.tobytes()
            if followed == whole[:-4] and whole:  # As for most, one more token of its constrained text.
                constraint._consumed = None
                constraint._matcher.consume_token(output.item(-1))
                constraint._consumed, constraint._followed = whole[4 * constraint._start :], whole
            else:
                rules[i] = constraint._rule(output)
        by_width: dict[int, list[tuple[Any, int]]] = {}
        for i, (constraint, idx) in enumerate(zip(constraints, indices, strict=True)):
            if i not in rules or rules[i].grammar:
                by_width.setdefault(len(constraint.grammar.tokens.tokens), []).append((constraint._matcher, idx))
        for width, matchers in by_width.items():
            _fill_grammar_masks(matchers, width, masks)
        for i, constraint in enumerate(constraints):
            if i in rules or constraint.grammar.stop_tokens or constraint._matcher.is_error():
                constraint._adjust(masks[indices[i]].view(np.uint32), rules.get(i, _Rule(True)))

    def _adjust(self, mask: Array, rule: _Rule) -> None:
        matcher, grammar = self._matcher, self.grammar
        if rule.grammar and matcher.is_error():  # The request ends, and `outcome` says why.
            rule = _Rule(False, allowed=grammar.eos)
            self._consumed, self._followed, self._error = None, None, matcher.get_error()
        elif rule.grammar and grammar.stop_tokens and matcher.is_accepting():
            rule = rule._replace(allowed=[*rule.allowed, *grammar.stop_tokens])
        if not rule.grammar:
            mask[:] = 0xFFFFFFFF * rule.everything
        for token in (token for token in (*rule.allowed, *rule.banned) if token // 32 < len(mask)):
            bit = np.uint32(1 << token % 32)
            mask[token // 32] = mask[token // 32] & ~bit if token in rule.banned else mask[token // 32] | bit

    def answer_start(self, output: Array) -> int | None:
        """Where the constrained text starts in `output`, or None if it has not been seen to."""
        if (preamble := self._preamble) is None:
            return 0
        if (opened := common_prefix(output, np.array(preamble.opening))) < len(preamble.opening):
            return 0 if opened < len(output) else None
        if (start := self._end_of_preamble(preamble, output)) is None:
            return None
        breaks = len(list(takewhile(preamble.breaks.__contains__, output[start : start + 2].tolist())))
        return start + breaks if breaks == 2 or start + breaks < len(output) else None

    def spelling(self, output: Array) -> tuple[int | None, TokenBytes]:
        """A `Detokenizer`'s switch: constrained text is exactly what its tokens spell, special ones included."""
        return self.answer_start(output), self.grammar.tokens

    def outcome(self, output: Array) -> tuple[str, str | None]:
        """The finish reason and the error of an `output` whose last token ended it."""
        start = self.answer_start(output)
        answer = output[start:-1] if start is not None else output[:0]
        if start is not None and self._follow(answer, may_fail=True) and self._matcher.is_accepting():
            problem = self.grammar.check and self.grammar.check(self.grammar.tokens.text(answer))
            return ("error", f"The output breaks its schema: {problem}") if problem else ("eos", None)
        if output[-1] in self.grammar.stop_tokens:
            return "stop", None
        return "error", f"The constraint failed after {len(answer)} tokens: {self._error:.400}"

    def _rule(self, output: Array) -> _Rule:
        if (start := self.answer_start(output)) is not None:
            self._follow(output[start:])
            self._start, self._followed = start, output.tobytes()
            return _Rule(True)
        preamble = self._preamble
        assert preamble
        if len(output) < len(preamble.opening):  # Reasoning or answer: it may still be either.
            return _Rule(self._follow(output, may_fail=True), allowed=[preamble.opening[len(output)]])
        if self._end_of_preamble(preamble, output) is not None:
            return _Rule(self._follow(output[:0]), allowed=preamble.breaks)
        nearly = preamble.tail(output).endswith(preamble.end[:-1])
        closing = preamble.single_tokens(preamble.end[-1]) if nearly else []  # No token may run past the marker.
        return _Rule(False, everything=not closing, allowed=closing, banned=self.grammar.eos)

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
        consumed, wanted = self._consumed, answer.astype(np.int32, copy=False).tobytes()
        self._followed = self._consumed = None
        if consumed is None:
            self._matcher, consumed = self.grammar.matcher.deep_copy(), b""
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
