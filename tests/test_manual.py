"""The code in the README and the docs runs, their links lead somewhere, and the reference is that of the code."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from docs import make_reference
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
