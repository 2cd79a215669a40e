"""A key of a message or of an image is followed, or refused by name."""

import json

import pytest
from PIL import Image

from modeling import ModelingError
from modeling.api.text.chat_template import render
from modeling.cli import main
from tests.support.chat import chat_tokenizer, published_template, save_chat_model, script
from tests.support.setups import load
from tests.support.vision import picture

HI = {"role": "user", "content": "Hi"}


def called(arguments):
    call = {"id": "abc123def", "type": "function", "function": {"name": "add", "arguments": arguments}}
    return [HI, {"role": "assistant", "content": "", "tool_calls": [call]}]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_1", "gptoss", "glm4moe"])
def test_arguments_as_json_text_render_as_the_object_does(name):
    tokenizer, messages = chat_tokenizer(name), called(json.dumps({"a": 1}))
    assert render(tokenizer, messages) == tokenizer.apply_chat_template(called({"a": 1}), tokenize=False)
    assert messages == called('{"a": 1}')


def test_arguments_that_are_no_json_are_refused():
    with pytest.raises(ModelingError, match="message 1 are not JSON"):
        render(chat_tokenizer("qwen2_5"), called("{a: 1"))


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return load(save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen3").folder)


@pytest.mark.parametrize(
    ("message", "named"),
    [
        ({"role": "developer", "content": "Be brief."}, "the role 'developer'"),
        ({"role": "human", "content": "Hello"}, "the role 'human'"),
        (HI | {"name": "Ada"}, '"name"'),
        (HI | {"audio": {"id": "1"}}, '"audio"'),
        ({"role": "assistant", "content": "", "function_call": {"name": "add"}}, '"function_call"'),
        ({"role": "assistant", "content": "So", "prefix": True}, '"prefix"'),
    ],
)
def test_what_the_template_would_drop_is_refused(qwen, message, named):
    for call in (qwen.chat, qwen.stream):
        with pytest.raises(ModelingError, match=f"Message 1 of the conversation has .*{named}"):
            call([HI, message])


def test_tool_calls_need_a_template_that_reads_them(llama):
    with pytest.raises(ModelingError, match='"tool_calls", which this model'):
        load(llama.folder).chat([*called({"a": 1}), HI])


def test_bookkeeping_keys_and_empty_ones_change_nothing(qwen):
    system = {"role": "system", "content": "Be brief."}
    full = [system, HI | {"id": 7, "weight": 0, "name": None, "tool_calls": [], "metadata": {"a": 1}}]
    assert qwen.chat(full, max_new_tokens=3) == qwen.chat([system, HI], max_new_tokens=3)


def test_reasoning_reaches_the_template_under_any_of_its_names(qwen):
    def prompt_tokens(**reasoning):
        before = qwen.stats
        qwen.chat([HI, called({})[1] | reasoning, {"role": "tool", "content": "2"}], max_new_tokens=1)
        return qwen.stats.computed_tokens + qwen.stats.reused_tokens - before.computed_tokens - before.reused_tokens

    assert prompt_tokens(thinking="Let me add.") == prompt_tokens(reasoning_content="Let me add.") > prompt_tokens()


def test_an_answer_ends_where_the_next_turn_opens(tmp_path):
    """As in ChatGLM3, whose template closes no answer."""
    lm = load(save_chat_model(tmp_path, "glm4moe").folder)
    assert "<|user|>" in published_template("glm4moe")
    script(lm, lm.tokenizer.encode("Yes<|user|>More", add_special_tokens=False))
    out = lm.chat([HI], max_new_tokens=9)
    assert (out.text, out.finish_reason) == ("Yes", "eos")


@pytest.mark.parametrize(
    ("part", "message"),
    [
        ({"image": picture(20, 20), "max_pixels": 100}, "'max_pixels' of an image"),
        ({"type": "image_url", "image_url": {"url": "a.png", "detail": "low"}}, "'detail' of an image"),
        ({"image": picture(20, 20), "path": "other.png"}, "given twice, as image and path"),
        ({"image": Image.new("RGB", (20_000, 2))}, "past the limit of 200 to 1"),
    ],
)
def test_an_image_that_would_not_be_read_as_given(vision, part, message):
    with pytest.raises(ModelingError, match=message):
        load(vision("llava").folder).chat([{"role": "user", "content": [{"type": "image", **part}]}])


def test_escape_sequences_do_not_reach_the_terminal(llama, capsys):
    assert main(["generate", str(llama.folder), "Hi", "--image", "\x1b[2Ja.png"]) == 1
    assert "\x1b" not in (said := capsys.readouterr().err) and r"\x1b[2Ja.png" in said
