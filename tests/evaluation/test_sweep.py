import json
import math
import os
import shutil
import sqlite3

import pytest
from transformers import AutoTokenizer

import modeling
from modeling.attention import AttentionSpec
from modeling.cli import main
from modeling.evaluation import runner
from modeling.evaluation.sweep import shared_model
from tests.support.adapters import save_adapter
from tests.support.chat import chat_tokenizer, save_chat_model
from tests.support.setups import load
from tests.support.sparse import channel_file
from tests.support.tiny import LLAMA, save_tiny

TEXTS = ["<script>alert(1)</script>", "one & two", "three", '"><img src=x>']
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture(scope="module")
def trained(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    return folder, {
        "base": llama,
        "checkpoint-2": save_tiny(folder / "checkpoint-2", LLAMA, 1),
        "checkpoint-10": save_adapter(llama.folder, folder / "checkpoint-10", 2),
        "checkpoint-30": save_adapter(llama.folder, folder / "checkpoint-30", 3, use_dora=True),
    }


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


@pytest.fixture
def calls(monkeypatch):
    made = {"load_base": 0, "run_task": 0, "interrupt at": 0}
    for module, name in ((shared_model, "load_base"), (runner, "run_task")):
        real = getattr(module, name)

        def counted(*arguments, name=name, real=real):
            made[name] += 1
            if made["interrupt at"] == made[name]:
                raise KeyboardInterrupt
            return real(*arguments)

        monkeypatch.setattr(module, name, counted)
    return made


def perplexity(tiny, llama):
    encoded = AutoTokenizer.from_pretrained(llama.folder)(TEXTS).input_ids
    return math.exp(-sum(tiny.logprobs(ids[:1], ids[1:]).sum() for ids in encoded) / len("".join(TEXTS)))


def test_adapters_and_full_weights_with_the_base_loaded_once(run, trained, llama, calls):
    result, expected = modeling.sweep(run, TEXTS, **OPTIONS), {n: perplexity(t, llama) for n, t in trained[1].items()}
    assert [(row.name, row.metrics["perplexity"]) for row in result.rows] == [
        (name, pytest.approx(value, rel=1e-4)) for name, value in expected.items()
    ]
    assert (result.best.name, calls["load_base"]) == (min(expected, key=expected.get), 1)
    assert all(row.interval[0] <= row.change <= row.interval[1] for row in result.rows[1:])
    for row in result.rows[1:]:
        assert row.change == pytest.approx(expected[row.name] / expected["base"], rel=1e-3)
        assert row.verdict == ("better" if row.interval[1] < 1 else "worse" if row.interval[0] > 1 else "unclear")


def test_an_interrupted_sweep_resumes_and_a_changed_input_does_not(run, llama, calls):
    calls["interrupt at"] = 3
    with pytest.raises(KeyboardInterrupt):
        modeling.sweep(run, TEXTS, **OPTIONS)
    first = modeling.sweep(run, TEXTS, **OPTIONS)
    assert (calls["run_task"], calls["load_base"]) == (5, 2)
    calls["interrupt at"] = 0
    assert modeling.sweep(run, TEXTS, **OPTIONS) == first and (calls["run_task"], calls["load_base"]) == (5, 2)

    new = save_adapter(llama.folder, run / "checkpoint-10", 9)
    assert modeling.sweep(run, TEXTS, **OPTIONS).rows[2].metrics["perplexity"] == pytest.approx(
        perplexity(new, llama), rel=1e-4
    )
    assert calls["run_task"] == 6
    assert modeling.sweep(run, TEXTS[::-1], **OPTIONS).rows[0].examples[0]["text"] == TEXTS[-1]
    assert calls["run_task"] == 6


@pytest.mark.parametrize("intact", [0, 8192])
def test_a_damaged_store_is_kept_and_begun_anew_and_any_file_of_a_model_counts(llama, tmp_path, calls, intact):
    folder = shutil.copytree(llama.folder, tmp_path / "checkpoint-1")
    first = modeling.sweep(tmp_path, TEXTS, **OPTIONS)
    content = (store := tmp_path / "sweep" / "results.sqlite").read_bytes()
    store.write_bytes(content[:intact].ljust(len(content), b"\xff"))
    again = modeling.sweep(tmp_path, TEXTS, **OPTIONS)
    assert again.rows == first.rows and "was damaged" in again.notes[0] and calls["run_task"] == 2
    assert len(list((tmp_path / "sweep").glob("*.damaged-*"))) == 1
    (folder / "merges.txt").write_text("")
    assert modeling.sweep(tmp_path, TEXTS, **OPTIONS) == first and calls["run_task"] == 3


def test_a_changed_channel_file_is_noticed(llama, tmp_path, calls):
    shutil.copytree(llama.folder, tmp_path / "checkpoint-1")
    channels, path = channel_file(AttentionSpec(4, 2, 16), layers=2), tmp_path / "channels.json"
    options = OPTIONS | {"attention": "double_sparsity", "attention_options": {"channels": str(path)}}
    for content in (channels, {key: [row[::-1] for row in rows] for key, rows in channels.items() if "proj" in key}):
        path.write_text(json.dumps(content))
        modeling.sweep(tmp_path, TEXTS[:1], **options)
    assert calls["run_task"] == 2


def test_a_checkpoint_that_the_trainer_removes_meanwhile_does_not_cost_the_others(run, monkeypatch):
    def run_task(*arguments, real=runner.run_task):
        shutil.rmtree(run / "checkpoint-10", ignore_errors=True)
        return real(*arguments)

    monkeypatch.setattr(runner, "run_task", run_task)
    result = modeling.sweep(run, TEXTS, **OPTIONS)
    assert [row.step for row in result.rows] == [0, 2, 30] and "No such file" in result.failures["checkpoint-10"]


def test_a_damaged_checkpoint_does_not_cost_the_others(run, llama, tmp_path, capsys):
    (run / "checkpoint-10" / "adapter_model.safetensors").write_bytes(b"")
    (run / "checkpoint-1").mkdir()
    grown = save_tiny(run / "checkpoint-40", LLAMA | {"vocab_size": 300})
    (data := tmp_path / "data.txt").write_text("\n".join(TEXTS))
    assert main(["sweep", str(run), str(data), "--json", "--device", "cpu"]) == 1
    result = json.loads(capsys.readouterr().out)
    assert [row["step"] for row in result["rows"]] == [0, 2, 30, 40]
    assert result["rows"][-1]["metrics"]["perplexity"] == pytest.approx(perplexity(grown, llama), rel=1e-4)
    assert "truncated" in result["failures"]["checkpoint-10"] and "checkpoint-1" in result["failures"]


def test_full_weights_that_do_not_name_their_base(llama, tmp_path):
    for step in (1, 2):
        shutil.copytree(llama.folder, tmp_path / f"checkpoint-{step}")
    result = modeling.sweep(tmp_path, TEXTS, **OPTIONS)
    assert "checkpoint-1 stands in" in result.notes[0] and result.best.name == "checkpoint-1"
    result = modeling.sweep(tmp_path, TEXTS, base=llama.folder, **OPTIONS)
    assert "equal those of the base" in result.notes[0] and "No checkpoint beats the base" in str(result)
    with pytest.raises(modeling.ModelingError, match="no checkpoint-N folder"):
        modeling.sweep(tmp_path / "sweep", TEXTS)


CHATS = [{"messages": [{"role": "user", "content": q}, {"role": "assistant", "content": "Ho"}]} for q in ("Hi", "Hey")]


def test_a_rows_template_does_not_depend_on_its_neighbours(tmp_path, calls):
    base, run = save_chat_model(tmp_path / "base", "qwen2_5").folder, tmp_path / "run"

    def checkpoint(name, template="qwen3"):
        folder = save_adapter(base, run / name, len(name)).folder
        return template and chat_tokenizer(template).save_pretrained(folder)

    def perplexities():
        result = modeling.sweep(run, CHATS, **OPTIONS)
        return {row.name: row.metrics["perplexity"] for row in result.rows}, result

    def alone(name):
        return pytest.approx(modeling.evaluate(load(run / name), CHATS).metrics["perplexity"], rel=1e-5)

    checkpoint("checkpoint-1")
    first, result = perplexities()
    assert first["checkpoint-1"] == alone("checkpoint-1") and "base: It was given the chat template" in result.notes[0]

    checkpoint("checkpoint-2", "qwen2_5")
    checkpoint("checkpoint-3")
    (run / "checkpoint-3" / "tokenizer.json").write_text('{"version": ')
    checkpoint("", None)
    later, result = perplexities()
    assert calls["run_task"] == 5  # Four rows, and one call of `alone`.
    assert first.items() <= later.items() and list(result.failures) == ["checkpoint-3"]
    assert later["checkpoint-2"] == alone("checkpoint-2")
    assert any(note.startswith("final: It has no tokenizer") for note in result.notes)
    chat_tokenizer("qwen3").save_pretrained(run)
    assert later["final"] == alone("")


def test_a_checkpoint_with_no_generation_config_ends_at_its_own_eos(llama, tmp_path):
    first = llama.greedy(AutoTokenizer.from_pretrained(llama.folder)("Say:").input_ids, 1)[0]
    for step, eos in (1, first), (2, 2):
        folder = shutil.copytree(llama.folder, tmp_path / f"checkpoint-{step}")
        (folder / "generation_config.json").unlink()
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": eos}))
    rows = [{"question": "Say:", "answer": "a"}]
    result = modeling.sweep(tmp_path, rows, base=llama.folder, max_new_tokens=1, chat=False, stop="never", **OPTIONS)
    assert [row.examples[0]["finish_reason"] for row in result.rows] == ["length", "eos", "length"]


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_damaged_first_row_and_trainer_state_do_not_cost_the_run(llama, tmp_path, file):
    for name in ("checkpoint-1", "checkpoint-2", ""):
        shutil.copytree(llama.folder, tmp_path / name, dirs_exist_ok=True)
    os.truncate(tmp_path / "checkpoint-1" / file, 100)
    (tmp_path / "trainer_state.json").write_text('{"global_st')
    result = modeling.sweep(tmp_path, TEXTS, **OPTIONS)
    assert [(row.name, row.step) for row in result.rows] == [("checkpoint-2", 2), ("final", 2)]
    assert list(result.failures) == ["checkpoint-1"] and "checkpoint-2 stands in" in result.notes[0]


def test_a_damaged_chat_template_is_not_lent_to_the_base(llama, tmp_path):
    for name in ("checkpoint-1", "checkpoint-2"):
        shutil.copytree(llama.folder, tmp_path / name)
    os.truncate(tmp_path / "checkpoint-1" / "chat_template.jinja", 20)
    chat = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ho"}]}]
    result = modeling.sweep(tmp_path, chat, base=llama.folder, **OPTIONS)
    assert list(result.failures) == ["checkpoint-1"] and len(result.rows) == 2


def test_a_full_disk_does_not_cost_the_table(run, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    def limited(*arguments, real=sqlite3.connect, **options):
        (database := real(*arguments, **options)).execute("PRAGMA max_page_count = 2")
        return database

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(sqlite3, "connect", limited)
    result = modeling.sweep(run, TEXTS, **OPTIONS)
    assert len(result.rows) == 4 and "No space left" in result.failures["the report"]
    assert "not stored" in result.notes[0] and "full" in result.notes[0]


def test_preference_pairs_by_their_margin(run):
    pairs = [{"prompt": "Say", "chosen": f" {text}", "rejected": " no"} for text in TEXTS]
    result = modeling.sweep(run, pairs, metric="margin", **OPTIONS)
    assert result.best.metrics["margin"] == max(row.metrics["margin"] for row in result.rows)
    assert "higher is better" in result.report.read_text()


@pytest.mark.slow
def test_the_example_run_beats_its_base(after_the_readme):
    run = after_the_readme / "runs" / "helpdesk"
    result = modeling.sweep(run, run / "held_out.jsonl", **OPTIONS)
    assert len(result.rows) == 7 and result.best.verdict == "better"
    logged = json.loads((run / "checkpoint-24" / "trainer_state.json").read_text())["log_history"]
    live = {entry["step"]: entry["eval_accuracy"] for entry in logged if "eval_accuracy" in entry}
    assert live == {row.step: row.metrics["accuracy"] for row in result.rows[::3]}
