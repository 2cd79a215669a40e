"""Chat data is scored as it is trained: TRL's trainers are the oracle."""

import json
import math

import pytest

import modeling
from modeling.evaluation.tasks import encoding
from tests.support.chat import TOOLS, chat_tokenizer, save_chat_model
from tests.support.setups import load

trl, datasets, peft = map(pytest.importorskip, ("trl", "datasets", "peft"))

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
WITH_TOOLS = ["qwen3", "qwen3_5_think", "gptoss", "glm4moe", "qwen2_5", "llama3_1"]
TEMPLATES = [*WITH_TOOLS, "deepseek_r1_distill", "gemma3"]


def rows(template, form):
    def answer(text, thought):
        return {
            "role": "assistant",
            "content": text,
            "thinking" if template == "gptoss" else "reasoning_content": thought,
        }

    first, second = ({"role": "user", "content": text} for text in ("2+2?", "And 3+3?"))
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": 2}}}
    use = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "name": "add", "content": "4"}]
    found = [
        ([first], [{"role": "assistant", "content": "Four"}], None),
        ([first, answer("4", "Easy.")], None, None),
        ([first, answer("4", "Easy."), second], [answer("6", "Add them.")], None),
        *([([first], [*use, answer("It is 4", "Done.")], TOOLS)] if template in WITH_TOOLS else []),
    ]
    found = [
        (prompt, ending, tools) if ending else (prompt[:-1], prompt[-1:], tools) for prompt, ending, tools in found
    ]
    return [
        ({"prompt": prompt, "completion": ending} if form == "completion" else {"messages": prompt + ending})
        | {"tools": json.dumps(tools or []), "chat_template_kwargs": {"enable_thinking": number != 0}}
        for number, (prompt, ending, tools) in enumerate(found)
    ]


def settings(folder, **more):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_strategy": "no", "gradient_checkpointing": False}
    return {"output_dir": str(folder), "use_cpu": True, "bf16": False, "max_length": None, **quiet, **more}


def quick(*cases):
    every = [(template, form) for template in TEMPLATES for form in ("completion", "assistant")]
    return [pytest.param(*case, marks=[] if case in cases else [pytest.mark.slow]) for case in every]


@pytest.mark.parametrize(("template", "form"), quick(("qwen3", "completion"), ("qwen3", "assistant")))
def test_the_log_of_perplexity_is_the_trainers_eval_loss(template, form, tmp_path):
    save_chat_model(tmp_path / "base", template, **SMALL)
    data, lora = rows(template, form), TEMPLATES.index(template) % 2 == 0
    dataset = datasets.Dataset.from_list(data, on_mixed_types="use_json")
    steps = {"max_steps": 4, "save_steps": 2, "eval_steps": 2, "eval_strategy": "steps", "eval_on_start": True}
    config = trl.SFTConfig(
        **settings(tmp_path / "run", **steps), learning_rate=0.02, assistant_only_loss=form == "assistant"
    )
    adapter = peft.LoraConfig(r=4, target_modules="all-linear", task_type="CAUSAL_LM") if lora else None
    trainer = trl.SFTTrainer(
        str(tmp_path / "base"), config, train_dataset=dataset, eval_dataset=dataset, peft_config=adapter
    )
    trainer.train()
    losses = {entry["step"]: entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry}

    (path := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, data)))
    options = {"turns": "all" if form == "assistant" else None, "base": None if lora else tmp_path / "base"}
    result = modeling.sweep(tmp_path / "run", path, device="cpu", progress=False, **options)
    assert {row.step: math.log(row.metrics["perplexity"]) for row in result.rows} == pytest.approx(losses, abs=1e-3)
    assert result.best.step == min(losses, key=losses.get) == 4


def test_preference_pairs_are_scored_as_the_dpo_trainer_does(tmp_path):
    save_chat_model(tmp_path, "qwen3", **SMALL)
    other = [{"role": "assistant", "content": "Five, I think"}]
    data = [{"prompt": r["prompt"], "chosen": r["completion"], "rejected": other} for r in rows("qwen3", "completion")]
    dataset = datasets.Dataset.from_list(data, on_mixed_types="use_json")
    config = trl.DPOConfig(**settings(tmp_path / "run"))
    logged = trl.DPOTrainer(str(tmp_path), args=config, train_dataset=dataset, eval_dataset=dataset)
    logged.evaluate()
    chosen, rejected = (logged.state.log_history[-1][f"eval_logps/{side}"] for side in ("chosen", "rejected"))
    assert modeling.evaluate(load(tmp_path), data).metrics["margin"] == pytest.approx(chosen - rejected, abs=1e-2)


def test_chat_choices_are_scored_through_the_end_of_the_turn(tmp_path):
    tiny, tokenizer = save_chat_model(tmp_path, "qwen3", **SMALL), chat_tokenizer("qwen3")
    head, block = "<|im_start|>user\nUp?<|im_end|>\n<|im_start|>assistant\n", "<think>\n\n</think>\n\n"
    lm, row = load(tmp_path), {"question": "Up?", "choices": ["yes", "no"], "answer": "no"}
    for thinking, context, opening in (None, head, block), (False, head + block, ""):
        (record,) = modeling.evaluate(lm, [row], chat=True, enable_thinking=thinking).examples
        endings = [tokenizer.encode(f"{opening}{choice}<|im_end|>\n") for choice in row["choices"]]
        expected = [tiny.logprobs(tokenizer.encode(context), ending).sum().item() for ending in endings]
        assert record["logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3"])
def test_all_turns_of_a_template_that_trl_does_not_know(template, tmp_path, monkeypatch):
    save_chat_model(tmp_path, template, **SMALL)
    lm, messages = load(tmp_path), rows(template, "assistant")[2]["messages"]
    one_by_one = modeling.evaluate(lm, [{"messages": messages[:2]}, {"messages": messages}])
    monkeypatch.setattr(encoding, "training_template", lambda _: None)
    result = modeling.evaluate(lm, [{"messages": [*messages, messages[0]]}], turns="all")
    assert result.metrics == pytest.approx(one_by_one.metrics, rel=1e-4)
    assert ("does not read reasoning_content" if template == "qwen2_5" else "rewrites earlier turns") in result.notes[0]


@pytest.mark.parametrize("template", ["deepseek_r1_distill", "qwen3"])
def test_reasoning_that_the_template_drops_gets_a_note(template, tmp_path):
    save_chat_model(tmp_path / "base", template, **SMALL)
    answer = {"role": "assistant", "content": "<think>Add one.</think>2"}
    data = [{"messages": [{"role": "user", "content": "1+1?"}, answer]}]
    lm, drops = load(tmp_path / "base"), template != "qwen3"
    assert any("drops the reasoning" in note for note in modeling.evaluate(lm, data).notes) == drops
    assert not any("drops the reasoning" in note for note in modeling.evaluate(lm, data, turns="all").notes)
    save_chat_model(tmp_path / "run" / "checkpoint-1", template, **SMALL)
    swept = modeling.sweep(tmp_path / "run", data, base=tmp_path / "base", device="cpu", progress=False)
    assert any("drops the reasoning" in note for note in swept.notes) == drops
