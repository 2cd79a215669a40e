"""Structured output: the options `json_schema`, `regex`, `choices` and `grammar`, as llguidance grammars."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from modeling.api.text.grammar_mask import GrammarMask, Preamble
from modeling.api.text.prompts import SURROGATE, Prompts
from modeling.arrays import Array
from modeling.engine.request import Constraint
from modeling.errors import ModelingError
from modeling.options.sampling import CONSTRAINTS

_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free whitespace a model can fill its whole output with it. A schema's "x-guidance" overrides this."""
_TOKENIZERS: WeakKeyDictionary[Any, dict[tuple[int, ...], Any]] = WeakKeyDictionary()


def constraints(
    encoders: Sequence[Prompts], encoded: Sequence[Array], eos: Sequence[int], options: Mapping[str, Any]
) -> list[Callable[[], Constraint] | None]:
    """A factory of constraints for each prompt, or None. Every grammar is compiled here."""
    given = {name: _per_prompt(name, options[name], len(encoders)) for name in CONSTRAINTS if name in options}
    factories: list[Callable[[], Constraint] | None] = []
    matchers: dict[tuple[Prompts, str, int], tuple[Any, int, list[int]]] = {}
    for index, (encoder, prompt) in enumerate(zip(encoders, encoded, strict=True)):
        chosen = {name: values[index] for name, values in given.items() if values[index] is not None}
        if len(chosen) > 1:
            raise ModelingError(f"Prompt {index} has both {' and '.join(chosen)}. Give one of them.")
        factories.append(None)
        for name, value in chosen.items():
            if options.get("ignore_eos"):
                raise ModelingError(f"{name} ends the output with an EOS, so it cannot go with ignore_eos=True.")
            tokenizer = encoder.need_tokenizer(name)
            if (key := (encoder, name, id(value))) not in matchers:
                ends = list(dict.fromkeys([*eos, *encoder.eos_ids]))
                tokens = _token_bytes(tokenizer, encoder.vocabulary, ends)
                matchers[key] = _matcher(name, value, tokens), tokens.vocab_size, ends
            factories[-1] = partial(GrammarMask, *matchers[key], Preamble.after(tokenizer, prompt))
    return factories


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or (name == "choices" and all(isinstance(item, str) for item in value)):
        return [value] * count
    if len(value) != count:
        raise ModelingError(f"{name} has {len(value)} values for {count} prompts.")
    return value


def _llguidance() -> Any:
    try:
        import llguidance
        import llguidance.hf
    except ImportError as error:
        raise ModelingError("Structured output needs llguidance: install the extra `structured`.") from error
    return llguidance


def _token_bytes(tokenizer: Any, vocabulary: int, eos: list[int]) -> Any:
    """llguidance's form of a tokenizer. It takes most of a second to make."""
    if not eos:
        raise ModelingError("Structured output ends with an EOS, and this model has none.")
    known = _TOKENIZERS.setdefault(tokenizer, {})
    key = (len(tokenizer), vocabulary, *eos)
    if key not in known:
        try:
            known[key] = _llguidance().hf.from_tokenizer(tokenizer, max(vocabulary, len(tokenizer)), eos)
        except ValueError as error:
            raise ModelingError(f"Structured output cannot use this model's tokenizer: {error}") from error
    return known[key]


def _grammar(name: str, value: Any) -> str:
    llguidance = _llguidance()
    if name == "json_schema":
        schema = value.model_json_schema() if hasattr(value, "model_json_schema") else value
        if not isinstance(schema, Mapping | str):
            raise ModelingError(f"json_schema must be a dict, its JSON text or a pydantic class, not {value!r:.60}.")
        text = schema if isinstance(schema, str) else json.dumps(schema, allow_nan=False)
        return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
    texts = value if name == "choices" and isinstance(value, list | tuple) else [value]
    valid = texts and all(isinstance(text, str) and text and not SURROGATE.search(text) for text in texts)
    if not valid or (name == "choices" and isinstance(value, str)):
        kind = "a list of non-empty strings" if name == "choices" else "a non-empty string"
        raise ModelingError(f"{name} must be {kind}, not {value!r:.60}.")
    return llguidance.grammar_from(*(("choice", json.dumps(texts)) if name == "choices" else (name, value)))


def _readable_grammar(name: str, value: Any) -> str:
    try:
        return _grammar(name, value)
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelingError(f"{name} cannot be read: {error}") from error


def checked_grammar(options: Mapping[str, Any]) -> str | None:
    """The grammar of a constraint that is the same for all prompts, checked as far as can be without a tokenizer."""
    given = [name for name in CONSTRAINTS if options.get(name) is not None]
    if len(given) > 1:
        raise ModelingError(f"{' and '.join(given)} cannot go together. Give one of them.")
    if not given:
        return None
    grammar = _readable_grammar(given[0], options[given[0]])
    may_name_tokens = "<" in str(options.get("grammar"))
    if not may_name_tokens and (problems := _llguidance().LLMatcher.validate_grammar_with_warnings(grammar)[1]):
        raise ModelingError(f"{given[0]} cannot be enforced: {'; '.join(problems)}")
    return grammar


def _matcher(name: str, value: Any, tokens: Any) -> Any:
    matcher = _llguidance().LLMatcher(tokens, _readable_grammar(name, value), log_level=0)
    matcher.compute_bitmask()
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise ModelingError(f"{name} cannot be enforced: {'; '.join(problems)}")
    return matcher
