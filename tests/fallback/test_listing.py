"""`modeling list`, from the recorded outcomes of the probes or from the probes themselves."""

import json

import pytest

from modeling.cli import main
from modeling.fallback import outcomes, tiny_configs

TYPES = {"bloom", "chameleon", "olmo", "phi", "qwen2_vl"}


@pytest.fixture
def listing(monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("modeling.cli.commands.list.types_without_a_file", lambda: TYPES)

    def run(*flags):
        assert main(["list", *flags]) == 0
        return capsys.readouterr().out

    return run


def test_each_type_is_listed_with_its_outcome(listing):
    found = json.loads(listing("--json"))
    assert found["fallback"].keys() == TYPES - {"bloom"} and found["fallback_with_images"] == ["qwen2_vl"]
    assert "attention interface" in found["refused"]["bloom"] and "tower" in found["images_refused"]["chameleon"]
    assert "refused: it does not call transformers' attention interface\n  bloom\n" in listing()


def test_another_release_is_probed_once_and_a_tiny_config_that_fails_decides_nothing(listing, monkeypatch, tmp_path):
    monkeypatch.setattr(outcomes, "SHIPPED", tmp_path / "transformers-99.0.json")
    monkeypatch.setitem(tiny_configs.BY_TYPE, "olmo", {"hidden_act": "unknown"})
    found = json.loads(listing("--json"))
    assert [*found["undecided"]] == ["olmo"] and [*found["refused"]] == ["bloom"] and "olmo" not in found["fallback"]
    monkeypatch.delattr(outcomes, "probe_all")
    assert json.loads(listing("--json")) == found
