"""Wherever a checkpoint declares its format, `plan` and loading read it alike."""

import json

import pytest
import torch
from safetensors import safe_open

from modeling.cli import main
from tests.precision.test_producers import GOLDEN, graft, host  # noqa: F401
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS
from tests.support.quantised import quantise
from tests.support.setups import load
from tests.support.tiny import save_tiny, tokens


def planned(folder, capsys):
    assert main(["plan", str(folder), "--device=cpu", "--memory=1GB", "--json"]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("name", ["ct-fp8-static", "ct-w8a8", "ct-w4a16", "modelopt-fp8", "modelopt-nvfp4"])
def test_a_declaration_elsewhere(name, host, tmp_path, capsys):  # noqa: F811
    expected = graft(host, name, tmp_path)
    usual = planned(tmp_path, capsys)
    config = json.loads((tmp_path / "config.json").read_text())
    declaration = config.pop("quantization_config")
    if name.startswith("ct"):
        config["compression_config"] = declaration
    else:
        with safe_open(GOLDEN / f"{name}.safetensors", "pt") as file:
            (tmp_path / "hf_quant_config.json").write_text(file.metadata()["hf_quant_config"])
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert usual["quantised"] and planned(tmp_path, capsys)["weight_bytes"] == usual["weight_bytes"]
    torch.testing.assert_close(load(tmp_path).model.layers[0].mlp.down_proj.weight.float(), expected)


def test_a_declaration_inside_text_config(tmp_path, capsys):
    tiny = save_tiny(tmp_path / "text", CONFIGS["gemma3_text"])
    folder, plain = quantise(tiny, "awq", tmp_path / "awq")
    usual, text = planned(folder, capsys), json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    nested = planned(folder, capsys)
    assert usual["quantised"] and (nested["quantised"], nested["dtype"]) == (usual["quantised"], usual["dtype"])
    with load(folder) as lm:
        assert_close(lm(torch.tensor([tokens(9, 0)])).logits[0], plain.logits(tokens(9, 0)))
