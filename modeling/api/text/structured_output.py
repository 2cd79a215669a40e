"""Structured output: the options `json_schema`, `regex`, `choices` and `grammar`, as llguidance grammars."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from modeling.api.text import json_schema
from modeling.api.text.grammar_mask import CompiledGrammar, GrammarMask, Preamble
from modeling.api.text.prompts import SURROGATE, PromptEncoder
from modeling.api.text.token_bytes import token_bytes
from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.options.sampling import CONSTRAINTS

MAX_GRAMMAR_BYTES = 4 << 20
MAX_RULES = 2500
"""The most rules and groups in a `grammar`. llguidance recurses along them, and could overflow the stack."""
_LITERALS = re.compile(r'"(?:\\.|[^"\\\n])*+"|(?<=\s)/(?:\\.|[^/\\\n])++/')
"""The strings and regexes in a grammar."""
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free whitespace a model can fill its whole output with it. A schema's "x-guidance" overrides this."""
_ANY_TOKENS = '\n%llguidance {"no_forcing": true}'
"""Without this, text that the grammar dictates could be spelled only by the tokens that the tokenizer would choose."""
_MAX_RECENT = 8
_RECENT: WeakKeyDictionary[Any, dict[Any, CompiledGrammar]] = WeakKeyDictionary()


def constraints(
    encoders: Sequence[PromptEncoder],
    encoded: Sequence[Array],
    ends: Mapping[PromptEncoder, Sequence[int]],
    options: Mapping[str, Any],
) -> list[Callable[[], GrammarMask] | None]:
    """A factory of constraints for each prompt, or None. `ends` are the ids that end an output."""
    given = {name: _per_prompt(name, options[name], len(encoders)) for name in CONSTRAINTS if name in options}
    factories: list[Callable[[], GrammarMask] | None] = []
    compiled: dict[tuple[PromptEncoder, str, int], CompiledGrammar] = {}
    for index, (encoder, prompt) in enumerate(zip(encoders, encoded, strict=True)):
        chosen = {name: values[index] for name, values in given.items() if values[index] is not None}
        if len(chosen) > 1:
            raise ModelingError(f"Prompt {index} has both {' and '.join(chosen)}. Give one of them.")
        factories.append(None)
        for name, value in chosen.items():
            if options.get("ignore_eos"):
                raise ModelingError(f"{name} ends the output with an EOS, so it cannot go with ignore_eos=True.")
            if (key := (encoder, name, id(value))) not in compiled:
                compiled[key] = _compile_or_recall(name, value, encoder, ends[encoder])
            factories[-1] = partial(GrammarMask, compiled[key], Preamble.after(encoder.tokenizer, prompt))
    return factories


def checked_grammar(options: Mapping[str, Any]) -> str | None:
    """The grammar of a constraint that is the same for all prompts, checked as far as can be without a tokenizer."""
    given = [name for name in CONSTRAINTS if options.get(name) is not None]
    if len(given) > 1:
        raise ModelingError(f"{' and '.join(given)} cannot go together. Give one of them.")
    if not given:
        return None
    grammar, _ = _read(given[0], options[given[0]])
    may_name_tokens = "<" in str(options.get("grammar"))
    if not may_name_tokens and (problems := _llguidance().LLMatcher.validate_grammar_with_warnings(grammar)[1]):
        raise ModelingError(f"{given[0]} cannot be enforced: {'; '.join(problems)}")
    return grammar


def _per_prompt(name: str, value: Any, count: int) -> Sequence[Any]:
    if not isinstance(value, list | tuple) or (name == "choices" and all(isinstance(item, str) for item in value)):
        return [value] * count
    if len(value) != count:
        raise ModelingError(f"{name} has {len(value)} values for {count} prompts.")
    return value


def _llguidance() -> Any:
    try:
        import jsonschema  # noqa: F401
        import llguidance
    except ImportError as error:
        raise ModelingError(f"Structured output needs {error.name}: install the extra `structured`.") from error
    return llguidance


def _read(name: str, value: Any) -> tuple[str, Any]:
    """The grammar in llguidance's form, and for a JSON schema also the schema."""
    llguidance, schema = _llguidance(), None
    try:
        if name == "json_schema":
            text = json.dumps(json_schema.for_llguidance(schema := json_schema.read_schema(value)))
        else:
            text = _checked_text(name, value)
        if len(text) > MAX_GRAMMAR_BYTES:
            raise ModelingError(f"{name} is larger than the limit of {MAX_GRAMMAR_BYTES >> 20} MiB.")
        if name == "grammar" and len(re.findall(r"::=|[:(\[]", _LITERALS.sub("", text))) > MAX_RULES:
            raise ModelingError(f"grammar has more than the limit of {MAX_RULES:,} rules and groups.")
        if name == "json_schema":
            return llguidance.LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE), schema
        return llguidance.grammar_from("choice" if name == "choices" else name, text), None
    except (ValueError, TypeError, RecursionError) as error:
        raise ModelingError(f"{name} cannot be read: {error}") from error


def _checked_text(name: str, value: Any) -> str:
    texts = value if name == "choices" and isinstance(value, list | tuple) else [value]
    valid = texts and all(isinstance(text, str) and text and not SURROGATE.search(text) for text in texts)
    if not valid or (name == "choices" and isinstance(value, str)):
        kind = "a list of non-empty strings" if name == "choices" else "a non-empty string"
        raise ModelingError(f"{name} must be {kind}, not {value!r:.60}.")
    return json.dumps(texts) if name == "choices" else value


def _as_lark(grammar: str) -> str:
    """llguidance wraps a regex or a JSON schema in JSON of its own."""
    if not grammar.lstrip().startswith("{"):
        return grammar
    (inner,) = json.loads(grammar)["grammars"]
    return inner.get("lark_grammar") or f"start: %json {json.dumps(inner['json_schema'])}"


def _compile_or_recall(name: str, value: Any, encoder: PromptEncoder, ends: Sequence[int]) -> CompiledGrammar:
    """A schema takes milliseconds to compile, and a batch job or many async calls bring the same one each time."""
    tokenizer = encoder.need_tokenizer(name)
    try:
        key = (name, value if isinstance(value, type) else json.dumps(value), len(tokenizer), encoder.vocabulary, *ends)
    except (TypeError, ValueError, RecursionError):
        return _compile(name, value, encoder, ends)
    recent = _RECENT.get(tokenizer, {})
    if (grammar := recent.get(key)) is None:
        grammar = _compile(name, value, encoder, ends)
        _RECENT[tokenizer] = dict([*recent.items(), (key, grammar)][-_MAX_RECENT:])
    return grammar


def _compile(name: str, value: Any, encoder: PromptEncoder, ends: Sequence[int]) -> CompiledGrammar:
    grammar, schema = _read(name, value)
    tokenizer, llguidance = encoder.need_tokenizer(name), _llguidance()
    if not ends:
        raise ModelingError("Structured output ends with an EOS, and this model has none.")
    added = tokenizer.added_tokens_decoder
    eos = [token for token in dict.fromkeys(ends) if token in added] or [ends[0]]
    # Outside its strings and regexes, a Lark grammar may name an added token as such.
    unquoted = _LITERALS.sub("", grammar) if name == "grammar" else ""
    named = [token for token, entry in added.items() if entry.content[:1] == "<" and entry.content in unquoted]
    tokens = token_bytes(tokenizer, encoder.vocabulary, eos, named)
    limits = llguidance.LLParserLimits(verbose_errors=False)
    try:
        matcher = llguidance.LLMatcher(tokens.llguidance, _as_lark(grammar) + _ANY_TOKENS, log_level=0, limits=limits)
    except (ValueError, KeyError) as error:
        raise ModelingError(f"{name} must be in Lark's or GBNF's syntax.") from error
    matcher.compute_bitmask()
    if problems := [matcher.get_error()] if matcher.is_error() else matcher.get_grammar_warnings():
        raise ModelingError(f"{name} cannot be enforced: {'; '.join(problems):.400}")
    check = None if schema is None else partial(json_schema.violation, json_schema.validator_for(schema))
    return CompiledGrammar(matcher, tokens, eos, [token for token in ends if token not in eos], check)
