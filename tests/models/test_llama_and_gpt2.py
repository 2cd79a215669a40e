import pytest
import torch

from modeling import ModelingError
from tests.support.agreement import assert_agrees
from tests.support.setups import GPU_FLOAT32, GPU_HALF, QUEUED, SLOWLY_INTERPRETED, TORCH, load
from tests.support.tiny import GPT2, LLAMA, save_tiny, tokens


def rotary(kind, **settings):
    return LLAMA | {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
VARIANTS = {
    "tied": LLAMA | {"tie_word_embeddings": True},
    "biases": LLAMA | {"attention_bias": True, "mlp_bias": True},
    "wide heads": LLAMA | {"head_dim": 24, "num_key_value_heads": 1, "hidden_act": "gelu"},
    "linear": rotary("linear", factor=3.0),
    "llama3": rotary(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "yarn": rotary("yarn", **YARN),
    "yarn in full": rotary(
        "yarn", **YARN, beta_fast=8.0, beta_slow=2.0, truncate=False, mscale=1.0, mscale_all_dim=0.6
    ),
    "yarn with a gain": rotary("yarn", **YARN, attention_factor=0.8),
    "dynamic": rotary("dynamic", factor=2.0),
    "longrope": rotary("longrope", short_factor=[1.5] * 8, long_factor=[4.0] * 8, original_max_position_embeddings=64),
    "gpt2 scales": GPT2 | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 80, "tie_word_embeddings": False},
}


@pytest.mark.parametrize("setup", [TORCH, QUEUED, SLOWLY_INTERPRETED, GPU_FLOAT32, *GPU_HALF])
@pytest.mark.parametrize("config", [LLAMA, GPT2], ids=["llama", "gpt2"])
def test_family_agrees_with_transformers(config, setup, tmp_path):
    assert_agrees(save_tiny(tmp_path, config), setup)


@pytest.mark.parametrize("config", VARIANTS.values(), ids=VARIANTS)
def test_variant_agrees_with_transformers(config, tmp_path):
    assert_agrees(save_tiny(tmp_path, config), {"device": "cpu"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_on_the_cpu(llama, dtype):
    assert_agrees(llama, {"device": "cpu", "dtype": dtype})


def test_rotary_that_depends_on_length_is_refused_where_a_backend_cannot_switch(tmp_path):
    lm = load(save_tiny(tmp_path, VARIANTS["longrope"]).folder, attention="flat_paged")
    with pytest.raises(ModelingError, match="context length of 64"):
        lm(torch.tensor([tokens(65, 0)]))
    assert len(lm.complete([tokens(60, 0)], ignore_eos=True)[0].token_ids) == 5
