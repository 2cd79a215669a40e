"""What trainers leave in a model's or an adapter's folder besides its weights."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

import modeling
from modeling import ModelingError
from tests.support import families, stateful
from tests.support.adapters import save_adapter
from tests.support.chat import script
from tests.support.setups import assert_idle, load
from tests.support.tiny import LLAMA, save_tiny, save_tokenizer, tokens

HYBRID = stateful.CONFIGS["qwen3_5_text"] | {"model_type": "qwen3_5_text"}
PAIR = [([5, 6], [7, 8])]
HI = [{"role": "user", "content": "Hi"}]


def add_tensors(path, names):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors | {name: torch.ones(1, 64) for name in names}, path)


@pytest.mark.parametrize(
    "names",
    [
        ["v_head.summary.weight", "v_head.summary.bias"],
        ["value_head.weight"],
        ["score.weight"],
        ["medusa_head.0.1.weight"],
        ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.layers.1.mlp.up_proj._extra_state"],
    ],
    ids=lambda names: names[0],
)
def test_tensors_that_text_logits_never_use_are_listed(llama, tmp_path, names):
    model, adapter = (
        shutil.copytree(llama.folder, tmp_path / "model"),
        save_adapter(llama.folder, tmp_path / "a").folder,
    )
    plain = load(llama.folder)
    expected = plain.score(PAIR) + plain.score(PAIR, adapter=plain.load_adapter(adapter))
    add_tensors(model / "model.safetensors", names)
    add_tensors(adapter / "adapter_model.safetensors", [f"base_model.model.{name}" for name in names])
    lm = load(model)
    lm.update_weights(model)
    assert lm.score(PAIR) + lm.score(PAIR, adapter=lm.load_adapter(adapter)) == expected
    assert [lm.explain().count(name) for name in names] == [3] * len(names)

    add_tensors(model / "model.safetensors", ["model.layers.0.gate.weight"])
    add_tensors(adapter / "adapter_model.safetensors", ["base_model.model.my_head.weight"])
    for refused in (lambda: load(model), lambda: lm.load_adapter(adapter)):
        with pytest.raises(ModelingError, match="has no place"):
            refused()


def test_lora_on_a_vision_tower_is_listed(tmp_path):
    base = save_tiny(tmp_path / "base", HYBRID).folder
    adapter = save_adapter(base, tmp_path / "a", target_modules=["q_proj"])
    add_tensors(
        adapter.folder / "adapter_model.safetensors",
        [f"base_model.model.model.visual.blocks.{n}.attn.q_proj.lora_{ab}.weight" for n in (0, 1) for ab in "AB"],
    )
    lm = load(adapter.folder)
    assert lm.score(PAIR)[0].logprob == pytest.approx(adapter.logprobs(*PAIR[0]).sum().item(), abs=1e-4)
    assert "visual.blocks.*.attn.q_proj.lora_A.weight (2)" in lm.explain()


def test_an_adapter_brings_its_tokenizer_though_the_base_had_spare_rows(tmp_path):
    base = save_tiny(tmp_path / "base", LLAMA | {"vocab_size": 324}).folder
    tokenizer = save_tokenizer(base)
    adapter = save_adapter(base, tmp_path / "a", modules_to_save=["embed_tokens", "lm_head"])
    tokenizer.save_pretrained(adapter.folder)
    lm = load(base)
    base_tokenizer = lm.tokenizer
    assert lm.load_adapter(adapter.folder) and lm.tokenizer is base_tokenizer

    tokenizer.add_tokens(["<new>"])
    tokenizer.save_pretrained(adapter.folder)
    lm.load_adapter(adapter.folder)
    adapted, bases = lm.score([("a", "<new>")] * 2, adapter=["default", None])
    assert adapted.logprob == pytest.approx(adapter.logprobs(tokenizer.encode("a"), [260]).item(), abs=1e-4)
    assert len(bases.token_logprobs) == 5


def test_an_adapter_that_only_makes_a_known_token_special_brings_its_tokenizer(llama, tmp_path):
    folder = save_adapter(llama.folder, tmp_path).folder
    tokenizer, lm = save_tokenizer(folder), load(llama.folder)
    tokenizer.add_tokens(["a"], special_tokens=True)
    tokenizer.save_pretrained(folder)
    assert tokenizer.get_vocab() == lm.tokenizer.get_vocab()
    lm.load_adapter(folder)
    assert lm.tokenizer.decode(tokenizer.encode("ab"), skip_special_tokens=True) == "b"


@pytest.mark.parametrize("file", ["chat_template.jinja", "tokenizer_config.json", "generation_config.json"])
def test_an_adapter_brings_its_end_of_turn(llama, tmp_path, file):
    content = {
        "chat_template.jinja": "{% for m in messages %}{{ m.content }}<turn>{% endfor %}",
        "tokenizer_config.json": json.dumps({"eos_token": "<turn>"}),
        "generation_config.json": json.dumps({"eos_token_id": 3}),
    }
    (save_adapter(llama.folder, tmp_path).folder / file).write_text(content[file])
    lm = load(llama.folder)
    lm.tokenizer.chat_template = "{{ messages[0].content }}"
    for adapter, expected in (lm.load_adapter(tmp_path), [9, 3]), (None, [9, 3, 9]):
        script(lm, [9, 3, 9])
        assert lm.chat(HI, max_new_tokens=3, adapter=adapter).token_ids == expected


@pytest.mark.parametrize(
    "config",
    [LLAMA, families.CONFIGS["gemma2"], HYBRID],
    ids=["dense", "windows", "recurrent"],
)
def test_the_pages_of_an_adapter_that_is_gone_serve_the_next(config, tmp_path):
    base = save_tiny(tmp_path / "base", config).folder
    adapter, lm = save_adapter(base, tmp_path / "a", target_modules=["q_proj"]).folder, load(base)
    pairs, touched = [(tokens(70, 0) + tokens(20, seed), [5]) for seed in (1, 2)], []
    expected = lm.score(pairs)
    kept = lm._engine.scheduler.cache.tree.pages
    for unload in (True, True, False, False, True):
        lm.score(pairs, adapter=lm.load_adapter(adapter))
        touched.append(lm._engine.scheduler.cache.allocator._touched)
        if unload:
            lm.unload_adapter("default")
    assert len(set(touched)) == 1 and lm._engine.scheduler.cache.tree.pages == kept > 0
    assert lm.score(pairs)[0].logprob == pytest.approx(expected[0].logprob, abs=1e-4)
    assert_idle(lm)


def test_a_bitsandbytes_base_is_refused_with_the_way_out(llama, tmp_path):
    base = shutil.copytree(llama.folder, tmp_path / "base")
    adapter, config = (
        save_adapter(base, tmp_path / "checkpoint-1").folder,
        json.loads((base / "config.json").read_text()),
    )
    config["quantization_config"] = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    (base / "config.json").write_text(json.dumps(config))
    for refused in (lambda: load(adapter), lambda: modeling.sweep(tmp_path, ["a"])):
        with pytest.raises(ModelingError, match=r"bitsandbytes.*base= \(--base"):
            refused()
    assert load(adapter, base=llama.folder).score(PAIR)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="needs ulimit -v, which CUDA exceeds")
def test_a_toy_model_runs_under_a_memory_limit(llama):
    command = [sys.executable, "-m", "modeling", "generate", llama.folder, "Hi", "--max-new-tokens=2", "--device=cpu"]
    ran = subprocess.run(["sh", "-c", 'ulimit -v 4000000 && exec "$@"', "sh", *command], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr
