import json

import pytest
from transformers import AutoConfig

from modeling.cli import main
from modeling.models import llama
from tests.support.families import CONFIGS, DBRX, GOLDEN, make, read, write
from tests.support.tiny import save_tiny


@pytest.fixture
def verify(capsys):
    def run(folder, *flags):
        status = main(["verify", str(folder), "--json", "--device", "cpu", *flags])
        found = json.loads(capsys.readouterr().out)
        assert status == (found["first_departure"] is not None)
        return found

    return run


@pytest.mark.parametrize("name", ["gpt2", "gemma3_text", "deepseek_v3"])
def test_a_right_model_agrees(name, verify, tmp_path):
    found = verify(make(name, tmp_path).folder, "--chunk-tokens", "20")
    assert [stage["name"] for stage in found["stages"]] == ["embedding", "layer 0", "layer 1", "logits"]
    assert found["first_departure"] is None and 0 < found["stages"][-1]["error"] < 1e-5


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_wrong_layer_is_named(dtype, verify, tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, CONFIGS["mistral"] | {"num_hidden_layers": 4})
    assert verify(tmp_path, "--dtype", dtype)["first_departure"] is None
    monkeypatch.setattr(llama, "window", lambda config, index: config.sliding_window + (index == 2))
    assert verify(tmp_path, "--dtype", dtype)["first_departure"] == "layer 2"
    assert main(["verify", str(tmp_path), "--dtype", dtype]) == 1
    assert "First to depart: layer 2." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "changes"),
    [("dbrx", {"rope_parameters": None, "attn_config": DBRX["attn_config"]}), ("gemma", {"hidden_act": "gelu"})],
)
def test_transformers_is_corrected_where_it_is_known_to_be_wrong(name, changes, verify, tmp_path):
    config, weights = read(make(name, tmp_path).folder)
    found = verify(write(tmp_path / "published", config | changes, weights))
    mended_upstream = name == "gemma" and AutoConfig.for_model(name, **changes).hidden_act != "gelu"
    assert found["first_departure"] is None and (mended_upstream or "transformers was given" in found["notes"][0])


def test_a_family_that_transformers_lacks(capsys):
    assert main(["verify", str(GOLDEN / "chatglm3")]) == 1
    assert "no code for chatglm" in capsys.readouterr().err
