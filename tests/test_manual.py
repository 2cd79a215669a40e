"""The code in the README and the docs runs, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from modeling.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()


def test_the_table_of_backends_is_the_registrys():
    table = subprocess.check_output([sys.executable, "-m", "tests.support.backend_table"], cwd=ROOT, text=True)
    assert f"\n\n{table}\n" in (ROOT / "docs/models.md").read_text()


@pytest.fixture(scope="module")
def after_the_readme(tmp_path_factory):
    """A folder in which the README's fine-tune has been trained."""
    folder = tmp_path_factory.mktemp("manual")
    train, sweep = (shlex.split(line, comments=True) for line in blocks(PAGES[0], "sh")[1].splitlines())
    subprocess.run([sys.executable, ROOT / train[1], *train[2:]], cwd=folder, check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        assert main(sweep[1:]) == 0
    assert (folder / "runs/helpdesk/sweep/report.html").exists()
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_python(page, after_the_readme, monkeypatch):
    monkeypatch.chdir(after_the_readme)
    exec(compile("\n".join(blocks(page, "python")), page.name, "exec"), {"__name__": "manual"})
