"""The families that are made of other families' layers."""

import copy

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import modeling
from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_agrees, assert_close
from tests.support.families import CONFIGS, RELATIVES, make, read, write
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.tiny import Tiny, randomise, save_tiny, tokens

PROMPT = tokens(40, 0)


def assert_same_logits(folder, tiny):
    assert_close(load(folder)(torch.tensor([PROMPT])).logits[0], tiny.logits(PROMPT))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", RELATIVES)
def test_family_agrees_with_transformers(name, setup, tmp_path):
    assert_agrees(make(name, tmp_path), setup, steps=5)


@pytest.mark.parametrize("family", ["ernie4_5_moe", "minicpm5_moe", "minimax_m2"])
def test_a_router_stays_in_float32(family, tmp_path):
    tiny, name = make(family, tmp_path), "layers.1.mlp.gate.weight"
    lm = load(tmp_path, dtype="bfloat16")
    assert torch.equal(lm.model.get_parameter(name), tiny.oracle.model.get_parameter(name))
    assert lm(torch.tensor([PROMPT])).logits.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("name", RELATIVES)
def test_lora_equals_peft(name, tmp_path):
    base = make(name, tmp_path / "base")
    peft, lm = save_adapter(base.folder, tmp_path / "lora"), load(base.folder)
    lm.load_adapter(peft.folder)
    lm.update_weights(base.oracle.state_dict())
    assert_close(lm(torch.tensor([PROMPT])).logits[0], peft.logits(PROMPT))


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gpt_neox", {"use_parallel_residual": False, "attention_bias": False, "rotary_pct": 1.0}),
        ("glm4_moe", {"use_qk_norm": False, "norm_topk_prob": False}),
        ("glm4_moe_lite", {"rope_interleave": False, "q_lora_rank": None}),
        ("ernie4_5_moe", {"moe_num_shared_experts": 0, "moe_layer_start_index": 0, "moe_layer_end_index": 0}),
    ],
)
def test_other_settings(name, changes, tmp_path):
    assert_same_logits(tmp_path, save_tiny(tmp_path, RELATIVES[name] | changes))


@pytest.mark.parametrize("text", [RELATIVES["ministral3"], CONFIGS["mistral"]], ids=["ministral3", "mistral"])
def test_the_text_part_of_mistral3(text, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("mistral3", text_config=copy.deepcopy(text), vision_config=vision)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    randomise(model, 0)
    model.save_pretrained(tmp_path)
    assert_same_logits(tmp_path, Tiny(tmp_path, model))


def test_kimi_k2_is_deepseek_v3(tmp_path):
    tiny = make("deepseek_v3", tmp_path)
    config, weights = read(tmp_path)
    assert_same_logits(write(tmp_path / "kimi", config | {"model_type": "kimi_k2"}, weights), tiny)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("cohere2", {"use_parallel_block": False}, "use_parallel_block"),
        ("ernie4_5", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("ernie4_5_moe", {"use_bias": True}, "use_bias"),
        ("ernie4_5_moe", {"moe_norm_min": 0.5}, "moe_norm_min"),
        ("glm4_moe", {"scoring_func": "softmax"}, "scoring_func"),
        ("glm4_moe_lite", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("glm_moe_dsa", {"index_topk_pattern": "SF"}, "indexer_types must start with 'full'"),
        ("granitemoe", {"logits_scaling": None}, "logits_scaling"),
        ("olmo3", {"rope_scaling": None, "rope_theta": 1e4}, "the same rope_theta"),
        ("phi3", {"lm_head_bias": True}, "lm_head_bias"),
    ],
)
def test_what_is_not_implemented_is_refused(name, changes, message):
    with pytest.raises(ModelingError, match=message):
        modeling.from_config(RELATIVES[name] | changes, device="cpu")
