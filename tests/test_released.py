"""Programs that follow a released manual keep working. tests/released holds its code as it was, and is never edited."""

import pickle
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import modeling
from modeling.cli import main

ROOT = Path(__file__).parents[1]
RELEASED = Path(__file__).with_name("released")
COMMANDS = [line for file in RELEASED.glob("*/manual/commands.txt") for line in file.read_text().splitlines()]
SCRIPTS = {
    "engine.py": ["HuggingFaceTB/SmolLM2-135M-Instruct", "Hi"],
    "train_lora.py": ["run", "--steps", "4"],
    "post_train.py": ["runs", "--steps", "4", "--limit", "2"],
}


@pytest.mark.parametrize("command", [line for line in COMMANDS if "lm-eval" not in line])
def test_a_command_keeps_its_flags(command, capsys):
    _, name, *arguments = shlex.split(command)
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    known = capsys.readouterr().out.replace(",", " ").split()
    assert [flag for flag in arguments if flag.startswith("--") and flag not in known] == []


@pytest.mark.slow
@pytest.mark.parametrize("page", sorted(RELEASED.glob("*/manual/*.py")), ids=lambda page: page.stem)
def test_the_manuals_code_runs(page, after_the_readme, monkeypatch):
    monkeypatch.chdir(after_the_readme)
    runpy.run_path(str(page), run_name="manual")


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(RELEASED.glob("*/examples/*.py")), ids=lambda script: script.stem)
def test_an_example_runs(script, tmp_path):
    current = ROOT / "examples" / script.name
    if current.exists() and current.read_text() == script.read_text():
        pytest.skip("today's example is the same, and has its own test")
    subprocess.run([sys.executable, script, *SCRIPTS[script.name]], cwd=tmp_path, check=True)


def test_the_first_releases_pickles_load_by_the_changelogs_step(monkeypatch):
    for name in ("completion", "scoring", "perplexity"):
        monkeypatch.setitem(sys.modules, f"modeling.runtime.{name}", modeling)
    completion, score, perplexity = pickle.loads((RELEASED / "935ae21" / "results.pickle").read_bytes())
    assert completion == modeling.Completion("Hi", [5, 2], "eos", [-0.5, -1.0]) and completion.content == "Hi"
    assert isinstance(score, modeling.Score) and (score.logprob, score.is_greedy) == (-1.5, True)
    assert isinstance(perplexity, modeling.Perplexity) and (perplexity.perplexity, perplexity.tokens) == (2.0, 3)
