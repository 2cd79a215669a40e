"""The code in the README and the docs runs, their links lead somewhere, and the reference is that of the code."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from docs import make_reference
from modeling.cli import main
from tests.support.manual import blocks

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
DOCS = sorted((ROOT / "docs").rglob("*.md"))


def name(page):
    return str(page.relative_to(ROOT))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*sorted(ROOT.glob("*.md")), *DOCS], ids=name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    assert [name(page) for page in DOCS if name(page) not in README.read_text()] == []


def test_the_reference_is_up_to_date():
    assert make_reference.PAGE.read_text() == make_reference.render(), "Run `make docs`."


def test_the_table_of_backends_is_the_registrys():
    table = subprocess.check_output([sys.executable, "-m", "tests.support.backend_table"], cwd=ROOT, text=True)
    assert f"\n\n{table}\n" in (ROOT / "docs/reference/backends.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in (README, *DOCS) if blocks(page, "python")], ids=name)
def test_python(page, after_the_readme, monkeypatch):
    monkeypatch.chdir(after_the_readme)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "manual"})


@pytest.mark.slow
def test_the_guide_from_a_run_leads_to_the_decision_that_it_draws(after_the_readme, tmp_path, monkeypatch, capsys):
    """The README trains the same run. A local task stands in for the one whose data is on the hub."""
    pytest.importorskip("lm_eval")
    monkeypatch.setenv("HF_UPDATE_DOWNLOAD_COUNTS", "0")
    monkeypatch.chdir(shutil.copytree(after_the_readme, tmp_path / "copy"))
    (tmp_path / "sky.jsonl").write_text(json.dumps({"question": "The sky is", "choices": ["blue", "seven"]}))
    files = {"data_files": {"test": str(tmp_path / "sky.jsonl")}, "cache_dir": str(tmp_path / "cache")}
    task = {"task": "sky", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test", "doc_to_target": 0}
    task |= {"output_type": "multiple_choice", "doc_to_text": "question", "doc_to_choice": "choices"}
    (tmp_path / "sky.yaml").write_text(json.dumps(task))
    text = "".join(blocks(ROOT / "docs/guides/deciding.md", "sh")).replace("arc_easy", str(tmp_path / "sky.yaml"))
    lines = text.replace("$best", "runs/helpdesk/checkpoint-24").replace("runs/next", "runs/helpdesk").splitlines()
    results = []
    for command in (shlex.split(line, comments=True) for line in lines if line.startswith("modeling")):
        assert main([*command[1:], "--json"]) == 0
        results.append(json.loads(capsys.readouterr().out))
    swept, forgetting, exports, _ = results
    assert swept["rows"][-1]["verdict"] == "better" and len(swept["rows"][-1]["groups"]) == 4
    assert forgetting["sweeps"]["lm-eval:sky.yaml"]["rows"][-1]["metrics"]["acc"] == 1
    assert [(row["name"], row["verdict"]) for row in exports["rows"][1:]] == [("int8", "unclear"), ("int4", "worse")]
