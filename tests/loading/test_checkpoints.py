import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import modeling
from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.families import GOLDEN, read
from tests.support.setups import load
from tests.support.tiny import GPT2, LLAMA, save_tiny, save_tokenizer, tokens

IDS = tokens(12, 0)
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama.folder, tmp_path / "copy")


def assert_loads(folder, tiny):
    lm = load(folder)
    torch.testing.assert_close(lm(torch.tensor([IDS])).logits[0], tiny.logits(IDS), atol=1e-4, rtol=0)
    return lm


def rewrite(folder, change):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file({k: v for k, v in change(weights).items() if v is not None}, folder / "model.safetensors")


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_sharded_safetensors(tmp_path):
    tiny = save_tiny(tmp_path, LLAMA, max_shard_size="40KB")
    assert len(list(tmp_path.glob("model-*"))) > 3
    assert assert_loads(tmp_path, tiny).tokenizer is None

    shard = min(tmp_path.glob("model-*"))
    shutil.copy(shard, tmp_path / "model.safetensors")
    with pytest.raises(ModelingError, match="two sets of weights"):
        load(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    shard.unlink()
    with pytest.raises(ModelingError, match=shard.name):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../other.safetensors"}}))
    with pytest.raises(ModelingError, match="not directly in its folder"):
        load(tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    with pytest.raises(ModelingError, match="but not their index"):
        load(tmp_path)


def test_pickled_weights_load_but_never_run_code(folder, llama):
    (folder / "model.safetensors").unlink()
    torch.save(llama.oracle.state_dict(), folder / "pytorch_model.bin")
    assert_loads(folder, llama)

    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(folder / "ran"),)

    torch.save({"weight": Trap()}, folder / "pytorch_model.bin")
    with pytest.raises(ModelingError, match=r"pytorch_model\.bin .* would run code"):
        load(folder)
    assert not (folder / "ran").exists()


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module._orig_mod."])
def test_wrapper_prefixes_and_stored_frequencies(folder, llama, prefix):
    rewrite(folder, lambda w: {prefix + k: v for k, v in w.items()} | {"model.rotary_emb.inv_freq": torch.ones(8)})
    assert_loads(folder, llama)


def test_gpt2_as_published(tmp_path):
    tiny = save_tiny(tmp_path, GPT2)
    rewrite(
        tmp_path,
        lambda w: {k.removeprefix("transformer."): v for k, v in w.items()} | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)},
    )
    assert_loads(tmp_path, tiny)


def test_a_stored_head_that_differs_wins_over_the_config(folder, llama):
    edit_config(folder, tie_word_embeddings=True)
    assert_loads(folder, llama)
    rewrite(folder, lambda w: w | {"lm_head.weight": w["model.embed_tokens.weight"].clone()})
    model = load(folder).model
    assert model.lm_head.weight is model.embed_tokens.weight


BAD_WEIGHTS = {
    f"lacks .*{K_PROJ}": lambda w: w | {K_PROJ: None},
    "lacks .*model.norm.weight": lambda w: w | {"model.norm.weight": None},
    "lacks .*: lm_head.weight": lambda w: w | {"lm_head.weight": None},
    "k_proj.bias has no place": lambda w: w | {K_PROJ.replace("weight", "bias"): torch.ones(32)},
    rf"{K_PROJ} has shape \[1, 64\]": lambda w: w | {K_PROJ: torch.ones(1, 64)},
    f"{K_PROJ} is stored as torch.int8": lambda w: w | {K_PROJ: w[K_PROJ].to(torch.int8)},
    "are the same weight": lambda w: w | {f"module.{K_PROJ}": w[K_PROJ].clone()},
}


@pytest.mark.parametrize("message", BAD_WEIGHTS)
def test_errors_name_file_and_tensor(folder, message):
    rewrite(folder, BAD_WEIGHTS[message])
    with pytest.raises(ModelingError, match=rf"model\.safetensors.*{message}"):
        load(folder)


LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.safetensors", lambda content: content[:-100], "truncated"),
        ("model.safetensors", lambda _: b"", "truncated"),
        ("model.safetensors", lambda _: LFS_POINTER, "Git LFS"),
        ("generation_config.json", lambda _: b'{"eos_token_id": [2, 7],}', "not valid JSON.*line 1"),
        ("config.json", lambda content: b'{"rms_norm_eps": 0.1,' + content[1:], "'rms_norm_eps' is given twice"),
        ("tokenizer.json", lambda content: content[:-100], "not valid JSON"),
        ("tokenizer.json", lambda _: LFS_POINTER, "Git LFS"),
        ("tokenizer_config.json", lambda _: b"[]", "must hold a JSON object"),
        ("tokenizer.json", lambda content: content.replace(b'"id": 0', b'"id": "0"'), "invalid type.*line"),
        ("tokenizer_config.json", lambda _: b'{"model_max_length": "512"}', "model_max_length"),
        ("chat_template.jinja", lambda _: LFS_POINTER, "Git LFS"),
    ],
)
def test_damaged_files(folder, file, damage, message):
    (folder / file).write_bytes(damage((folder / file).read_bytes()))
    with pytest.raises(ModelingError, match=rf"/{file}.*{message}"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_every_text_file_as_windows_saves_it(encoding, tmp_path):
    tiny, tokenizer = save_tiny(tmp_path, LLAMA, max_shard_size="100KB"), save_tokenizer(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [2, 7], "eos_token_id": [2, 7]}')
    for path in [*tmp_path.glob("*.json"), tmp_path / "chat_template.jinja"]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    lm, messages = assert_loads(tmp_path, tiny), [{"role": "user", "content": "Où?"}]
    assert lm.tokenizer.apply_chat_template(messages) == tokenizer.apply_chat_template(messages)
    assert (lm.generation_config.eos_token_id, lm.tokenizer.name_or_path) == ([2, 7], str(tmp_path))


def test_a_stored_nan_gives_no_tokens(folder):
    rewrite(folder, lambda w: w | {K_PROJ: w[K_PROJ].fill_diagonal_(torch.nan)})
    with pytest.raises(ModelingError, match="not finite"):
        load(folder).complete([IDS], max_new_tokens=1)


def test_the_trainers_use_cache_does_not_cost_the_context(folder, llama):
    edit_config(folder, use_cache=False)
    (score,) = load(folder).score([(IDS, [8, 9])])
    assert score.logprob == pytest.approx(llama.logprobs(IDS, [8, 9]).sum().item(), abs=1e-4)


def test_a_compiled_adapter_as_windows_saves_it(llama, tmp_path):
    peft, weights = save_adapter(llama.folder, tmp_path), tmp_path / "adapter_model.safetensors"
    save_file({f"_orig_mod.{name}": tensor.clone() for name, tensor in load_file(weights).items()}, weights)
    config = json.loads((path := tmp_path / "adapter_config.json").read_text())
    path.write_text(json.dumps(config, indent=2), "utf-8-sig", newline="\r\n")
    assert_loads(tmp_path, peft)
    path.write_text(json.dumps(config | {"rank_pattern": {"q_proj": 4.5}}))
    with pytest.raises(ModelingError, match=r"rank_pattern.* must be an integer, not 4\.5"):
        load(tmp_path)


BAD_CONFIGS = {
    "Unknown model type 'llamma'.*gpt2": {"model_type": "llamma", "architectures": None},
    "layers.1.* has no place": {"num_hidden_layers": 1},
    "rope_type": {"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}},
    "rope_theta twice": {"rope_theta": 5e5},
    "hidden_size": {"hidden_size": "64"},
    "truncate is the text 'false'": {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, "truncate": "false"}},
    "activation 'tanhshrink'": {"hidden_act": "tanhshrink"},
    "partial_rotary_factor": {"partial_rotary_factor": 0.5},
    "bitsandbytes": {"quantization_config": {"quant_method": "bitsandbytes"}},
}


@pytest.mark.parametrize("message", BAD_CONFIGS)
def test_bad_configs(folder, message):
    edit_config(folder, **BAD_CONFIGS[message])
    with pytest.raises(ModelingError, match=message):
        load(folder)


@pytest.mark.parametrize(("size", "message"), [(64.0, r"must be an integer, not 64\.0"), ("64", "is the text '64'")])
def test_a_size_of_the_wrong_type_is_named_in_a_family_that_transformers_lacks(size, message):
    with pytest.raises(ModelingError, match=f"hidden_size {message}"):
        modeling.from_config(read(GOLDEN / "chatglm3")[0] | {"hidden_size": size})


def test_every_rotary_spelling_keeps_its_base():
    def frequencies(**spelling):
        return modeling.from_config(LLAMA | spelling, max_cache_tokens=16).model.specs[0].rotary.frequencies

    plain = frequencies(rope_theta=5e5, rope_scaling=None)
    new, halved = {"rope_type": "default", "rope_theta": 5e5}, {"type": "linear", "factor": 2.0}
    assert plain == frequencies(rope_parameters=new) != frequencies()
    assert (
        frequencies(rope_parameters=new, rope_scaling=halved)
        == frequencies(rope_theta=5e5, rope_scaling=halved)
        == tuple(f / 2 for f in plain)
    )


def test_a_mistyped_path_is_named(tmp_path):
    with pytest.raises(ModelingError, match=r"no folder .*absent"):
        load(tmp_path / "absent")
    with pytest.raises(ModelingError, match=r"has no config\.json"):
        load(tmp_path)
    with pytest.raises(ModelingError, match="no folder ~nobody-at-all"):
        load("~nobody-at-all/model")


def test_a_folder_that_may_not_be_read_is_named(tmp_path, monkeypatch):
    def refuse(_):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr(type(tmp_path), "iterdir", refuse)
    with pytest.raises(ModelingError, match=f"{tmp_path.name} cannot be read: Permission denied"):
        load(tmp_path)
