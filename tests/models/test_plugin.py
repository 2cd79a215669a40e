"""The example of docs/internals/extending.md, and the promise that model files stay short."""

import ast
import tomllib
from pathlib import Path

import pytest

from modeling import registry
from tests.support.agreement import assert_agrees
from tests.support.families import like_llama
from tests.support.tiny import save_tiny

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "family_plugin"


@pytest.mark.parametrize(
    ("folder", "config"),
    [
        (EXAMPLE, like_llama("helium", head_dim=16, attention_bias=True)),
        (ROOT / "tests" / "released" / "family_plugin", like_llama("smollm3", no_rope_layer_interval=2)),
    ],
    ids=["example", "released"],
)
def test_a_family_from_another_package(folder, config, tmp_path, monkeypatch):
    project, name = tomllib.loads((folder / "pyproject.toml").read_text())["project"], config["model_type"]
    ((group, entries),) = project["entry-points"].items()
    installed = tmp_path / "site" / f"modeling_{name}-0.1.0.dist-info"
    installed.mkdir(parents=True)
    (installed / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    (installed / "entry_points.txt").write_text(f"[{group}]\n{name} = {entries[name]}\n")
    monkeypatch.syspath_prepend(installed.parent)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(registry, "models", registry.Registry("model", registry.CausalLM, registry.models.entries))
    assert registry.models[name].__module__ == f"modeling_{name}"
    assert_agrees(save_tiny(tmp_path / "model", config), {"device": "cpu"}, steps=5)


def test_the_docs_show_the_example_as_it_is():
    assert (EXAMPLE / "modeling_helium.py").read_text() in (ROOT / "docs" / "internals" / "extending.md").read_text()


@pytest.mark.parametrize(
    ("files", "limit"),
    [
        *(
            ([name], 60)
            for name in ("mistral", "mixtral", "qwen2", "qwen3", "gemma", "internlm2", "exaone", "baichuan")
        ),
        (["llama"], 150),
        (["deepseek_v3", "llama", "../layers/mla", "../layers/deepseek_moe"], 300),
    ],
)
def test_model_files_are_short(files, limit):
    assert sum((ROOT / "modeling" / "models" / f"{file}.py").read_text().count("\n") for file in files) < limit


def families_imported(file):
    nodes = list(ast.walk(ast.parse((ROOT / "modeling" / "models" / f"{file}.py").read_text())))
    paths = [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    paths += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    return {path.split(".")[2] for path in paths if path.startswith("modeling.models.")}


@pytest.mark.parametrize("name", registry.models.entries)
def test_a_family_has_at_most_one_ancestor(name):
    family, *bases = (
        cls.__module__.split(".")[2] for cls in registry.models[name].__mro__ if ".models." in cls.__module__
    )
    ancestors = (set(bases) | families_imported(family)) - {family}
    assert len(ancestors) <= 1 and not any(map(families_imported, ancestors))
