import json
import math
import re
from functools import partial

import pytest
from transformers import AutoConfig

from modeling.cli import main
from modeling.layers import Convert, Drop, Regroup, Rename, Transpose, renames
from modeling.loading.config import parse_config
from modeling.models import llama
from tests.support.families import CONFIGS, DBRX, GOLDEN, make, read, write
from tests.support.stateful import save_stateful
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
    passes = [f"logits ({kind})" for kind in ("chunked prefill", "cache hit", "decoding")]
    assert [stage["name"] for stage in found["stages"]] == ["embedding", "layer 0", "layer 1", "logits"]
    assert [row["name"] for row in found["passes"]] == passes
    assert found["first_departure"] is None and 0 < found["stages"][-1]["error"] < 1e-5


def test_qwen4s_streams_agree_past_the_indexers_budget(verify, tmp_path):
    found = verify(save_stateful(tmp_path, "qwen4_exp_text", indexer_budget=72).folder)
    assert found["first_departure"] is None and not found["notes"]
    assert verify(tmp_path, "--tokens", "64")["notes"] == ["Not checked: the window of 72. Raise --tokens."]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_first_wrong_layer_is_named(dtype, verify, tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, CONFIGS["mistral"] | {"num_hidden_layers": 4})
    assert verify(tmp_path, "--dtype", dtype)["first_departure"] is None
    monkeypatch.setattr(llama, "window", lambda config, index: config.sliding_window + (index == 2))
    assert verify(tmp_path, "--dtype", dtype)["first_departure"] == "layer 2"
    assert main(["verify", str(tmp_path), "--dtype", dtype]) == 1
    assert "First to depart: layer 2." in capsys.readouterr().out


def test_a_window_that_was_left_out(verify, tmp_path, monkeypatch):
    save_tiny(tmp_path, CONFIGS["mistral"] | {"sliding_window": 200})
    monkeypatch.setattr(llama, "window", lambda config, index: None if index else config.sliding_window)
    assert verify(tmp_path)["first_departure"] == "layer 1"
    assert verify(tmp_path, "--tokens", "64")["notes"] == ["Not checked: the window of 200. Raise --tokens."]


@pytest.mark.parametrize(
    ("kind", "forgets"),
    [
        ("chunked prefill", lambda batch: True),
        ("cache hit", lambda batch: batch.positions[0] == 32),
        ("decoding", lambda batch: batch.decode),
    ],
)
def test_a_layer_that_forgets_its_state(kind, forgets, verify, tmp_path, monkeypatch):
    save_tiny(tmp_path, CONFIGS["llama"])

    def forgetting(attention, forward, *inputs, **named):
        if forgets(inputs[-1]):
            for part in attention.state.parts.values():
                part.zero_()
        return forward(*inputs, **named)

    def attention(self, config, index, right=llama.Model.attention):
        layer = right(self, config, index)
        if index == 1:
            layer.attention.forward = partial(forgetting, layer.attention, layer.attention.forward)
        return layer

    monkeypatch.setattr(llama.Model, "attention", attention)
    assert verify(tmp_path)["first_departure"] == f"layer 1 ({kind})"


def test_floats_that_json_lacks(verify, tmp_path):
    save_tiny(tmp_path, CONFIGS["llama"] | {"time_step_limit": [0.0, math.inf]})
    config = read(tmp_path)[0]
    assert config["time_step_limit"][1] == {"__float__": "Infinity"}
    assert parse_config(config, "config.json")[1].time_step_limit == [0.0, math.inf]
    assert verify(tmp_path, "--tokens", "4")["first_departure"] is None


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (Rename("a", "b"), "must be a tuple of rules"),
        ((renames({"a": "b"}),), "Unpack a tuple of rules"),
        ((Drop("("),), "pattern of the weight rule Drop"),
        ((Regroup("embed", (1, 2)),), r"rule Regroup.* fails on model.embed_tokens.weight"),
        ((Convert("embed", lambda tensor: tensor),), "rule Convert.* fails on"),
        ((Convert("embed", lambda tensor, config: tensor.chunk(2)),), "returned a tuple, not a tensor"),
        ((Rename(r"^model\.", ""), Transpose("embed")), r"has shape \[64, 128\], but the config asks for \[128, 64\]"),
    ],
)
def test_a_weight_rule_of_the_wrong_shape(rules, message, tmp_path, monkeypatch, capsys):
    save_tiny(tmp_path, CONFIGS["llama"])
    monkeypatch.setattr(llama.Model, "weight_rules", rules)
    assert main(["verify", str(tmp_path)]) == 1
    assert re.search(message, capsys.readouterr().err)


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
