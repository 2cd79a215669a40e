import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import modeling
from modeling.cli import main
from tests.support.adapters import save_adapter
from tests.support.families import CONFIGS, GOLDEN
from tests.support.quantised import FP8_TABLE
from tests.support.tiny import require_type

PUBLISHED = Path(__file__).parents[3] / "shared" / "configs"
LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
LLAMA_8B |= {"num_key_value_heads": 8, "max_position_embeddings": 131072, "torch_dtype": "bfloat16"}


def counted():
    """The last column of the folder's table, or the text part where it names one."""
    table = (PUBLISHED / "README.md").read_text() if PUBLISHED.is_dir() else ""
    rows = re.findall(r"^\| (\S+\.json) .*\| ([\d,]+)(?: \(text ([\d,]+)\))?[^|]*\|$", table, re.MULTILINE)
    assert len(rows) == len(list(PUBLISHED.glob("*.json")))
    return [pytest.param(file, int((text or whole).replace(",", "")), id=file) for file, whole, text in rows]


@pytest.fixture
def plan(capsys, tmp_path):
    def run(config, *flags):
        if isinstance(config, dict):
            (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path if isinstance(config, dict) else config), "--json", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize(("file", "parameters"), counted())
def test_parameters_of_published_configs(file, parameters, plan):
    assert plan(PUBLISHED / file)["parameters"] == parameters


@pytest.mark.parametrize(
    "model_type",
    [
        *("lfm3", "lfm3_vl", "glm5_next", "olmo_hybrid", "minicpm5_moe", "minimax_m2", "muse_glimmer", "qwen3_vl_moe"),
        *("qwen4", "qwen4_moe", "qwen4_exp"),
    ],
)
def test_parameters_of_default_configs(model_type, plan):
    """Of the language model: a vision tower takes no memory until an image comes."""
    require_type(model_type)
    # `qwen4_exp` has no default indexer, without which transformers builds nothing, and by default no n-gram table.
    text = {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 256, "indexer_budget": 2048}
    text |= {"indexer_compress_ratio": 4, "ple_layer_ids": [2], "eos_token_id": 248044}
    config = AutoConfig.for_model(model_type, **({"text_config": text} if model_type == "qwen4_exp" else {}))
    with torch.device("meta"):
        model = (AutoModelForImageTextToText if config.sub_configs else AutoModelForCausalLM).from_config(config)
    weights = {*model.get_decoder().parameters(), *model.lm_head.parameters()}
    assert plan(config.to_dict())["parameters"] == sum(parameter.numel() for parameter in weights)


@pytest.mark.parametrize(("changes", "size"), [({}, "76.29 GiB"), ({"quantization_config": FP8_TABLE}, "38.15 GiB")])
def test_an_ngram_table_is_counted_apart_from_the_weights(changes, size, plan):
    """By default it has 320,001,536 rows of 128."""
    config = {"model_type": "qwen4_exp_text", "num_hidden_layers": 4, "eos_token_id": 2, "dtype": "bfloat16", **changes}
    without, with_table = plan(config), plan(config | {"ple_layer_ids": [2]})
    assert with_table["weight_bytes"] - without["weight_bytes"] < 2**27
    assert f"N-gram tables stay in host memory, and take {size} of it." in with_table["notes"]


def test_llama_on_a_card_that_this_machine_may_lack(plan):
    found = plan(LLAMA_8B, "--memory", "80GB", "--device", "cuda")
    assert (found["parameters"], found["weight_bytes"]) == (8_030_261_248, 16_060_522_496)
    assert found["cache_bytes_per_token"] == 32 * 2 * 8 * 128 * 2
    assert found["tokens"] == (80 * 10**9 - 16_060_522_496) // 2 // 131072 - 1
    assert [(group["backend"], group["pool"]) for group in found["groups"]] == [("triton", "paged")]


def test_weights_that_do_not_fit(plan):
    found = plan(LLAMA_8B, "--memory", "8 GiB")
    assert found["tokens"] == 0 and found["memory_bytes"] == 8 << 30 and "The weights do not fit." in found["notes"]


def test_latents_and_windows_need_less(plan):
    assert plan(CONFIGS["deepseek_v3"])["cache_bytes_per_token"] == 2 * (32 + 8) * 4
    assert plan(CONFIGS["deepseek_v3"], "--kv-pool", "mha")["cache_bytes_per_token"] == 2 * 4 * (24 + 24) * 4
    windowed = plan(CONFIGS["gemma2"], "--memory", "100MB")
    full = plan(CONFIGS["gemma2"] | {"layer_types": ["full_attention"] * 2}, "--memory", "100MB")
    assert windowed["cache_bytes_per_token"] == windowed["window_bytes_per_token"] == 512
    assert windowed["tokens"] > 1.9 * full["tokens"]


def test_the_plan_is_what_loading_does(plan, monkeypatch):
    found = plan(GOLDEN / "internlm2", "--memory", "20MB", "--device", "cpu")
    monkeypatch.setattr("modeling.devices.cpu.Cpu.free_memory", lambda _: 20 * 10**6 - found["weight_bytes"])
    assert (
        f"{found['tokens']:,} tokens in pages" in modeling.from_pretrained(GOLDEN / "internlm2", device="cpu").explain()
    )


def test_text(capsys):
    assert main(["plan", str(GOLDEN / "grok1"), "--device", "cpu"]) == 0
    assert re.search(r"^parameters: [\d,]+$.*backend (cpu|torch), pool paged", capsys.readouterr().out, re.M | re.S)


@pytest.mark.parametrize("memory", ["80", "0GB", "eighty", "80XB", "1,5GB"])
def test_bad_memory(memory, capsys):
    assert main(["plan", str(GOLDEN / "grok1"), "--memory", memory]) == 1
    assert "--memory" in capsys.readouterr().err


def test_a_trainers_folder_is_sized_as_what_it_loads(llama, tmp_path, capsys):
    shutil.copytree(llama.folder, tmp_path / "verl" / "actor" / "huggingface")
    sizes = []
    for folder in (llama.folder, tmp_path / "verl", save_adapter(llama.folder, tmp_path / "lora").folder):
        assert main(["plan", str(folder), "--device=cpu", "--memory=1GB", "--json"]) == 0
        sizes.append(json.loads(capsys.readouterr().out))
    assert sizes[0] == sizes[1] == sizes[2]
    assert main(["verify", str(tmp_path / "verl"), "--device=cpu", "--tokens=16"]) == 0
