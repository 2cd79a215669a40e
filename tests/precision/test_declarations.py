"""Wherever a checkpoint declares its format, `plan` and loading read it alike."""

import json

import pytest
import torch
from safetensors import safe_open

from modeling.cli import main
from tests.precision.test_producers import GOLDEN, graft, host  # noqa: F401
from tests.support.setups import load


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
