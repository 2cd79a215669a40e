"""What the first release stored. `released/` holds a tiny run, and that release's output for five kinds of data."""

import csv
import json
import os
import shutil
from pathlib import Path

import pytest

import modeling
from modeling.cli import main
from modeling.evaluation.sweep import sweep as sweeping

RELEASED = Path(__file__).with_name("released")
FLAGS = ["--json", "--device", "cpu"]


@pytest.fixture(autouse=True)
def as_it_was_made(tmp_path, monkeypatch):
    """Stored results go by the times of the model's files and the versions of two libraries."""
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "released"))
    for path in Path().rglob("*"):
        os.utime(path, (1_700_000_000, 1_700_000_000))
    monkeypatch.setattr(sweeping.metadata, "version", {"torch": "2.13.0+cpu", "transformers": "5.17.0"}.get)


def holds(new, old):
    """Whether `new` has all of `old`."""
    if isinstance(old, dict):
        return all(holds(new[key], value) for key, value in old.items() if key != "notes")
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
    old, limit = next(Path(kind).glob("records.*")), ["--max-new-tokens", "6"] * (kind == "generate")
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
def test_stored_results_stay_in_use_unless_they_were_wrong(kind, corrected, monkeypatch):
    computed, real = [], sweeping.run_task
    monkeypatch.setattr(sweeping, "run_task", lambda lm, *more: computed.append(lm.active_adapter) or real(lm, *more))
    options = {"device": "cpu", "progress": False, "max_new_tokens": 6 if kind == "generate" else None}
    result = modeling.sweep("run", f"{kind}/data.jsonl", output=kind, **options)
    assert [name or "base" for name in computed] == corrected
    noted = [note.partition(":")[0] for note in result.notes if "computed again" in note]
    assert noted == [", ".join(corrected)] * bool(corrected)
    fresh = modeling.sweep("run", f"{kind}/data.jsonl", output="fresh", **options)
    assert holds([row.examples for row in fresh.rows], [row.examples for row in result.rows])
