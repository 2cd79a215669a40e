import csv
import json
import math
import os
import threading

import numpy as np
import pytest
import torch

import modeling
from modeling.cli import main
from modeling.evaluation.tasks import encoding
from tests.support.adapters import save_adapter
from tests.support.setups import load

ROWS = [{"question": f"={n}+{n}?", "choices": ["no", "maybe so", f"{2 * n}"], "answer": "ABC"[n % 3]} for n in range(7)]


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


def ids(lm, text):
    return lm.tokenizer(text, add_special_tokens=False).input_ids


@pytest.mark.parametrize("chat", [False, True])
def test_few_shot_choices(chat, llama, lm):
    result, plain, by_length = modeling.evaluate(lm, ROWS, shots=1, chat=chat), [], []
    for number, (row, record) in enumerate(zip(ROWS[1:], result.examples, strict=True), 1):
        context = f"<s>=0+0? no\n\n{row['question']}"
        if chat:
            context = f"<s><turn>user: =0+0?<turn>assistant: no<turn>user: {row['question']}<turn>assistant:"
        logprobs = [llama.logprobs(ids(lm, context), ids(lm, f" {choice}")).sum().item() for choice in row["choices"]]
        assert record["logprobs"] == pytest.approx(logprobs, abs=1e-3)
        plain.append(np.argmax(logprobs) == number % 3)
        by_length.append(np.argmax(np.array(logprobs) / [len(choice) for choice in row["choices"]]) == number % 3)
    assert result.metrics == pytest.approx({"accuracy": np.mean(plain), "accuracy_norm": np.mean(by_length)})


def test_perplexity_of_texts_and_of_answers(llama, lm):
    total = sum(llama.logprobs([1], ids(lm, text)).sum().item() for text in ("é one", "two"))
    expected = {"perplexity": math.exp(-total / 9), "bits_per_byte": -total / 9 / math.log(2)}
    assert modeling.evaluate(lm, ["é one", "two"]).metrics == pytest.approx(expected, rel=1e-4)
    messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]
    total = llama.logprobs(ids(lm, "<s><turn>user: Hi<turn>assistant:"), ids(lm, " Ho")).sum().item()
    assert modeling.evaluate(lm, [{"messages": messages}]).metrics["perplexity"] == pytest.approx(
        math.exp(-total / 3), rel=1e-4
    )


def test_generated_answers(llama, lm):
    said = lm.tokenizer.decode(llama.greedy(ids(lm, "<s>Say:"), 12), skip_special_tokens=True).split("\n")[0].strip()
    rows = [{"question": "Say:", "answer": answer} for answer in (said, f"{said}.", "other", ["other", said])]
    assert modeling.evaluate(lm, rows, max_new_tokens=12, chat=False).metrics == {
        "exact_match": 0.5,
        "loose_match": 0.75,
    }
    assert (
        modeling.evaluate(
            lm, [{"question": "Say:", "answer": f"So {said[-1]}"}], max_new_tokens=12, chat=False, extract=r"\S"
        ).metrics["exact_match"]
        == 1
    )


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        ({"question": "x" * 2000}, {}, r"the example has \d+ tokens, more than the model's context"),
        ({"question": "x" * 2000}, {"chat": True}, r"the example has \d+ tokens"),
        ({"question": "x" * 10**7}, {}, r"the example has 10,000,0\d\d characters"),
        ({"question": "x" * 400}, {}, "A request .* does not fit in the cache"),
        (
            {"question": "x" * 220},
            {"task": "generate", "max_new_tokens": 64},
            "A request .* max_new_tokens=64 does not fit in the cache",
        ),
        ({"question": "x" * 400}, {"columns": {"text": "question"}}, "A request .* does not fit in the cache"),
    ],
)
def test_an_example_that_is_too_long_is_named_before_any_work(llama, last, options, message):
    lm = load(llama.folder, max_cache_tokens=256)
    with pytest.raises(modeling.ModelingError, match=f"item 41: {message}"):
        modeling.evaluate(lm, [ROWS[0]] * 40 + [ROWS[1] | last], **options)
    assert lm.stats.computed_tokens == 0


def test_plain_preference_pairs_are_scored_as_dpo_does(llama, lm):
    sides = {"chosen": " blue.", "rejected": " green."}
    chosen, rejected = (llama.logprobs(ids(lm, "<s>Sky:"), ids(lm, f"{t}</s>")).sum().item() for t in sides.values())
    implicit, swapped = (
        {k: f"Sky:{t}" for k, t in sides.items()},
        dict(zip(sides, [*sides.values()][::-1], strict=True)),
    )
    assert modeling.evaluate(lm, [implicit]).metrics["margin"] == pytest.approx(chosen - rejected, abs=1e-3)
    result = modeling.evaluate(lm, [{"prompt": "Sky:"} | pair for pair in (sides, sides, swapped)])
    assert [r["margin"] for r in result.examples] == pytest.approx(np.array([1, 1, -1]) * (chosen - rejected), abs=1e-3)
    expected = {"accuracy": (1 + (chosen > rejected)) / 3, "margin": (chosen - rejected) / 3}
    assert (result.task, result.metrics) == ("preference", pytest.approx(expected, abs=1e-3))


@pytest.mark.parametrize("change", ["set_adapter", "update_weights", "unload_adapter", "load_adapter", "tokenizer"])
def test_another_thread_cannot_change_the_model_under_an_evaluation(llama, tmp_path, monkeypatch, change):
    lm, texts = load(llama.folder), [f"text {n}" for n in range(40)]
    lm.load_adapter(save_adapter(llama.folder, tmp_path / "a").folder)
    other, expected = save_adapter(llama.folder, tmp_path / "b", seed=1).folder, modeling.evaluate(lm, texts)
    thread = threading.Thread(
        target={
            "set_adapter": lambda: lm.set_adapter(None),
            "update_weights": lambda: lm.update_weights({"model.norm.weight": torch.ones(64)}),
            "unload_adapter": lambda: lm.unload_adapter("default"),
            "load_adapter": lambda: lm.load_adapter(other),
            "tokenizer": lambda: setattr(lm, "tokenizer", None),
        }[change]
    )

    def score(*arguments, real=encoding.run, **options):
        scores = real(*arguments, **options)
        if not thread.ident:
            thread.start()
            thread.join(0.1)
        return scores

    monkeypatch.setattr(encoding, "run", score)
    assert modeling.evaluate(lm, texts).metrics == pytest.approx(expected.metrics, rel=1e-5)
    thread.join()
    assert lm.tokenizer is None or modeling.evaluate(lm, texts).metrics != pytest.approx(expected.metrics, rel=1e-3)


def test_a_direct_write_to_the_weights_under_an_evaluation_is_an_error(llama, monkeypatch):
    lm = load(llama.folder)
    lm.model.norm.weight.mul_(2)
    modeling.evaluate(lm, ["before"])
    real = encoding.run
    monkeypatch.setattr(encoding, "run", lambda *a, **k: (real(*a, **k), lm.model.norm.weight.mul_(2))[0])
    with pytest.raises(modeling.ModelingError, match="changed during the evaluation"):
        modeling.evaluate(lm, ["text"] * 40)


def test_the_metrics_are_printed_though_the_disk_is_full(llama, tmp_path, monkeypatch, capsys):
    def full(_):
        raise OSError(28, "No space left on device")

    (data := tmp_path / "data.json").write_text(json.dumps(ROWS))
    monkeypatch.setattr(os, "fsync", full)
    assert main(["eval", str(llama.folder), str(data), "--device", "cpu", "--output", str(tmp_path / "out.csv")]) == 1
    out, err = capsys.readouterr()
    assert "accuracy_norm" in out and "No space left" in err


def test_the_command_keeps_text_from_becoming_a_formula(llama, lm, tmp_path, capsys):
    (data := tmp_path / "data.json").write_text(json.dumps(ROWS))
    command = ["eval", str(llama.folder), str(data), "--device", "cpu", "--json", "--output"]
    assert main([*command, str(tmp_path / "out.csv")]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"] == modeling.evaluate(lm, ROWS).metrics
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [row["prompt"] for row in csv.DictReader(file)] == [f"'{row['question']}" for row in ROWS]
    assert main([*command, str(data)]) == 1 and "would be overwritten" in capsys.readouterr().err


def test_escape_sequences_in_data_never_reach_the_terminal(llama, tmp_path, capsys):
    (data := tmp_path / "\x1b[2J.json").write_text(json.dumps(ROWS))
    (images := tmp_path / "a.json").write_text(json.dumps([ROWS[0] | {"image": "\x1b[2J.png"}]))
    assert [main(["eval", str(llama.folder), str(path), "--device=cpu"]) for path in (data, images)] == [0, 1]
    out, err = capsys.readouterr()
    assert "\x1b[2J" not in out + err and r"\x1b[2J.json" in out and r"\x1b[2J.png" in err
