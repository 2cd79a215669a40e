"""The package as users get it: installed outside the checkout, with no Triton."""

import json
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]


def call(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_wheel_and_a_git_url_each_run_the_readmes_first_example(tmp_path):
    url, pip, command = f"git+{ROOT.as_uri()}", tmp_path / "env/bin/pip", tmp_path / "env/bin/modeling"
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    call(pip, "wheel", "-q", "--no-deps", url, cwd=tmp_path)
    (wheel,) = tmp_path.glob("radix_modeling-*.whl")
    tracked = call("git", "ls-tree", "-r", "--name-only", "HEAD", "modeling", cwd=ROOT).split()
    assert "modeling/py.typed" in tracked and set(tracked) <= set(zipfile.ZipFile(wheel).namelist())

    example = (ROOT / "README.md").read_text().partition("```python\n")[2].partition("```")[0]
    for source in (url, wheel):
        call(pip, "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=tmp_path)
        answer, scores = call(tmp_path / "env/bin/python", "-c", example, cwd=tmp_path).strip().rsplit("\n", 1)
        blue, cheese = json.loads(scores)
        assert "Paris" in answer and cheese < blue < 0
        assert "generate" in call(command, "--help", cwd=tmp_path)
        call(pip, "uninstall", "-q", "-y", "radix-modeling", cwd=tmp_path)
