"""The example plug-ins of today and of each release, installed as their authors would install them."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PLUGINS = ["backend_plugin", "device_plugin", "layer_kind_plugin", "policy_plugin", "pool_plugin"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "examples", [ROOT / "examples", *ROOT.glob("tests/released/*/examples")], ids=lambda path: path.parent.name
)
def test_they_install_and_pass_their_own_tests(examples, llama, tmp_path):
    names, site = [name for name in PLUGINS if (examples / name).exists()], tmp_path / "site"
    sources = [shutil.copytree(examples / name, tmp_path / name) for name in names]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (site, ROOT)))}

    def python(*arguments):
        done = subprocess.run([sys.executable, "-m", *arguments], env=environment, cwd=tmp_path, capture_output=True)
        assert done.returncode == 0, (done.stdout + done.stderr).decode()
        return done.stdout

    python("pip", "install", "--no-deps", "--target", site, *sources)
    assert f"{len(names)} passed".encode() in python("pytest", "--import-mode=importlib", *sources)
    generate = ("modeling", "generate", llama.folder, "Hi", "--max-new-tokens", "8")
    outside = ("--attention", "one_by_one", "--device", "numpy", "--kv-pool", "head_major")
    assert python(*generate, *outside) == python(*generate, "--device", "cpu")
