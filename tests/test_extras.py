"""vLLM pins most of what it needs, so our other extras must admit its versions."""

import tomllib
from importlib.metadata import PathDistribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_every_extra_can_be_installed_beside_vllm():
    if not (installed := list(ROOT.glob(".venv-vllm*/lib/*/site-packages/vllm-*.dist-info"))):
        pytest.skip("needs the environment that `make test-slow` builds for vLLM")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    ours = [
        Requirement(line)
        for lines in (project["dependencies"], *project["optional-dependencies"].values())
        for line in lines
    ]
    theirs = [Requirement(line) for folder in installed for line in PathDistribution(folder).requires]
    shared = [(a.name, a.specifier & b.specifier) for a in ours for b in theirs if a.name == b.name]
    assert {"llguidance", "flashinfer-python"} <= {name for name, _ in shared}
    for name, both in shared:
        assert not both or any(both.contains(bound.version) for bound in both), f"No release of {name} fits {both}."
