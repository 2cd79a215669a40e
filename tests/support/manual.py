"""The code blocks of the manual."""

import re
import shlex
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from modeling.cli import main

ROOT = Path(__file__).parents[2]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def follow_the_readme(folder):
    """Train the README's fine-tune in `folder`, and sweep it."""
    train, sweep = (shlex.split(line, comments=True) for line in blocks(ROOT / "README.md", "sh")[1].splitlines())
    subprocess.run([sys.executable, ROOT / train[1], *train[2:]], cwd=folder, check=True)
    with chdir(folder):
        assert main(sweep[1:]) == 0
    assert (folder / "runs/helpdesk/sweep/report.html").exists()
    return folder
