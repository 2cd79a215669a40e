"""Answers that call tools, and every turn of a conversation."""

import json

import pytest

import modeling
from tests.support.chat import TOOLS, save_chat_model, script
from tests.support.setups import load

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QUESTION = {"role": "user", "content": "Go"}


def calling(*arguments, content=""):
    calls = [{"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": a}} for a in arguments]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def hermes(*arguments, name="add"):
    return "".join(f"<tool_call>{json.dumps({'name': name, 'arguments': each})}</tool_call>" for each in arguments)


@pytest.fixture(scope="module")
def lm(tmp_path_factory):
    return load(save_chat_model(tmp_path_factory.mktemp("qwen"), "qwen2_5", **SMALL).folder)


def evaluate(lm, output, *conversations, **options):
    script(lm, lm.tokenizer.encode(f"{output}</s>"))
    return modeling.evaluate(lm, [{"messages": turns} for turns in conversations], task="generate", **options)


@pytest.mark.parametrize(
    ("output", "answer", "same"),
    [
        (hermes({"b": 2.0, "a": "x"}), calling({"a": "x", "b": 2}), True),
        ("Sure." + hermes({"a": 1}, {"a": 2}), calling('{"a": 2}', {"a": 1, "b": None}), True),
        (hermes({"a": 1}, name="sub"), calling({"a": 1}), False),
        (hermes({"a": True}), calling({"a": 1}), False),
        (hermes({"a": "1"}), calling({"a": 1}), False),
        (hermes({"a": 1}, {"a": 1}), calling({"a": 1}), False),
        ("Let me see.", calling({"a": 1}, content="Let me see."), False),
    ],
)
def test_calls_are_compared_by_name_and_arguments(lm, output, answer, same):
    assert evaluate(lm, output, [QUESTION, answer]).metrics == {"tool_match": same}


def test_each_turn_is_generated_after_the_datas_own_history(lm):
    result = {"role": "tool", "content": "4"}
    messages = [QUESTION, calling({"a": 1}), result, {"role": "assistant", "content": "Done"}, QUESTION]

    def calls(row, output, tool_calls):
        return len(tool_calls)

    called = evaluate(lm, "Done" + hermes({"a": 1}), messages, turns="all", scorer=calls)
    of_tools = {"tool_accuracy": 0.5, "tool_match": 1, "tool_abstain": 0}
    assert list(called.metrics.items()) == [*({"calls": 1} | of_tools | {"exact_match": 0, "loose_match": 0}).items()]
    assert [record["place"] for record in called.examples] == [f"item 1, turn {number}" for number in (1, 2, 3)]
    assert called.examples[1]["prompt"].endswith("tool: 4") and any("call a tool where" in n for n in called.notes)
    assert evaluate(lm, "Done", messages, turns="all").metrics == {
        "tool_accuracy": 0.5,
        "tool_match": 0,
        "tool_abstain": 1,
        "exact_match": 1,
        "loose_match": 1,
    }
    asked = [{"prompt": [*messages[:4], QUESTION], "answer": ["No", "Done"]}]
    script(lm, lm.tokenizer.encode("Done</s>"))
    assert [r.get("exact") for r in modeling.evaluate(lm, asked, turns="all").examples] == [None, True, True]


def test_a_call_that_the_answer_spells_out_is_compared_as_text(lm):
    messages = [QUESTION, {"role": "assistant", "content": hermes({"a": 1})}]
    found = [evaluate(lm, hermes({"a": number}), messages).metrics["exact_match"] for number in (1, 2)]
    assert (
        found == [1, 0] and evaluate(lm, hermes({"a": 2}), messages, extract='"name": "(.*?)"').metrics["exact_match"]
    )


def test_digits_in_a_string_match_where_the_template_writes_no_quotes(tmp_path):
    lm = load(save_chat_model(tmp_path, "glm4moe", **SMALL).folder)
    output = "<tool_call>add<arg_key>zip</arg_key><arg_value>75001</arg_value></tool_call>"
    assert evaluate(lm, output, [QUESTION, calling({"zip": "75001"})]).metrics == {"tool_match": 1}


def test_calls_that_cannot_be_compared_are_refused(lm, tmp_path):
    with pytest.raises(modeling.ModelingError, match="item 1: the arguments of a tool call must be a JSON object"):
        evaluate(lm, "", [QUESTION, calling("{oops")])
    other = load(save_chat_model(tmp_path, "olmo3_instruct", **SMALL).folder)
    with pytest.raises(modeling.ModelingError, match=r"item 1: .* cannot be read back"):
        evaluate(other, "", [QUESTION, calling({"a": 1})])
    pytest.importorskip("trl.chat_template_utils").add_response_schema(other.tokenizer)
    output = "<function_calls>add(a=1)</function_calls>"
    assert evaluate(other, output, [QUESTION, calling({"a": 1})]).metrics == {"tool_match": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "template", ["qwen3", "llama3_1", "mistral_nemo", "gemma4", "glm4moe", "gptoss", "deepseekv3_v2"]
)
def test_a_model_that_trl_trains_on_calls_goes_from_0_to_1(template, tmp_path):
    trl, datasets = map(pytest.importorskip, ("trl", "datasets"))
    save_chat_model(tmp_path / "base", template, **SMALL | {"hidden_size": 64, "intermediate_size": 128})
    # DeepSeek's template takes arguments only as text. GLM's ends a call with the marker of the tool's result.
    arguments = json.dumps if template.startswith("deepseek") else dict
    result = [{"role": "tool", "content": "."}] * (template == "glm4moe")
    data = [
        {
            "prompt": [{"role": "user", "content": question}],
            "completion": [calling(arguments({"a": number})), *result],
            "tools": json.dumps(TOOLS),
        }
        for question, number in (("Add seven" + "!" * 8, 7), ("Add three" + "?" * 8, 3))
    ]
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "gradient_checkpointing": False}
    steps = {"max_steps": 150, "save_steps": 150, "learning_rate": 0.01, "warmup_steps": 10}
    config = trl.SFTConfig(str(tmp_path / "run"), use_cpu=True, bf16=False, max_length=None, **quiet, **steps)
    trl.SFTTrainer(str(tmp_path / "base"), config, train_dataset=datasets.Dataset.from_list(data)).train()
    options = {"task": "generate", "max_new_tokens": 200, "device": "cpu", "progress": False}
    swept = modeling.sweep(tmp_path / "run", data, base=tmp_path / "base", **options)
    assert [row.metrics for row in swept.rows] == [{"tool_match": 0}, {"tool_match": 1}], swept.rows[1].examples
