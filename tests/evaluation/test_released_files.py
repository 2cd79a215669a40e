"""What earlier releases stored.

`released/` holds a tiny run, with the output of commit 935ae21 for five kinds of data, and in `version2/` the sweep
results of commit 634da8c.
"""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import modeling
from modeling.cli import main
from modeling.evaluation import identity
from modeling.evaluation.tasks import generation, likelihood

RELEASED = Path(__file__).with_name("released")
OPTIONS = {"device": "cpu", "progress": False}
FLAGS = ["--json", "--device", "cpu"]


@pytest.fixture(autouse=True)
def as_it_was_made(tmp_path, monkeypatch):
    """Stored results go by the times of the model's files and the versions of two libraries."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    for path in Path().rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    monkeypatch.setattr(identity.metadata, "version", {"torch": "2.13.0+cpu", "transformers": "5.17.0"}.get)


@pytest.fixture
def computed(monkeypatch):
    """The row and the prompt of each example that is computed."""
    seen = []
    for kind in (likelihood.Likelihood, generation.Generation):

        def run(task, encoder, batch, real=kind.run):
            seen.extend((encoder.adapter or "base", item.example.prompt) for item in batch)
            return real(task, encoder, batch)

        monkeypatch.setattr(kind, "run", run)
    return seen


def holds(new, old):
    """Whether `new` has all of `old`, but for notes, intervals and verdicts. Those called two examples a result."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key not in ("notes", "interval", "verdict"))
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == (pytest.approx(old, rel=1e-4) if isinstance(old, float) else old)


def records(path):
    text = path.read_text("utf-8-sig")
    if path.suffix == ".csv":
        rows = csv.DictReader(text.splitlines())
        return [row | {key: json.loads(row[key]) for key in ("logprobs", "answer_probability")} for row in rows]
    return json.loads(text) if path.suffix == ".json" else list(map(json.loads, text.splitlines()))


@pytest.mark.parametrize("kind", ["text", "completion", "choice", "generate"])
def test_records_and_json_output_keep_all_that_they_had(kind, capsys):
    old, limit = next(Path(kind).glob("records.*")), ["--max-new-tokens", "6", "--no-chat"] * (kind == "generate")
    assert main(["eval", "run/checkpoint-1", f"{kind}/data.jsonl", "--output", old.name, *FLAGS, *limit]) == 0
    assert holds(json.loads(capsys.readouterr().out), json.loads(Path(kind, "eval.json").read_text()))
    assert holds(records(Path(old.name)), records(old))
    assert main(["sweep", "run", f"{kind}/data.jsonl", "--output", kind, *FLAGS, *limit]) == 0
    assert holds(json.loads(capsys.readouterr().out), json.loads(Path(kind, "sweep.json").read_text()))


@pytest.mark.parametrize(
    ("kind", "corrected"),
    [
        *[("text", []), ("completion", []), ("choice", [])],
        ("generate", ["checkpoint-2"]),  # Its generation_config.json has an EOS id that was passed over.
        ("chat", ["base", "checkpoint-1", "checkpoint-2"]),
    ],
)
def test_results_of_version_1_stay_in_use_unless_they_were_wrong(kind, corrected, computed):
    options = OPTIONS | ({"max_new_tokens": 6, "chat": False} if kind == "generate" else {})
    result = modeling.sweep("run", f"{kind}/data.jsonl", output=kind, **options)
    assert list(dict.fromkeys(name for name, _ in computed)) == corrected
    noted = [note.partition(":")[0] for note in result.notes if "computed again" in note]
    assert noted == [", ".join(corrected)] * bool(corrected)
    fresh = modeling.sweep("run", f"{kind}/data.jsonl", output="fresh", **options)
    assert holds([row.examples for row in fresh.rows], [row.examples for row in result.rows])


def stored_examples(case, name):
    return json.loads(Path("version2", case, "results", f"{name}.json").read_text())["examples"]


@pytest.mark.parametrize(
    ("case", "kind", "options"),
    [
        ("text", "text", {"memory_fraction": 1}),
        ("choice", "choice", {"drift": True}),
        ("chat", "chat", {}),
        ("limited", "generate", {"max_new_tokens": 6, "chat": False}),
        ("default", "generate", {"max_new_tokens": 64, "chat": False}),
        ("samples", "generate", {"max_new_tokens": 3, "samples": 2, "temperature": 1, "chat": False}),
    ],
)
def test_results_of_version_2_open_whole(case, kind, options, computed):
    result = modeling.sweep("run", f"{kind}/data.jsonl", output=f"version2/{case}", **options, **OPTIONS)
    assert not computed and len(result.rows) == 3
    assert all(holds(row.examples, stored_examples(case, row.name)) for row in result.rows)


def test_outputs_that_the_old_default_cut_off_are_generated_again(computed):
    result = modeling.sweep("run", "generate/data.jsonl", output="version2/default", chat=False, **OPTIONS)
    assert len(computed) == 6 and all(len(record["output"]) > 64 for record in result.rows[0].examples)


@pytest.mark.parametrize("output", ["choice", "version2/choice"])
def test_old_results_outlive_their_checkpoint_and_a_smoke_test_and_serve_a_longer_file(output, computed):
    shutil.rmtree("run/checkpoint-1")
    modeling.sweep("run", "choice/data.jsonl", output=output, limit=1, **OPTIONS)
    computed.clear()
    result = modeling.sweep("run", "choice/data.jsonl", output=output, **OPTIONS)
    assert [row.step for row in result.rows] == [0, 1, 2] and not computed
    with Path("choice/data.jsonl").open("a") as file:
        file.write('\n{"question": "New?", "choices": ["a", "b"], "answer": "a"}')
    modeling.sweep("run", "choice/data.jsonl", output=output, **OPTIONS)
    assert computed == [("base", "New?"), ("checkpoint-2", "New?")]
