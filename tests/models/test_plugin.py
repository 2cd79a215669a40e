"""The example of docs/extending.md, and the promise that model files stay short."""

import tomllib
from pathlib import Path

import pytest

from modeling import registry
from tests.support.agreement import assert_agrees
from tests.support.families import like_llama
from tests.support.tiny import save_tiny

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "family_plugin"


def test_a_family_from_another_package(tmp_path, monkeypatch):
    project = tomllib.loads((EXAMPLE / "pyproject.toml").read_text())["project"]
    ((group, entries),) = project["entry-points"].items()
    installed = tmp_path / "site" / "modeling_smollm3-0.1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\nsmollm3 = {entries['smollm3']}\n")
    monkeypatch.syspath_prepend(installed.parent)
    monkeypatch.syspath_prepend(EXAMPLE)
    monkeypatch.setattr(registry, "models", registry.Registry("model", registry.CausalLM, {}))
    assert_agrees(save_tiny(tmp_path / "model", like_llama("smollm3", no_rope_layer_interval=2)), {"device": "cpu"})


def test_the_docs_show_the_example_as_it_is():
    assert (EXAMPLE / "modeling_smollm3.py").read_text() in (ROOT / "docs" / "extending.md").read_text()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        *(
            ([name], 60)
            for name in ("mistral", "mixtral", "qwen2", "qwen3", "gemma", "internlm2", "exaone", "baichuan")
        ),
        (["llama"], 150),
        (["deepseek", "deepseek_v2", "deepseek_v3"], 300),
    ],
)
def test_model_files_are_short(files, limit):
    assert sum((ROOT / "modeling" / "models" / f"{file}.py").read_text().count("\n") for file in files) < limit
