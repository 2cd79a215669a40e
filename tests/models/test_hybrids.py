"""The families with a short convolution, Mamba-2 or a decay per channel, against transformers."""

import pytest
import torch
import transformers

import modeling
from modeling import ModelingError
from modeling.engine.sampling.sampler import Sampler, SamplingNeeds
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_agrees, assert_close
from tests.support.families import VARIANTS, make, read, write
from tests.support.setups import CPU_BFLOAT16, GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, QUEUED, TORCH, assert_idle, load
from tests.support.stateful import HYBRIDS, ONE_OF_EACH_HYBRID, save_stateful
from tests.support.tiny import require_type, tokens

SLOW_BFLOAT16 = pytest.param(*CPU_BFLOAT16.values, id="bfloat16", marks=pytest.mark.slow)
EVERY_KIND = [*ONE_OF_EACH_HYBRID, "lfm3", "gemma4_text", "llama4_text"]


@pytest.fixture
def tiny(family, stateful, tmp_path):
    return make(family, tmp_path / "model") if family in VARIANTS else stateful(family)


def assert_completes(lm, tiny, prompts, count):
    for prompt, output in zip(
        prompts, lm.complete(prompts, max_new_tokens=count, ignore_eos=True, logprobs=True), strict=True
    ):
        expected = tiny.logits(prompt + output.token_ids)[len(prompt) - 1 : -1].log_softmax(-1).max(-1)
        assert output.token_ids == expected.indices.tolist()
        assert_close(torch.tensor(output.logprobs), expected.values, bound=2e-4)
    assert_idle(lm)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("family", HYBRIDS)
def test_agrees_with_transformers(tiny, setup):
    assert_agrees(tiny, setup, length=80, chunk=67, steps=4)


@pytest.mark.parametrize("setup", [SLOW_BFLOAT16, GPU_BFLOAT16])
@pytest.mark.parametrize("family", [*ONE_OF_EACH_HYBRID, "falcon_h1", "mamba2", "lfm3", "olmo_hybrid"])
def test_16_bit_error_is_near_that_of_transformers(stateful, family, setup):
    every_expert = {"num_experts_per_tok": 4} if "num_experts_per_tok" in HYBRIDS[family] else {}
    assert_agrees(stateful(family, **every_expert), setup, length=140, chunk=67, steps=32)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
@pytest.mark.parametrize("family", ["lfm2", "nemotron_h", "glm5_next"])
def test_triton_backend_with_padded_graph_steps(tiny, setup):
    assert_completes(load(tiny.folder, setup, chunk_tokens=13), tiny, [tokens(15, 1), tokens(1, 2)], 3)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", EVERY_KIND)
def test_preempted_requests_resume(tiny, setup):
    lm = load(tiny.folder, setup, max_cache_tokens=48)
    assert_completes(lm, tiny, [tokens(10, seed) for seed in range(3)], 14)
    assert lm.stats.preemptions > 0


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", EVERY_KIND)
def test_rejected_drafts_are_rolled_back(tiny, setup, monkeypatch):
    """The model drafts for itself, but greedily, so that sampling rejects some of its drafts."""
    monkeypatch.setattr(Sampler, "draft_needs", lambda *_: SamplingNeeds())
    prompts, options = [tokens(9, 1), tokens(3, 2)], {"max_new_tokens": 16, "ignore_eos": True, "logprobs": True}
    options |= {"temperature": 2.0, "seed": 0, "top_k": 2}
    lm = load(tiny.folder, setup, speculate=tiny.folder, draft_tokens=3)
    for prompt, output in zip(prompts, lm.complete(prompts, **options), strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids), bound=2e-4)
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("lfm2", "all-linear"),
        ("nemotron_h", ["in_proj", "q_proj", "up_proj", "fc2_latent_proj"]),
        ("granitemoehybrid", ["in_proj", "v_proj", "input_linear"]),
        ("kimi_linear", ["q_proj", "f_a_proj", "g_b_proj", "b_proj"]),
        ("gemma4_text", ["q_proj", "k_proj", "up_proj", "per_layer_input_gate", "per_layer_projection"]),
        ("llama4_text", ["q_proj", "o_proj", "gate_proj"]),
        ("lfm3", "all-linear"),
        ("olmo_hybrid", "all-linear"),
        ("glm5_next", ["q_proj", "f_a_proj", "q_b_proj", "kv_b_proj", "wk", "o_proj"]),
    ],
)
def test_adapters_agree_with_peft(tiny, targets, tmp_path):
    adapter, pair = save_adapter(tiny.folder, tmp_path / "lora", target_modules=targets), (tokens(14, 1), tokens(6, 2))
    found = load(adapter.folder).score([pair])[0].token_logprobs
    assert_close(torch.tensor(found), adapter.logprobs(*pair), bound=2e-4)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("lfm2", {"block_auto_adjust_ff_dim": False, "conv_bias": False, "conv_L_cache": 5}),
        ("lfm2_moe", {"use_expert_bias": False, "norm_topk_prob": False}),
        ("granitemoehybrid", {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_conv_bias": False}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_n_groups": 2, "mamba_proj_bias": True, "mlp_bias": True}),
        ("falcon_h1", {"mamba_rms_norm": True, "mamba_norm_before_gate": False, "projectors_bias": True}),
        ("nemotron_h", {"moe_latent_size": None, "mlp_bias": True, "use_bias": True, "time_step_limit": [0.1, 2.0]}),
        ("kimi_linear", {"q_lora_rank": 16, "linear_conv_kernel_dim": 2}),
        ("lfm3", {"use_sandwich_norm": False, "use_attention_gate": False, "tie_word_embeddings": False}),
        ("olmo_hybrid", {"linear_allow_neg_eigval": False, "rope_parameters": {"rope_theta": None}}),
        ("glm5_next", {"linear_lower_bound": None, "index_kpool": 1, "norm_topk_prob": False}),
    ],
)
def test_config_options_are_honoured_and_a_live_model_updates_the_weights(family, changes, tmp_path):
    tiny, prompt = save_stateful(tmp_path, family, **changes), tokens(20, seed=1)
    lm = load(tiny.folder, chunk_tokens=3)
    assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))
    for weight in tiny.oracle.parameters():
        weight.data.mul_(0.9)
    lm.update_weights(tiny.oracle.state_dict())
    assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


def test_olmo_hybrids_convolutions_as_published(stateful, tmp_path):
    """transformers saves equal thirds under these names."""
    tiny, prompt, path = stateful("olmo_hybrid"), tokens(20, seed=1), "model.layers.0.linear_attn"
    (config, weights), whole = read(tiny.folder), tiny.oracle.get_parameter(f"{path}.conv1d.weight").detach()
    weights |= {f"{path}.{name}_conv1d.weight": x for name, x in zip("qkv", whole.split([32, 32, 128]), strict=True)}
    assert_close(load(write(tmp_path, config, weights))(torch.tensor([prompt])).logits[0], tiny.logits(prompt))


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("lfm2", {"conv_L_cache": 1}, "length of a convolution"),
        ("bamba", {"mamba_n_groups": 3}, "3 groups do not divide 8"),
        ("bamba", {"time_step_limit": [2.0, 1.0]}, "time step"),
        ("falcon_h1", {"ssm_multipliers": [1.0]}, "5 numbers"),
        ("nemotron_h", {"sliding_window": 8}, "sliding_window"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope"),
        ("lfm3", {"attention_bias": True}, "attention_bias"),
        ("lfm3", {"rope_parameters": {"rope_theta": 1e4}}, "no entry for the full_attention layers"),
        ("glm5_next", {"index_kpool_always_select_tail": False}, "index_kpool_always_select_tail"),
        ("glm5_next", {"index_topk_pattern": "FSF"}, "first sparse layer"),
        ("glm5_next", {"linear_lower_bound": 1.0}, "must be negative"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(family, changes, cause):
    require_type(family)
    with pytest.raises(ModelingError, match=cause):
        modeling.from_config({"model_type": family, **HYBRIDS[family], **changes}, device="cpu")


def test_a_family_that_this_transformers_lacks_asks_for_a_newer_one(monkeypatch):
    monkeypatch.setattr(type(transformers.CONFIG_MAPPING), "__contains__", lambda _, name: name != "lfm3")
    with pytest.raises(ModelingError, match=f"lfm3 needs a newer transformers than {transformers.__version__}"):
        modeling.from_config({"model_type": "lfm3", **HYBRIDS["lfm3"]}, device="cpu")
