import json

import numpy as np
import pytest

from modeling import ModelingError
from modeling.api.text.chat_template import end_of_turn
from modeling.api.text.reasoning import reasoning_format
from tests.support.chat import TOOLS, chat_tokenizer, save_chat_model, script
from tests.support.setups import load

QUESTION = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen3").folder


def encode(tokenizer, text):
    return tokenizer(text, add_special_tokens=False).input_ids


def test_the_chat_arguments_reach_the_template(qwen):
    lm, other = load(qwen), [{"role": "user", "content": "Bye"}]
    for ours, theirs in [
        ({"tools": TOOLS}, {"tools": TOOLS}),
        ({"enable_thinking": False}, {"enable_thinking": False}),
        ({"chat_template_kwargs": {"enable_thinking": False}, "tools": []}, {"enable_thinking": False}),
    ]:
        ids = lm.tokenizer.apply_chat_template([QUESTION, other], add_generation_prompt=True, **theirs)["input_ids"]
        expected = [out.token_ids for out in lm.complete(ids, max_new_tokens=6)]
        assert [out.token_ids for out in lm.chat([QUESTION, other], max_new_tokens=6, **ours)] == expected
        one = lm.chat(QUESTION, max_new_tokens=6, **ours)
        assert one.token_ids == expected[0] != lm.chat(QUESTION, max_new_tokens=6).token_ids
        assert "".join(lm.stream(QUESTION, max_new_tokens=6, **ours)) == one.text
    assert len(lm.chat([QUESTION], max_new_tokens=1)) == 1


def test_chat_arguments_are_honoured_or_refused(qwen, llama):
    lm, plain = load(qwen), load(llama.folder)
    for message, call in {
        "never reads enable_thinkng": lambda: lm.chat(QUESTION, chat_template_kwargs={"enable_thinkng": False}),
        "never reads tools": lambda: plain.chat(QUESTION, tools=TOOLS),
        "never reads enable_thinking": lambda: plain.chat(QUESTION, enable_thinking=True),
        "twice": lambda: lm.chat(QUESTION, enable_thinking=True, chat_template_kwargs={"enable_thinking": False}),
        "cannot set tokenize": lambda: lm.chat(QUESTION, chat_template_kwargs={"tokenize": True}),
        "tools must be a list": lambda: lm.chat(QUESTION, tools=TOOLS[0]),
        "True or False": lambda: lm.chat(QUESTION, enable_thinking="no"),
        "needs a list of messages": lambda: lm.stream("Hi", enable_thinking=False),
        "conversation 1 has": lambda: lm.chat([QUESTION, [{"role": "user", "content": "a" * 5000}]]),
    }.items():
        with pytest.raises(ModelingError, match=message):
            call()
    assert plain.chat(QUESTION, enable_thinking=False, max_new_tokens=2) == plain.chat(QUESTION, max_new_tokens=2)


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "gptoss",
        "glm4moe",
        "glm4_7",
        "gemma4_v5",
        "mistral_large_4",
        "muse_glimmer",
        "inkling",
    ],
)
@pytest.mark.parametrize("thought", ["Let me sée.", None])
def test_reasoning_is_parted_from_what_the_template_writes(name, thought):
    tokenizer = chat_tokenizer(name)
    answer = {"role": "assistant", "content": "It is 4."}
    answer |= {"reasoning_content": thought, "thinking": thought} if thought else {}
    head = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)
    whole = tokenizer.apply_chat_template([*QUESTION, answer], tokenize=False)
    if not whole.startswith(head):  # GLM-4.7 writes an answer without reasoning as it does with thinking off.
        head = tokenizer.apply_chat_template(
            QUESTION, add_generation_prompt=True, tokenize=False, enable_thinking=False
        )
    prompt = np.array(encode(tokenizer, head))

    def split(until):
        output = np.array(encode(tokenizer, whole[len(head) : whole.rindex(until) + len(until)]))
        text = tokenizer.decode(output, skip_special_tokens=True)
        return reasoning_format(tokenizer).split(tokenizer, prompt, output, text)

    assert split("It is 4.") == (thought, "It is 4.")
    assert not thought or split("Let me") == ("Let me", "")


@pytest.mark.parametrize(
    ("output", "options", "parts"),
    [
        ("<think>\nHm.\n</think>\n\nFour", {}, ("Hm.", "Four")),
        ("Hm.</think>Four", {}, ("Hm.", "Four")),
        ("<think>Hm.</think>Four. Five", {"stop": ". F"}, ("Hm.", "Four")),
        ("<think>Hm. Ha</think>Four", {"stop": " H"}, ("Hm.", "")),
        ("Write </think>", {"enable_thinking": False}, (None, "Write </think>")),
        (" Four", {}, (None, " Four")),
    ],
)
def test_a_completion_has_its_reasoning_and_content(qwen, output, options, parts):
    lm = load(qwen)
    script(lm, encode(lm.tokenizer, output + "</s>"))
    out = lm.chat(QUESTION, **options)
    assert (out.reasoning, out.content) == parts
    assert out.text == output.split(options.get("stop", "never"))[0]


@pytest.mark.parametrize("file", ["tokenizer_config.json", "config.json", "generation_config.json", "template"])
def test_an_end_of_turn_that_one_file_knows_ends_the_output(tmp_path, file):
    save_chat_model(tmp_path, "qwen3")
    end = "<|im_end|>" if file == "template" else "<|im_start|>"
    ids = encode(chat_tokenizer("qwen3"), f"Four{end} and on")
    if file != "template":
        change = {"eos_token": end} if file.startswith("tokenizer") else {"eos_token_id": ids[4]}
        (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | change))
    lm = load(tmp_path)
    script(lm, ids)
    out = lm.chat(QUESTION, max_new_tokens=9)
    assert (out.text, out.finish_reason, out.token_ids) == ("Four", "eos", ids[:5])
    script(lm, ids)
    assert lm.chat(QUESTION, max_new_tokens=9, ignore_eos=True).token_ids == ids[:9]


@pytest.mark.parametrize(
    ("name", "token"),
    [
        ("gemma3", "<end_of_turn>"),
        ("gptoss", "<|return|>"),
        ("llama3_1_v2", "<|eot_id|>"),
        ("phi3", "<|end|>"),
        ("inkling", "<|content_model_end_sampling|>"),
        ("glm4moe", None),
    ],
)
def test_the_end_of_turn_of_published_templates(name, token):
    tokenizer = chat_tokenizer(name)
    assert end_of_turn(tokenizer) == (token and tokenizer.convert_tokens_to_ids(token))
