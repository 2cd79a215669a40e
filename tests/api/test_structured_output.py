import json
import re
import sys
from typing import Literal

import numpy as np
import pytest

import modeling
from modeling import ModelingError
from modeling.api.text.grammar_mask import GrammarMask
from modeling.api.text.token_bytes import TokenBytes
from tests.support.chat import Wishful, chat_tokenizer, save_chat_model, wishing
from tests.support.setups import GPU_FLOAT32, QUEUED, assert_idle, load

jsonschema, pydantic, _ = map(pytest.importorskip, ("jsonschema", "pydantic", "llguidance"))
SAMPLED = {"temperature": 1.5, "seed": 0, "max_new_tokens": 200}
WORD = {"type": "string", "maxLength": 12}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    age: int = pydantic.Field(ge=0, le=30)


SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "maximum": 120}),
    {"type": "array", "items": WORD, "minItems": 2, "maxItems": 4},
    {"enum": ["red", "grün", "青", 3, None]},
    record(
        price={"type": "number", "exclusiveMinimum": 0, "maximum": 99, "multipleOf": 0.25}, sold={"type": "boolean"}
    ),
    record(day={"type": "string", "format": "date"}, code={"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"}),
    record(city=record(name=WORD, rivers={"type": "array", "items": WORD, "maxItems": 2})),
    {"anyOf": [record(error=WORD), record(result={"type": "integer", "minimum": -5, "maximum": 5})]},
    {"type": "array", "prefixItems": [WORD, {"type": "boolean"}, {"const": "end"}], "items": False, "minItems": 3},
    record(title=WORD, note={"type": ["string", "null"], "maxLength": 9}) | {"required": ["title"]},
    record(pets={"type": "array", "items": {"$ref": "#/$defs/pet"}, "maxItems": 2})
    | {"$defs": {"pet": Pet.model_json_schema()}},
]


def assert_all_valid(outputs, schemas):
    for out, schema in zip(outputs, schemas, strict=True):
        assert out.finish_reason == "eos", out.text
        jsonschema.validate(json.loads(out.content), schema, format_checker=jsonschema.FormatChecker())


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder, max_cache_tokens=8192)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
def test_a_random_model_keeps_to_each_requests_schema(llama, setup):
    lm = load(llama.folder, setup, max_cache_tokens=300)
    assert_all_valid(lm.complete(["Hi"] * 10, json_schema=SCHEMAS, **SAMPLED | {"seed": range(10)}), SCHEMAS)
    assert_idle(lm)


@pytest.mark.slow
def test_200_outputs_of_smollm2_validate():
    lm = modeling.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    questions = [[{"role": "user", "content": "Describe something, as JSON."}]] * 10
    outputs = lm.chat(questions, json_schema=SCHEMAS, n=20, **SAMPLED | {"temperature": 0.8})
    assert len(outputs) == 200 and len({out.text for out in outputs}) > 100
    assert_all_valid(outputs, [schema for schema in SCHEMAS for _ in range(20)])


def test_regex_choices_grammars_and_pydantic_beside_a_free_request(lm):
    choices = ["yes", "yes (really?)", 'n"o\\ [é]']
    given = {
        "regex": [r"[0-9]{3}-[a-f]+x", None, None, None, None, None],
        "choices": [None, choices, None, None, None, None],
        "grammar": [None, None, 'start: "(" start ")" | "1"', 'root ::= "a" [0-2] "b"', None, None],
        "json_schema": [None, None, None, None, Pet, None],
    }
    outputs = lm.complete(["Hi"] * 6, n=8, **given, **SAMPLED)
    texts = [[out.text for out in outputs[start : start + 8]] for start in range(0, 48, 8)]
    assert all(re.fullmatch(r"[0-9]{3}-[a-f]+x", text) for text in texts[0]) and len(set(texts[1]) & set(choices)) > 1
    assert set(texts[1]) <= set(choices) and all(
        text == "(" * (len(text) // 2) + "1" + ")" * (len(text) // 2) for text in texts[2]
    )
    assert set(texts[3]) <= {"a0b", "a1b", "a2b"} and all(Pet.model_validate_json(text) for text in texts[4])
    assert outputs[40:] == lm.complete(["Hi"], n=8, **SAMPLED)
    assert "".join(lm.stream("Hi", choices=choices, **SAMPLED)) == texts[1][0]


def test_the_likeliest_allowed_token_is_taken_and_logprobs_can_be_those_of_the_allowed(llama, lm):
    allowed, prompt = lm.tokenizer.convert_tokens_to_ids(list("abc")), [5, 6, 7]
    exact = llama.logits(prompt)[-1]
    for mode, logprobs in {"raw": exact.log_softmax(0)[allowed], "processed": exact[allowed].log_softmax(0)}.items():
        (out,) = lm.complete([prompt], choices=list("abc"), logprobs=True, logprobs_mode=mode)
        assert out.token_ids[:-1] == [allowed[logprobs.argmax()]] and out.finish_reason == "eos"
        assert out.logprobs[0] == pytest.approx(float(logprobs.max()), abs=1e-4)


def test_output_that_is_cut_off_says_so(lm):
    (out,) = lm.complete(["Hi"], json_schema=SCHEMAS[0], max_new_tokens=5)
    assert (out.text, out.finish_reason) == ('{"nam', "length")


HARMONY = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize(
    ("template", "options", "wish", "reasoning"),
    [
        ("qwen3", {}, "<think>\nHm.\n</think>\n\nmaybe", "Hm."),
        ("qwen3", {}, "maybe", None),
        ("qwen3", {"enable_thinking": False}, "<think>Hm.</think>no", None),
        ("qwen3_5_think", {}, "Hm.</think>maybe", "Hm."),
        ("gptoss", {}, HARMONY + "maybe", "Hm."),
        ("gptoss", {}, "<|channel|>final<|message|>maybe", None),
        ("llama3", {}, "<think>Hm.</think>no", None),
    ],
)
def test_reasoning_stays_free_until_it_ends(template, options, wish, reasoning, drafts, tmp_path, monkeypatch):
    monkeypatch.setitem(modeling.registry.drafters.entries, "wishful", Wishful)
    speculation = {"speculate": "wishful", "draft_tokens": 5} if drafts else {}
    lm, messages = load(save_chat_model(tmp_path, template).folder, **speculation), [{"role": "user", "content": "Hi"}]
    prompt = lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options)["input_ids"]
    wishing(lm, prompt, wish)
    out = lm.chat(messages, choices=["yes", "no"], **options)
    assert (out.reasoning, out.finish_reason) == (reasoning, "eos") and out.content in ("yes", "no")


def test_output_cannot_end_inside_its_reasoning(tmp_path):
    lm, messages = load(save_chat_model(tmp_path, "qwen3").folder), [{"role": "user", "content": "Hi"}]
    wishing(lm, lm.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"], "<think>Hm.")
    assert lm.chat(messages, choices=["yes", "no"], max_new_tokens=20).finish_reason == "length"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "cannot be enforced.*uniqueItems"),
        ({"json_schema": {"type": "integer", "minimum": 3, "maximum": 2}}, "cannot be enforced"),
        ({"json_schema": {"$ref": "#/nowhere"}}, "cannot be enforced"),
        ({"json_schema": "{"}, "json_schema cannot be read"),
        ({"json_schema": {"const": {1}}}, "json_schema cannot be read"),
        ({"json_schema": int}, "must be a dict"),
        ({"regex": "(?=a)b"}, "regex cannot be enforced"),
        ({"regex": ["a", "b"]}, "2 values for 1 prompts"),
        ({"regex": ""}, "non-empty string"),
        ({"choices": []}, "list of non-empty strings"),
        ({"choices": "yes"}, "list of non-empty strings"),
        ({"grammar": "start: missing"}, "grammar cannot be enforced"),
        ({"regex": "a", "choices": ["a"]}, "both regex and choices"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_what_cannot_be_enforced_is_refused_before_any_work(lm, options, message):
    before = lm.stats
    with pytest.raises(ModelingError, match=message):
        lm.complete(["Hi"], **options)
    assert lm.stats == before


def test_a_constraint_that_fails_in_mid_output_costs_only_its_own_request(lm, monkeypatch):
    fill_masks, a = GrammarMask.fill_masks, lm.tokenizer.convert_tokens_to_ids("a")

    def derail(constraints, outputs, *arguments):
        for output in (output for output in outputs if output.tolist() == [a, a]):
            outputs = [np.array([a, a + 1], np.int32) if other is output else other for other in outputs]
        fill_masks(constraints, outputs, *arguments)

    monkeypatch.setattr(GrammarMask, "fill_masks", staticmethod(derail))
    with pytest.warns(UserWarning, match='1 of 2 outputs ended with "error"'):
        failed, fine = lm.complete(["Hi", "Hi"], regex=["a{5}", "b{5}"])
    assert (failed.text, failed.finish_reason, fine.text, fine.finish_reason) == ("aa", "error", "bbbbb", "eos")
    assert "constraint failed after 2 tokens" in failed.error
    with pytest.raises(ModelingError, match="constraint failed"):
        list(lm.stream("Hi", regex="a{5}"))
    assert_idle(lm)


@pytest.mark.parametrize("pattern", ["[a-z ]{40}", "[a-z]{2,31}X", "[A-Za-z ]{1,35}", "( ?[a-c]+){3}", r"[\w\s]{5,60}"])
def test_slices_of_the_vocabulary_change_no_mask(pattern):
    import llguidance

    random = np.random.default_rng(0)
    words = {"".join(random.choice(list("abcz XY_"[: random.integers(3, 9)]), size)) for size in [*range(1, 36)] * 9}
    tokenizer = chat_tokenizer("qwen2_5")
    tokenizer.add_tokens(sorted(words))
    sliced = TokenBytes(tokenizer, len(tokenizer), [tokenizer.eos_token_id], []).llguidance
    grammar = llguidance.grammar_from("regex", pattern)
    for _ in range(10):
        matchers = [llguidance.LLMatcher(one, grammar) for one in (sliced, sliced.with_slices([]))]
        while not matchers[0].is_stopped():
            mask, expected = (matcher.compute_bitmask() for matcher in matchers)
            assert mask == expected
            token = random.choice(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little").nonzero()[0])
            assert all(matcher.consume_token(token) for matcher in matchers)


def test_the_extra_is_named_when_it_is_missing(llama, monkeypatch):
    monkeypatch.setitem(sys.modules, "llguidance", None)
    with pytest.raises(ModelingError, match="extra `structured`"):
        load(llama.folder).complete(["Hi"], regex="a")


def test_a_schema_that_is_changed_between_calls_is_compiled_anew(llama):
    lm, schema = load(llama.folder), {"enum": ["a"]}
    assert [lm.complete(["Hi"], json_schema=schema)[0].text for _ in range(2)] == ['"a"'] * 2
    schema["enum"] = ["b"]
    assert lm.complete(["Hi"], json_schema=schema)[0].text == '"b"'
