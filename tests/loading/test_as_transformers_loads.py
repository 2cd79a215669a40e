"""The arguments that scripts for transformers pass, and checkpoints that bring code or leftovers."""

import json
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig

from modeling import ModelingError
from modeling.cli import main
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, like_llama
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny, tokens

IDS = torch.tensor([tokens(40, 0)])
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


def with_keys(folder, **keys):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))
    return folder


def test_arguments_without_effect(llama):
    idle = {"quantization_config": None, "use_cache": False, "use_safetensors": True, "weights_only": True}
    idle |= {"load_in_8bit": False, "max_memory": None, "return_dict": True, "tie_word_embeddings": False}
    with pytest.raises(ModelingError, match="load_in_8bit=True is not implemented"):
        load(llama.folder, load_in_8bit=True)
    lm = load(llama.folder, **idle, use_auth_token=False, force_download=False, trust_remote_code=True)
    assert_close(lm(IDS).logits[0], llama.logits(IDS[0]))
    assert torch.equal(lm.get_input_embeddings()(IDS[0]), llama.oracle.get_input_embeddings()(IDS[0]))
    assert torch.equal(lm.get_output_embeddings().weight, llama.oracle.lm_head.weight)
    assert lm.get_memory_footprint() == 4 * llama.oracle.num_parameters()


@pytest.mark.parametrize("form", ["rope_scaling", "rope_parameters", "config", "rope_theta"])
def test_the_config_can_be_changed(llama, form):
    config = AutoConfig.from_pretrained(llama.folder)
    config.rope_parameters = config.rope_parameters | ({"rope_theta": 77.0} if form == "rope_theta" else YARN)
    oracle = AutoModelForCausalLM.from_pretrained(llama.folder, config=config, attn_implementation="eager")
    lm = load(llama.folder, **{form: {"config": config, "rope_theta": 77}.get(form, YARN)})
    assert (lm(IDS).logits[0] - llama.logits(IDS[0])).abs().max() > 0.01
    assert_close(lm(IDS).logits, oracle(IDS).logits.detach())


def test_bitsandbytes_config_for_nf4(llama):
    settings = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    lm = load(llama.folder, quantization_config=BitsAndBytesConfig(**settings))
    assert torch.equal(lm(IDS).logits, load(llama.folder, quantize="nf4")(IDS).logits)
    with pytest.raises(ModelingError, match="bnb_4bit_quant_type='fp4'"):
        load(llama.folder, quantization_config=BitsAndBytesConfig(load_in_4bit=True))


@pytest.mark.parametrize(
    "options",
    [{"renormalize_logits": True}, {"remove_invalid_values": True}, {"exponential_decay_length_penalty": (2, 3.0)}],
)
def test_more_options_of_generate(llama, options):
    options = options | {"max_new_tokens": 8, "return_dict_in_generate": True, "output_scores": True}
    found, expected = (model.generate(IDS, **options) for model in (load(llama.folder), llama.oracle))
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert_close(found.scores[0], expected.scores[0])


@pytest.mark.parametrize(
    ("config", "auto_map"),
    [
        (LLAMA, {"AutoModelForCausalLM": "modeling_mine.MyLlamaForCausalLM"}),
        (LLAMA, {"AutoModelForCausalLM": "modeling_llama.LlamaForCausalLM"}),
        (CONFIGS["qwen2"], {"AutoModel": "modeling_qwen.Qwen2Model"}),
        (CONFIGS["deepseek_v3"], {"AutoModelForCausalLM": "modeling_mine.Mine"}),
        (like_llama("helium", head_dim=16), {"AutoModelForCausalLM": "modeling_mine.MineForCausalLM"}),
    ],
)
def test_unknown_model_code_is_refused_unless_waived(config, auto_map, tmp_path, capsys):
    tiny = save_tiny(tmp_path, config)
    with_keys(tmp_path, auto_map=auto_map)
    for options in ({}, {"trust_remote_code": True}):
        with pytest.raises(ModelingError, match="trust_remote_code=False"):
            load(tmp_path, **options)
    assert [main([command, str(tmp_path)]) for command in ("plan", "verify")] == [1, 1]
    assert main(["plan", str(tmp_path), "--no-trust-remote-code"]) == 0
    assert_close(load(tmp_path, trust_remote_code=False)(IDS).logits[0], tiny.logits(IDS[0]))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (CONFIGS["deepseek_v3"], "deepseek-ai/DeepSeek-V3--modeling_deepseek.DeepseekV3ForCausalLM"),
        (like_llama("helium", head_dim=16), "modeling_helium.HeliumForCausalLM"),
    ],
)
def test_a_publishers_own_class_loads(config, name, tmp_path):
    tiny = save_tiny(tmp_path, config)
    lm = load(with_keys(tmp_path, auto_map={"AutoModelForCausalLM": name}), trust_remote_code=True)
    assert_close(lm(IDS).logits[0], tiny.logits(IDS[0]))


@pytest.mark.parametrize("shards_remain", [False, True])
def test_an_index_beside_the_same_weights(llama, tmp_path, shards_remain):
    llama.oracle.save_pretrained(tmp_path, max_shard_size="200KB")
    for shard in () if shards_remain else list(tmp_path.glob("model-*")):
        shard.unlink()
    shutil.copy(llama.folder / "model.safetensors", tmp_path)
    assert_close(load(tmp_path)(IDS).logits[0], llama.logits(IDS[0]))


def test_a_draft_model_of_a_fallback_type(llama, tmp_path):
    draft = save_tiny(tmp_path, like_llama("helium", head_dim=16, vocab_size=260))
    lm = load(llama.folder, speculate=draft.folder, draft_tokens=2)
    assert lm.complete(IDS, max_new_tokens=8, ignore_eos=True)[0].token_ids == llama.greedy(IDS[0].tolist(), 8)
    assert lm.stats.drafted_tokens


@pytest.mark.parametrize("drafter", ["suffix", "model"])
def test_a_drafter_with_an_adapter_that_shrank_the_vocabulary(llama, tmp_path, drafter):
    shrunk = save_adapter(llama.folder, tmp_path, resize=200, target_modules=["embed_tokens", "lm_head"])
    lm = load(llama.folder, speculate=llama.folder if drafter == "model" else drafter, draft_tokens=3)
    prompt = [token % 200 for token in tokens(30, 0)]
    lm.complete([prompt], max_new_tokens=30, ignore_eos=True)
    lm.load_adapter(tmp_path)
    assert lm.complete([prompt], max_new_tokens=30, ignore_eos=True)[0].token_ids == shrunk.greedy(prompt, 30)
