"""Finished work is never lost, and the cost follows the job."""

import bz2
import itertools
import json
import multiprocessing
import pickle
import random
import shutil
import sqlite3
import time
import tracemalloc

import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.evaluation import runner, spool
from modeling.evaluation.data import json_files, text_files
from modeling.evaluation.store import Store
from modeling.evaluation.tasks import generation, likelihood, read_task
from tests.support.adapters import save_adapter
from tests.support.chat import save_reciting_model
from tests.support.setups import load

TEXTS = [f"text {n}" for n in range(40)]
OPTIONS = {"device": "cpu", "progress": False}


@pytest.fixture
def scored(monkeypatch):
    """The texts that are scored. A number among them ends the call that would go past so many."""
    seen, real = [], likelihood.Likelihood.run

    def run(task, encoder, batch):
        if seen and isinstance(seen[0], int) and len(seen) > seen[0]:
            del seen[0]
            raise KeyboardInterrupt
        seen.extend(item.example.answers[0] for item in batch)
        return real(task, encoder, batch)

    monkeypatch.setattr(likelihood.Likelihood, "run", run)
    return seen


@pytest.fixture
def run(llama, tmp_path):
    for step in (1, 2):
        save_adapter(llama.folder, tmp_path / "run" / f"checkpoint-{step}", step)
    return tmp_path / "run"


def test_an_interrupted_command_goes_on_and_so_does_a_call(llama, tmp_path, scored):
    (data := tmp_path / "data.txt").write_text("\n".join(TEXTS))
    command = ["eval", str(llama.folder), str(data), "--device=cpu", "--output", str(output := tmp_path / "out.jsonl")]
    scored.append(16)
    assert main(command) == 130 and scored == TEXTS[:16]
    assert main([*command, "--memory-fraction=0.01"]) == 0 and scored == TEXTS
    result = modeling.evaluate(load(llama.folder), data, output=output)
    assert scored == TEXTS and not result.notes
    assert [json.loads(line) for line in output.open()] == [{"version": 1, **record} for record in result.examples]


def test_each_generated_record_is_stored_as_it_finishes(tmp_path, monkeypatch):
    lm = load(save_reciting_model(tmp_path / "model", "abcdefgh</s>"))
    rows, output, real = (
        [{"question": letter, "answer": "h"} for letter in "gad"],
        tmp_path / "out.csv",
        generation.Generation.run,
    )

    def until_the_second(task, encoder, batch):
        yield from itertools.islice(real(task, encoder, batch), 2)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generation.Generation, "run", until_the_second)
        modeling.evaluate(lm, rows, chat=False, output=output)
    requests = lm.stats.requests
    result = modeling.evaluate(lm, rows, chat=False, output=output, extract=".")
    assert [record["output"] for record in result.examples] == ["h", "bcdefgh", "efgh"]
    assert lm.stats.requests == requests + 1 and result.metrics["exact_match"] == 1


def test_another_model_or_setting_never_gets_stored_records_nor_overwrites_the_file(llama, run, tmp_path, scored):
    lm, output = load(llama.folder), tmp_path / "out.json"
    changes = [
        lambda: None,
        lambda: lm.load_adapter(run / "checkpoint-1"),
        lambda: lm.load_adapter(run / "checkpoint-2"),
        lambda: lm.update_weights({"model.norm.weight": torch.ones(64)}),
    ]
    results = [(change(), modeling.evaluate(lm, TEXTS[:2], output=output))[1] for change in changes]
    results.append(modeling.evaluate(lm, TEXTS[:2], output=output, window=2))
    assert len(scored) == 10 and len({result.metrics["perplexity"] for result in results}) == 5
    kept = [json.loads(path.read_text())[0]["logprob"] for path in sorted(tmp_path.glob("out*.json"))]
    assert kept == [result.examples[0]["logprob"] for result in results] and "out.4.json" in results[-1].notes[0]
    assert not modeling.evaluate(lm, TEXTS[:3], output=output, window=2).notes and len(scored) == 11


@pytest.mark.parametrize(
    "options",
    [{"quantize": "int4"}, {"implementation": "transformers"}, {"device": "queued_cpu"}, {"speculate": "suffix"}],
    ids=lambda options: next(iter(options)),
)
def test_a_second_call_computes_nothing_however_the_model_runs(options, llama, tmp_path):
    lm, rows = load(llama.folder, **options), [{"question": text, "answer": "a"} for text in TEXTS[:3]]
    settings = {"chat": False, "max_new_tokens": 9, "stop": [], "output": tmp_path / "out.csv"}
    first, work = modeling.evaluate(lm, rows, **settings), lm.stats.computed_tokens
    assert modeling.evaluate(lm, rows, **settings) == first and lm.stats.computed_tokens == work
    assert [record["output"] for record in first.examples] == [c.text for c in lm.complete(TEXTS[:3], max_new_tokens=9)]


def test_records_are_not_shared_with_a_model_that_has_a_users_hook(llama, tmp_path):
    lm, output = load(llama.folder), tmp_path / "out.jsonl"
    plain = modeling.evaluate(lm, TEXTS[:2], output=output).metrics
    with lm.model.layers[0].register_forward_hook(lambda module, inputs, hidden: hidden + 1):
        assert (
            modeling.evaluate(lm, TEXTS[:2], output=output).metrics == modeling.evaluate(lm, TEXTS[:2]).metrics != plain
        )
    assert modeling.evaluate(lm, TEXTS[:2], output=output).metrics == plain


def test_a_smoke_test_or_another_file_costs_no_results_and_added_rows_only_themselves(run, scored):
    full = modeling.sweep(run, TEXTS[:8], **OPTIONS)
    page = full.report.read_text()
    modeling.sweep(run, TEXTS[:8], limit=2, **OPTIONS)
    assert [path.read_text() for path in full.report.parent.glob("report-*.html")] == [page]
    modeling.sweep(run, ["other"], **OPTIONS)
    assert modeling.sweep(run, TEXTS[:8], **OPTIONS) == full and len(scored) == 3 * 9
    modeling.sweep(run, ["first", *TEXTS[:8], "last"], **OPTIONS)
    assert scored[27:] == ["first", "last"] * 3


def test_samples_do_not_depend_on_a_rows_place(llama):
    rows, lm = [{"question": text, "answer": "a"} for text in TEXTS[:3]], load(llama.folder)
    forth, back = (modeling.evaluate(lm, data, samples=2, max_new_tokens=3, chat=False) for data in (rows, rows[::-1]))
    assert [record["samples"] for record in forth.examples] == [record["samples"] for record in back.examples[::-1]]


def test_a_removed_checkpoint_keeps_its_row_unless_it_is_of_an_earlier_training(run):
    def log(loss):
        for step in (1, 2):
            if (folder := run / f"checkpoint-{step}").exists():
                (folder / "trainer_state.json").write_text(json.dumps({"log_history": [{"step": 0, "loss": loss}]}))

    log(3.0)
    before = modeling.sweep(run, TEXTS[:8], drift=True, **OPTIONS)
    shutil.rmtree(run / "checkpoint-1")
    after = modeling.sweep(run, TEXTS[:8], drift=True, **OPTIONS)
    assert after.rows == before.rows and after.removed == ["checkpoint-1"] and "removed" in str(after)
    base, removed = (f"{row.metrics['perplexity']:.3f}" for row in before.rows[:2])
    (note,) = modeling.sweep(run, ["new", *TEXTS[:8]], **OPTIONS).notes
    assert note.endswith(f"On the 8 that they have, its perplexity is {removed}, against {base}.")
    log(4.0)
    assert [row.step for row in modeling.sweep(run, TEXTS[:8], **OPTIONS).rows] == [0, 2]


def forked(function, *arguments):
    def on_one_thread():
        torch.set_num_threads(1)
        function(*arguments)

    (process := multiprocessing.get_context("fork").Process(target=on_one_thread)).start()
    return process


def test_processes_share_a_store(tmp_path):
    def fill(run):
        store = Store(tmp_path / "store")
        for number in range(200):
            store.put([(run, b"%d" % number, {"n": number}), ("shared", b"%d" % number, {"n": number})])
        assert not store.notes

    processes = [forked(fill, run) for run in "abc"]
    assert [(process.join(), process.exitcode)[1] for process in processes] == [0] * 3
    keys, store = [b"%d" % number for number in range(200)], Store(tmp_path / "store")
    assert all(store.get(run, keys) == {key: {"n": int(key)} for key in keys} for run in ("a", "b", "c", "shared"))


def test_a_store_of_a_later_release_is_left_alone(tmp_path):
    sqlite3.connect(tmp_path / "store").execute("PRAGMA user_version = 99").connection.close()
    with pytest.raises(ModelingError, match="later release"):
        Store(tmp_path / "store")


@pytest.mark.slow
@pytest.mark.parametrize(("command", "count", "models"), [("eval", 10_000, 1), ("sweep", 1_000, 3)])
def test_kills_at_random_times_lose_only_the_examples_in_flight(command, count, models, run, tmp_path, monkeypatch):
    (data := tmp_path / "data.txt").write_text("\n".join(map(str, range(count))))
    (started := tmp_path / "started").touch()
    target, output = (run, tmp_path / "out") if command == "sweep" else (run / "checkpoint-1", tmp_path / "out.jsonl")
    arguments = [command, str(target), str(data), "--device=cpu", "--max-cache-tokens=2048", "--output", str(output)]
    real, generator = likelihood.Likelihood.run, random.Random(0)

    def counted(task, encoder, batch):
        with started.open("a") as file:
            file.write("x" * len(batch))
        return real(task, encoder, batch)

    monkeypatch.setattr(likelihood.Likelihood, "run", counted)
    kills = sorted(generator.sample(range(models * count * 9 // 10), 5))
    for progress in kills:
        process = forked(main, arguments)
        while started.stat().st_size < progress and process.is_alive():
            time.sleep(0.002)
        time.sleep(generator.random() / 50)
        process.kill()
        process.join()
        assert process.exitcode == -9
    assert main(arguments) == 0
    assert models * count <= started.stat().st_size <= models * count + len(kills) * 16
    if command == "sweep":
        records = modeling.sweep(run, data, output=output, **OPTIONS).rows[1].examples
    else:
        records = list(map(json.loads, output.open()))
    undisturbed = modeling.evaluate(load(run / "checkpoint-1"), data).examples
    assert [r["logprob"] for r in records] == pytest.approx([r["logprob"] for r in undisturbed], abs=1e-3)


SHAREGPT = json.dumps({"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Ho"}]})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", f"{SHAREGPT}\n" * 2 + "damaged\0"),
        ("a.json", f"[{SHAREGPT}, {SHAREGPT}, damaged"),
        ("a.json", '{"version": 1.0, "data": [' + f"{SHAREGPT}, " * 30_000 + "\0"),
        ("a.csv", "question,answer\n" + "q,a\n" * 3000 + "\0"),
        ("a.txt", "text\n" * 3000 + "\0"),
    ],
    ids=["lines", "list", "wrapped", "table", "text"],
)
def test_a_limit_leaves_the_rest_of_a_file_unread_and_no_limit_checks_it_all(name, content, tmp_path):
    (path := tmp_path / name).write_text(content)
    assert len(read_task(path, {"limit": 2}).examples) == 2
    with pytest.raises(ModelingError, match="line"):
        read_task(path, {})


def test_a_limit_takes_only_the_rows_that_it_needs_from_a_stream():
    rows = ({"prompt": f"Q{n}", "completion": "A", "label": n % 2 == 0} for n in itertools.count())
    assert [example.prompt for example in read_task(rows, {"limit": 2, "shots": 1}).examples] == ["Q2", "Q4"]
    assert next(rows)["prompt"] == "Q5"


def test_rows_past_a_limit_still_settle_how_answers_are_counted():
    rows = [{"question": "Q", "choices": ["a", "b", "c"], "answer": answer} for answer in (1, 2, 1, 3)]
    assert [example.answers for example in read_task(rows, {"limit": 2}).examples] == [("a",), ("b",)]


def test_many_examples_are_kept_on_disk_and_all_are_checked_before_any_work(llama, tmp_path, monkeypatch):
    lm, rows = (
        load(llama.folder),
        [{"question": f"Q{n % 30}", "choices": ["a", "b"], "answer": n % 2} for n in range(50)],
    )
    expected = modeling.evaluate(lm, rows)
    for module, name in ((spool, "IN_MEMORY"), (spool, "_BLOCK"), (runner, "WINDOW")):
        monkeypatch.setattr(module, name, 7)
    result = modeling.evaluate(lm, (row | {"id": lambda: None} for row in rows), output=tmp_path / "out.jsonl")
    assert isinstance(result.examples, spool.Spool) and result.metrics == expected.metrics
    assert [record["place"] for record in result.examples[-2:]] == ["item 49", "item 50"]
    assert pickle.loads(pickle.dumps(result)) == result
    work = lm.stats.computed_tokens
    with pytest.raises(ModelingError, match="item 51: the example has"):
        modeling.evaluate(lm, [*rows, rows[0] | {"question": "x" * 5000}])
    assert lm.stats.computed_tokens == work


def test_reading_holds_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "IN_MEMORY", 10)
    (path := tmp_path / "a.json").write_text(json.dumps([{"text": f"{n} " + "x" * 4000} for n in range(4000)]))
    tracemalloc.start()
    try:
        assert len(read_task(path, {}).examples) == 4000
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_a_file_that_unpacks_without_end_and_an_endless_value_are_refused(tmp_path, monkeypatch):
    (bomb := tmp_path / "a.jsonl.bz2").write_bytes(bz2.compress(b'"a"\n' * 2**18) * 80)
    with pytest.raises(ModelingError, match="over 1,000 times its size"):
        read_task(bomb, {})
    for module in (text_files, json_files):
        monkeypatch.setattr(module, "MAX_CHARACTERS", 100_000)
    for name, start in (("a.txt", ""), ("a.jsonl", '{"text": "')):
        (tmp_path / name).write_text(start + "x" * 10**6)
        with pytest.raises(ModelingError, match=r"line 1.* longer than the limit"):
            read_task(tmp_path / name, {})


def test_a_data_set_on_the_hub_is_read_with_the_models_token_and_cache(llama, tmp_path, monkeypatch):
    datasets, calls = pytest.importorskip("datasets"), []

    def load_dataset(*_, **options):
        calls.append(options | {"offline": datasets.config.HF_HUB_OFFLINE})
        return datasets.DatasetDict(test=datasets.Dataset.from_dict({"text": ["one"]}))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    modeling.evaluate(load(llama.folder, token="secret", cache_dir=tmp_path, local_files_only=True), "someone/texts")
    assert calls == [{"token": "secret", "cache_dir": str(tmp_path), "offline": True}]
