"""The package as users get it: installed outside the checkout, with no Triton."""

import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.setups import load

ROOT = Path(__file__).parents[1]
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")]


def call(*command, cwd):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def test_a_wheel_and_a_git_url_each_run_the_main_job(llama, tmp_path):
    url, pip, command = f"git+{ROOT.as_uri()}", tmp_path / "env/bin/pip", tmp_path / "env/bin/modeling"
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    call(pip, "wheel", "-q", "--no-deps", url, cwd=tmp_path)
    (wheel,) = tmp_path.glob("radix_modeling-*.whl")
    tracked = call("git", "ls-tree", "-r", "--name-only", "HEAD", "modeling", cwd=ROOT).split()
    assert "modeling/py.typed" in tracked and set(tracked) <= set(zipfile.ZipFile(wheel).namelist())

    expected = load(llama.folder).chat([{"role": "user", "content": "Hi"}], max_new_tokens=8).text + "\n"
    for source in (url, wheel):
        call(pip, "install", "-q", "--no-compile", "-c", ROOT / "constraints.txt", source, cwd=tmp_path)
        job = (command, "generate", llama.folder, "Hi", "--max-new-tokens", "8", "--device", "cpu")
        assert call(*job, cwd=tmp_path) == expected
        call(pip, "uninstall", "-q", "-y", "radix-modeling", cwd=tmp_path)
