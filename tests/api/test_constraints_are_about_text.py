"""Any tokens that spell an allowed text may be chosen, and output that ends with "eos" satisfies its constraint."""

import json
import re
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, normalizers

from modeling import ModelingError
from modeling.api.text import json_schema
from tests.support.chat import save_chat_model, wishing
from tests.support.setups import load

jsonschema, _ = map(pytest.importorskip, ("jsonschema", "llguidance"))
PROMPT = [5, 6]
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=30)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("chat"), "qwen2_5").folder


@pytest.fixture(scope="module")
def lm(folder):
    return load(folder, max_cache_tokens=4096)


@pytest.mark.parametrize(
    ("options", "wish"),
    [
        ({"regex": "<tool_call>[a-z]{1,8}</tool_call>"}, "<tool_call>add</tool_call>"),
        ({"regex": r"a<\|im_start\|>b"}, "a<|im_start|>b"),
        ({"choices": ["<think>", "<|im_start|>"]}, "<|im_start|>"),
        ({"json_schema": {"type": "string"}}, '"a</think>b<|im_start|>"'),
        ({"grammar": 'start: "<tool_call>" /[a-z]+/'}, "<tool_call>add"),
        ({"grammar": "start: <tool_call> /[a-z]+/ </tool_call>"}, "<tool_call>add</tool_call>"),
        ({"regex": r"\s+a"}, "\n a"),
    ],
)
def test_the_models_own_tokens_win(folder, options, wish):
    lm = load(folder)
    wishing(lm, PROMPT, wish)
    (out,) = lm.complete([PROMPT], **options)
    assert out.token_ids[:-1] == lm.tokenizer.encode(wish, add_special_tokens=False)
    assert (out.text, out.content, out.reasoning, out.finish_reason) == (wish, wish, None, "eos")
    assert "".join(lm.stream(PROMPT, **options)) == wish


def test_a_marker_may_be_spelled_letter_by_letter(folder):
    lm = load(folder)
    wishing(lm, PROMPT, "<")
    (out,) = lm.complete([PROMPT], regex="<tool_call>")
    assert (out.text, len(out.token_ids)) == ("<tool_call>", 12)


def test_the_tokenizers_normaliser_plays_no_part(folder):
    lm, decomposed = load(folder), "cafe\u0301"
    lm.tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    lm.tokenizer.add_tokens([AddedToken("caf", normalized=True)])
    assert [out.text for out in lm.complete([PROMPT] * 2, regex=[decomposed, "café"])] == [decomposed, "café"]


def test_a_stop_token_ends_a_whole_output_and_cuts_off_any_other(folder):
    lm = load(folder)
    newline = lm.tokenizer.encode("\n", add_special_tokens=False)
    wishing(lm, PROMPT, "ab\ncd")
    outputs = lm.complete([PROMPT] * 2, regex=["ab\ncd", "[a-z]+"], stop_token_ids=newline)
    assert [(out.text, out.finish_reason) for out in outputs] == [("ab", "stop"), ("ab", "eos")]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda schema: {"name": "answer", "strict": True, "schema": schema},
        lambda schema: {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        lambda schema: {"type": "function", "function": {"name": "f", "description": "F.", "parameters": schema}},
        lambda schema: json.dumps({"name": "f", "input_schema": schema}),
    ],
)
def test_a_wrapped_schema_is_that_schema(lm, wrap):
    assert lm.complete([PROMPT], json_schema=wrap({"const": [1, 2]}))[0].text == "[1, 2]"


def chain(length):
    links = {f"a{i}": {"$ref": f"#/$defs/a{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/a0", "$defs": dict(reversed((links | {f"a{length}": {"type": "null"}}).items()))}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "string", "maxlength": 3}}, "Did you mean 'maxLength'"),
        ({"json_schema": {"name": {"type": "string"}}}, "under 'name', which is no keyword"),
        ({"json_schema": {"schema": {"type": "string"}, "required": ["a"]}}, "more beside it"),
        ({"json_schema": {"patternProperties": {"^a$": {}}, "minProperties": 2}}, "a key could come twice"),
        ({"json_schema": chain(4000)}, "limit of 256 levels"),
        ({"json_schema": "[" * 100_000}, "cannot be read"),
        ({"grammar": "start: r0\n" + "".join(f'r{i}: "a" r{i + 1}\n' for i in range(20000))}, "limit of 2,500 rules"),
        ({"regex": "a" * (5 << 20)}, "limit of 4 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(lm, options, message):
    with pytest.raises(ModelingError, match=message):
        lm.complete([PROMPT], **options)


def test_the_limits_are_within_what_llguidance_survives():
    schema = {"type": "null"}
    for _ in range(50):
        schema = {"type": "array", "items": schema}
    rules = "start: r0\n" + "".join(f'r{i}: ((((("a" r{i + 1})?)+)?)+)\n' for i in range(410)) + 'r410: "b"'
    code = "import json, sys; from modeling.api.text.structured_output import checked_grammar as check\n"
    code += "print(all([check(options) for options in json.load(sys.stdin)]))"
    given = json.dumps([{"json_schema": chain(250)}, {"json_schema": schema}, {"grammar": rules}])
    assert subprocess.run([sys.executable, "-c", code], input=given, capture_output=True, text=True).stdout == "True\n"


def test_what_the_masks_let_through_is_not_called_whole(folder, monkeypatch):
    monkeypatch.setattr(json_schema, "for_llguidance", lambda schema: {"type": "integer"})
    wishing(lm := load(folder), PROMPT, "0")
    with pytest.warns(UserWarning, match="breaks its schema"):
        assert lm.complete([PROMPT], json_schema={"type": "integer", "minimum": 1})[0].finish_reason == "error"


@pytest.mark.parametrize(
    ("bounds", "wish"),
    [({"exclusiveMinimum": 0, "maximum": 0.5}, "0"), ({"exclusiveMaximum": -1, "minimum": -1.5}, "-1")],
)
def test_an_exclusive_bound_is_not_reached(folder, bounds, wish):
    wishing(lm := load(folder), PROMPT, wish + "." + "0" * 3 + "1")
    schema = {"type": "number", **bounds}
    jsonschema.validate(json.loads(lm.complete([PROMPT], json_schema=schema)[0].text), schema)
    wishing(lm, PROMPT, wish)
    assert lm.complete([PROMPT], json_schema=schema, max_new_tokens=4)[0].text.startswith(wish + ".")


BOUNDS = st.sampled_from([-10, -1.5, -1, -0.5, 0, 0.5, 1, 1.25, 99])
NUMBERS = st.fixed_dictionaries(
    {"type": st.sampled_from(["number", "integer"])},
    optional=dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), BOUNDS),
)
STRINGS = st.fixed_dictionaries(
    {"type": st.just("string"), "maxLength": st.integers(2, 5)},
    optional={"minLength": st.integers(0, 2), "pattern": st.sampled_from(["^[a-c<>]+$", "é", r"^\w\d$", "^.{2}$"])},
)
SCHEMAS = st.recursive(
    NUMBERS | STRINGS | st.sampled_from([{"enum": ["<think>", 1, None]}, {"type": "boolean"}]),
    lambda inner: (
        st.fixed_dictionaries({"type": st.just("array"), "items": inner, "maxItems": st.integers(1, 2)})
        | st.fixed_dictionaries({"anyOf": st.lists(inner, min_size=2, max_size=2)})
        | st.fixed_dictionaries(
            {"type": st.just("object"), "properties": st.fixed_dictionaries({"a": inner}), "required": st.just(["a"])},
            optional={"additionalProperties": st.just(False), "minProperties": st.integers(1, 3)},
        )
    ),
    max_leaves=3,
)
ATOMS = st.sampled_from(
    ["a", "é", "e\u0301", "[a-c]", "[^a]", "\n", "<think>", "</think>", r"<\|im_start\|>", " ", "."]
)
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: (
        st.tuples(inner, inner).map("".join)
        | st.tuples(inner, inner).map(lambda pair: "({}|{})".format(*pair))
        | inner.map("({}){{1,2}}".format)
    ),
    max_leaves=5,
)
SAMPLED = {"n": 8, "temperature": 3.0, "seed": 0, "max_new_tokens": 40}


@SEEDED
@given(SCHEMAS)
def test_whole_output_is_valid_under_its_schema(lm, schema):
    try:
        outputs = lm.complete([PROMPT], json_schema=schema, **SAMPLED)
    except ModelingError as error:
        assert "cannot be enforced" in str(error)
        return
    for out in outputs:
        assert out.finish_reason != "error", out.error
        if out.finish_reason == "eos":
            jsonschema.validate(json.loads(out.content), schema)


@SEEDED
@given(PATTERNS)
def test_whole_output_matches_its_regex(lm, pattern):
    for out in lm.complete([PROMPT], regex=pattern, **SAMPLED | {"max_new_tokens": 300}):
        assert out.finish_reason == "eos" and re.fullmatch(pattern, out.content), out


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^\p{L}$"},
        {"type": "array", "items": [{"type": "boolean"}], "additionalItems": False},
        {"type": "integer", "minimum": 0, "exclusiveMinimum": True, "maximum": 1},
        {"type": "integer", "minimum": 7, "maximum": 2**63 - 1, "enum": [7]},
    ],
)
def test_older_drafts_and_patterns_that_python_lacks(llama, schema):
    (out,) = load(llama.folder).complete(["a"], json_schema=schema, max_new_tokens=40)
    assert out.finish_reason == "eos"


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"city": "string"}, "'city' but no keyword"),
        ({"type": "boolean", "$id": 5}, "id must be text"),
        ({"const": 12345678901234567890123}, r"2 \*\* 53"),
        ({"type": "integer", "minimum": 2**53 + 1}, r"2 \*\* 53"),
    ],
)
def test_schemas_that_would_mislead_are_refused(llama, schema, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder).complete(["a"], json_schema=schema)
