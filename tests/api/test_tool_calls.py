"""Tool calls are read back as the published chat templates write them."""

import functools
import json

import pytest

from modeling.api.text.chat_template import render
from modeling.api.text.tool_calls import tool_call_parser
from tests.support.chat import TOOLS, chat_tokenizer, save_chat_model, script
from tests.support.setups import load

ONE_CALL_A_TURN = ["llama3_1", "llama3_2", "gptoss"]
TEMPLATES = [
    *ONE_CALL_A_TURN,
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "qwen3_coder_v2", "nemotron_3_nano"),
    *("mistral_7b_v0_3", "mistral_nemo", "mistral_medium_3_5", "gemma4", "gemma4_v2", "gemma4_v10"),
    *("glm4moe", "glm4_7", "glm5_3", "deepseekv3", "deepseekv3_v5", "deepseekv4_1_flash"),
]
ARGUMENTS = {
    "zip-code": "75001",
    "code": '  if a < b: print("é", {"x":None})\n',
    "days": 3,
    "exact": False,
    "more": [1.5, True, None, {"a": "b"}],
}
TYPES = dict(zip(ARGUMENTS, ("string", "string", "integer", "boolean", "array"), strict=True))
PROPERTIES = {key: {"type": name, "description": "."} for key, name in TYPES.items()}
FUNCTION = {"name": "maps.look-up", "description": ".", "parameters": {"type": "object", "properties": PROPERTIES}}
CALLS = [{"name": "maps.look-up", "arguments": ARGUMENTS}, {"name": "ping", "arguments": {}}]
QUESTION = [{"role": "user", "content": "Question"}]


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    save_chat_model(folder, "qwen3", hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    return load(folder, max_cache_tokens=4096)


@pytest.fixture
def answer(shared):
    """Gives the completion of a model that writes a text under a template."""

    def answer(template, text, messages=QUESTION, **options):
        shared.tokenizer = tokenizer = _tokenizer(template)
        script(shared, [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_token_id])
        return shared.chat(messages, max_new_tokens=999, **options)

    return answer


_tokenizer = functools.cache(chat_tokenizer)


@pytest.mark.parametrize("template", TEMPLATES)
def test_what_a_template_writes_is_read_back(template):
    tokenizer, tools = _tokenizer(template), [{"type": "function", "function": FUNCTION}]
    calls = CALLS[:1] if template in ONE_CALL_A_TURN else CALLS
    listed = [{"id": f"abcdefgh{i}", "function": call, "type": "function"} for i, call in enumerate(calls)]
    whole = render(tokenizer, [*QUESTION, {"role": "assistant", "content": "", "tool_calls": listed}], tools=tools)
    prompt = render(tokenizer, QUESTION, tools=tools, add_generation_prompt=True)
    written = whole.rpartition("</think>")[2] if "</think>" in whole else whole.removeprefix(prompt)
    written = written.rpartition("Question")[2].rstrip().removesuffix("</s>").removesuffix("<|eot_id|>")
    found, rest = tool_call_parser(tokenizer).parse(written, tools)
    assert json.dumps(found, sort_keys=True) == json.dumps(calls, sort_keys=True)
    assert rest in ("", "model")


@pytest.mark.parametrize(
    ("template", "text", "reasoning"),
    [
        ("qwen3", '<think>Hm.</think>Wait.\n<tool_call>\n{"name": "add", "arguments": {"a": 2}}\n</tool_call>', "Hm."),
        ("smollm2", 'Wait.<tool_call>{"arguments": "{\\"a\\": 2}", "name": "add"}</tool_call>', None),
        ("mistral_medium_3_5", 'Wait.[TOOL_CALLS]add[ARGS]{"a": 2}', None),
        ("gemma4", "Wait.<|tool_call>call:add{a:2}<tool_call|><|tool_response>never written", None),
        ("glm4moe", "Wait.<tool_call>add\n<arg_key>a</arg_key>\n<arg_value>2</arg_value>\n</tool_call>", None),
        (
            "gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>Wait.<|end|>"
            '<|start|>assistant<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"a":2}<|call|>never',
            "Hm.",
        ),
    ],
)
def test_content_leaves_out_the_calls(template, text, reasoning, answer):
    output = answer(template, text, tools=TOOLS if template != "smollm2" else None)
    assert (output.tool_calls, output.content) == ([{"name": "add", "arguments": {"a": 2}}], "Wait.")
    assert output.reasoning == reasoning and "add" in output.text and "never" not in output.text


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", '<tool_call>{"name": "add", "arguments": {"a": }}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "add", "arguments": [2]}</tool_call>'),
        ("qwen3", '<tool_call>{"name": "add"}</tool_call><tool_call>{"name": "ad'),
        ("qwen3_coder", "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<param"),
        ("llama3_1", 'Write {"name": "add", "parameters": {}} to call it.'),
    ],
)
def test_what_is_no_whole_call_stays_content(template, text, answer):
    output = answer(template, text)
    assert (output.tool_calls, output.content) == ([], text)


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "deepseekv3", "gemma4", "gptoss"])
def test_the_calls_of_a_completion_can_go_into_the_next_prompt(template):
    bare, arguments = CALLS[0], json.dumps(ARGUMENTS, ensure_ascii=False)
    forms = [bare, *({"type": "function", "function": call} for call in (bare, bare | {"arguments": arguments}))]
    turns = ([*QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}] for call in forms)
    assert len({render(_tokenizer(template), messages) for messages in turns}) == 1


def test_a_call_within_the_reasoning_is_not_made(answer):
    call = '<tool_call>{"name": "add"}</tool_call>'
    assert not answer("qwen3", f"<think>{call}</think>No.").tool_calls
    assert not answer("qwen3", f"<think>{call}").tool_calls


def test_the_schema_says_whether_digits_are_a_string(answer):
    def add(a: str):
        """Add.

        Args:
            a: A.
        """

    text = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n</function>\n</tool_call>"
    found = [answer("qwen3_coder", text, tools=tools).tool_calls[0]["arguments"] for tools in ([add], TOOLS, None)]
    assert found == [{"a": "2"}, {"a": 2}, {"a": 2}]


@pytest.mark.parametrize("template", ["qwen3", "llama3_1", "gptoss"])
def test_chat_continues_a_last_assistant_message(template, shared):
    vars(shared.model).pop("logits", None)
    shared.tokenizer = tokenizer = _tokenizer(template)
    messages, options = [*QUESTION, {"role": "assistant", "content": "It is"}], {"max_new_tokens": 4, "logprobs": True}
    ids = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    (expected,) = shared.complete([ids], **options)
    output = shared.chat(messages, **options)
    assert (output.token_ids, output.prompt_tokens) == (expected.token_ids, len(ids))
    assert "".join(shared.stream(messages, max_new_tokens=4)) == expected.text
    empty = shared.chat([*QUESTION, {"role": "assistant", "content": ""}], max_new_tokens=4)
    assert empty == shared.chat(QUESTION, max_new_tokens=4)
