"""Where a context ends and its continuation starts, in tokens."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modeling.api.scoring import Scored
from modeling.api.text.prompts import PromptEncoder
from modeling.arrays import Array, common_prefix
from modeling.errors import ModelingError, unknown


def _joint(encoder: PromptEncoder, context: str, continuation: str, what: str) -> tuple[Array, int]:
    """The text is encoded whole. A token that spans the join is scored, so all of the continuation is."""
    head, tokens = encoder.unclosed(context, f"the context of {what}"), encoder.unclosed(context + continuation, what)
    return tokens, common_prefix(head, tokens) if continuation else len(tokens)


def _lm_eval(encoder: PromptEncoder, context: str, continuation: str, what: str) -> tuple[Array, int]:
    """The context without its trailing whitespace is encoded alone, and whatever lies past its length is scored."""
    if not context.strip():
        tokens = encoder.encode(context + continuation, what, special_tokens=False)
        return tokens, int(tokens[:1].tolist() == encoder.opening(what).tolist())
    head = encoder.encode(context.rstrip(), f"the context of {what}")
    tail = encoder.encode(context + continuation, what)[len(head) :]
    if continuation and not len(tail):
        raise ModelingError(
            f"Under lm-eval's rule {what} has nothing to score: {continuation!r:.40} joins the context's last token."
        )
    return np.concatenate([head, tail]), len(head)


RULES: dict[str, Callable[[PromptEncoder, str, str, str], tuple[Array, int]]] = {"joint": _joint, "lm-eval": _lm_eval}


def encode_pair(encoder: PromptEncoder, context: Any, continuation: Any, what: str, boundary: str = "joint") -> Scored:
    """The tokens of a context and its continuation, with no check of their length."""
    if isinstance(context, str) and isinstance(continuation, str):
        tokens, start = RULES[boundary](encoder, context, continuation, what)
    else:
        head = encoder.unclosed(context, f"the context of {what}")
        tail = encoder.encode(continuation, f"the continuation of {what}", special_tokens=False)
        tokens = np.concatenate([head, tail])
        start = len(head)
    if start == len(tokens):
        raise ModelingError(f"The continuation of {what} is empty.")
    if start == 0 and not isinstance(context, str):
        raise ModelingError(f"The context of {what} is empty: the first scored token needs one before it.")
    return _opened(encoder, tokens, start, what)


def encode_text(encoder: PromptEncoder, text: str, what: str) -> Scored:
    """A whole text, with all that follows the tokenizer's opening tokens scored: an EOS too, if it appends one."""
    tokens = encoder.encode(text, what)
    if not text or (start := common_prefix(encoder.unclosed("", what), tokens)) == len(tokens):
        raise ModelingError(f"{what} is empty.")
    return _opened(encoder, tokens, start, what)


def _opened(encoder: PromptEncoder, tokens: Array, start: int, what: str) -> Scored:
    """Text with no token before the first scored one is opened with BOS, or failing that EOS."""
    if start == 0:
        opening, start = encoder.opening(what), 1
        if len(tokens) == 1 or tokens[0] != opening[0]:
            tokens = np.concatenate([opening, tokens])
    return Scored(tokens, start, encoder.adapter)


def encode_pairs(encoders: Sequence[PromptEncoder], pairs: Sequence[Any], boundary: str) -> list[Scored]:
    if not isinstance(boundary, str) or boundary not in RULES:
        raise unknown("boundary", boundary, RULES)
    texts: dict[PromptEncoder, list[str]] = {}
    for index, (encoder, pair) in enumerate(zip(encoders, pairs, strict=True)):
        if not isinstance(pair, list | tuple) or len(pair) != 2:
            raise ModelingError(f"pair {index} must be (context, continuation), not {pair!r:.60}.")
        for part in pair:
            encoder.refuse_oversized(part, f"pair {index}")
        if isinstance(pair[0], str) and isinstance(pair[1], str):
            texts.setdefault(encoder, []).extend([pair[0] if boundary == "joint" else pair[0].rstrip(), "".join(pair)])
    for encoder, batch in texts.items():
        encoder.prepare(batch)
    sequences = []
    for index, (encoder, (context, continuation)) in enumerate(zip(encoders, pairs, strict=True)):
        sequences.append(encode_pair(encoder, context, continuation, f"pair {index}", boundary))
        encoder.fitting(sequences[-1].tokens[:-1], f"pair {index}")
    return sequences
