"""Our model files inside transformers' continuous batching, and what every host is told or refused."""

import json
from dataclasses import dataclass, replace
from types import SimpleNamespace

import pytest
import torch
import transformers
from transformers import ContinuousBatchingConfig, GenerationConfig

import modeling
from modeling import ModelingError
from modeling.attention import AttentionSpec
from modeling.integrations import hosted
from modeling.integrations.continuous_batching import ContinuousModel
from modeling.integrations.hosted_attention import HostAttention
from modeling.integrations.hosted_files import HostedFiles
from modeling.integrations.hosted_model import HostedModel
from modeling.integrations.vllm.config_process import read_fields
from tests.support import stateful, vision
from tests.support.families import CONFIGS, RELATIVES, VARIANTS, like_llama, read
from tests.support.hosts import PROMPTS, SERVED, SMOL, folder_of


def our_tokens(folder, **options):
    with modeling.from_pretrained(folder, device="cpu") as lm:
        return [out.token_ids for out in lm.complete(PROMPTS, max_new_tokens=12, ignore_eos=True, **options)]


def hosted_tokens(folder, **options):
    page = "block_size" if transformers.__version__.startswith("5.17.") else "page_size"
    limits = ContinuousBatchingConfig(**{page: 16}, num_blocks=64, max_batch_tokens=64)
    settings = GenerationConfig(max_new_tokens=12, eos_token_id=-1, pad_token_id=0, **options)
    results = ContinuousModel(folder, device="cpu").generate_batch(PROMPTS, settings, limits).values()
    assert [result.error for result in results] == [None] * len(PROMPTS)
    return [result.generated_tokens for result in results]


@pytest.mark.parametrize("name", [*SERVED, pytest.param(SMOL, marks=pytest.mark.slow)])
def test_continuous_batching_gives_our_tokens(name, tmp_path):
    folder = folder_of(name, tmp_path)
    assert hosted_tokens(folder) == our_tokens(folder)


def test_continuous_batching_samples_as_it_is_told(llama):
    greedy = our_tokens(llama.folder)
    assert hosted_tokens(llama.folder, do_sample=True, temperature=5.0, top_k=1) == greedy
    assert hosted_tokens(llama.folder, do_sample=True, temperature=5.0) != greedy


def test_continuous_batching_refuses_by_name(tmp_path, llama, monkeypatch):
    with pytest.raises(ModelingError, match="latent layers"):
        ContinuousModel(folder_of("deepseek_v3", tmp_path))
    monkeypatch.setattr("modeling.integrations.continuous_batching.transformers.__version__", "5.19.0")
    with pytest.raises(ModelingError, match=r"not 5\.19\.0"):
        ContinuousModel(llama.folder)


def test_only_a_missing_interface_is_refused(monkeypatch):
    monkeypatch.setattr(hosted, "version", lambda name: "0.99.1rc1+cpu")
    with pytest.warns(UserWarning, match=r"run with vllm 0\.31, not 0\.99\.1"):
        hosted.check_release("vllm", ["0.31"])
    assert hosted.interface("json:dumps", "indent") is json.dumps
    for message, arguments in {
        "lacks json:dumped": ["json:dumped"],
        "lacks soft_cap": ["json:dumps", "soft_cap"],
    }.items():
        with pytest.raises(ModelingError, match=message):
            hosted.interface(*arguments)


def test_a_feature_that_a_hosts_backend_is_not_known_to_compute_is_refused():
    @dataclass(frozen=True)
    class Newer(AttentionSpec):
        temperature: float | None = None

    served, plain = {"a": ("window",), "b": ("window", "soft_cap")}, Newer(4, 2, 16)
    hosted.require_features([plain], served, "Host", "unheard of")
    with pytest.raises(ModelingError, match=r"has soft_cap, which Host's backend 'a' .* \['b'\]"):
        hosted.require_features([plain, replace(plain, window=4, soft_cap=2.0)], served, "Host", "a")
    with pytest.raises(ModelingError, match=r"has temperature.*No backend"):
        hosted.require_features([replace(plain, temperature=2.0)], served, "Host", "b")


def config_for_a_host(config, folder):
    (folder / "config.json").write_text(json.dumps(config))
    return hosted.read_config("Host", HostedFiles.find(folder))[0]


REFUSED = {
    "indexed layers": RELATIVES["glm_moe_dsa"],
    "compressed layers": {"model_type": "deepseek_v4", **stateful.CONFIGS["deepseek_v4"]},
    "mamba2 layers": {"model_type": "bamba", **stateful.HYBRIDS["bamba"]},
    "conv layers": {"model_type": "lfm2", **stateful.HYBRIDS["lfm2"]},
    "channel_decay layers": {"model_type": "kimi_linear", **stateful.HYBRIDS["kimi_linear"]},
    "chunked layers": VARIANTS["llama4_text"],
    "shared_kv layers": VARIANTS["gemma4_text"],
    "cross layers": vision.config_of("mllama"),
    "the same heads in every layer": VARIANTS["gemma4_text"] | {"num_kv_shared_layers": 0},
    "a classifier": CONFIGS["llama"] | {"architectures": ["LlamaForSequenceClassification"]},
}


@pytest.mark.parametrize("reason", REFUSED)
def test_what_a_host_cannot_hold_is_refused_by_name(reason, tmp_path):
    with pytest.raises(ModelingError, match=f"^Host .*{reason}"):
        config_for_a_host(REFUSED[reason], tmp_path)


def test_a_host_is_kept_from_choosing_float16_for_gemma(tmp_path):
    assert config_for_a_host(CONFIGS["gemma2"] | {"dtype": "float32"}, tmp_path)["dtype"] == torch.bfloat16
    assert config_for_a_host(CONFIGS["llama"] | {"dtype": "float32"}, tmp_path)["dtype"] == torch.float32


class Unused(HostAttention):
    run = None


def hosted_model(config, **options):
    group = SimpleNamespace(rank_in_group=0, world_size=1, all_reduce=None)
    return HostedModel(SimpleNamespace(family_config=config), Unused(), group, **options)


def test_weights_from_a_hosts_loader(llama):
    (config, weights), part = read(llama.folder), [("model.norm.weight", torch.zeros(64))]
    with pytest.raises(ModelingError, match="lacks tensors"):
        hosted_model(config).load_weights(part)
    inside = hosted_model(config | {"tie_word_embeddings": True})
    inside.load_weights(sorted(weights.items(), reverse=True))
    assert torch.equal(inside.model.lm_head.weight, weights["lm_head.weight"])
    assert torch.equal(inside.model.embed_tokens.weight, weights["model.embed_tokens.weight"])
    for updated in (inside, hosted_model(config, dummy=True)):
        updated.load_weights(part)
        assert not updated.model.norm.weight.any()


def test_an_update_that_would_not_reach_the_running_model_is_refused(llama):
    config, weights = read(llama.folder)
    inside = hosted_model(config | {"tie_word_embeddings": True}, dummy=True)
    with pytest.raises(ModelingError, match="this model ties them"):
        inside.load_weights(weights.items())
    inside.model.to("meta")
    with pytest.raises(ModelingError, match="would not reach them"):
        inside.load_weights(weights.items())


@pytest.mark.parametrize(
    ("config", "kernels", "expected"),
    [
        (CONFIGS["mixtral"], "triton", True),
        (CONFIGS["mixtral"], "reference", False),
        (like_llama("jetmoe", kv_channels=16, num_local_experts=4), "triton", False),
    ],
)
def test_a_model_that_waits_for_the_device_is_kept_out_of_cuda_graphs(config, kernels, expected):
    inside = hosted_model(config)
    inside._kernels = kernels
    assert inside.capturable == expected


@pytest.mark.slow
def test_transformers_code_never_runs_in_the_process_that_vllm_forks(tmp_path, monkeypatch):
    files = HostedFiles.find(folder_of("fallback", tmp_path))
    expected = hosted.read_config("vLLM", files)[0]
    monkeypatch.delattr("modeling.fallback.model.probe")
    assert read_fields(files, trust_remote_code=False) == expected


def test_a_host_gets_the_eos_ids_of_an_adapters_base(tmp_path):
    folder = folder_of("lora", tmp_path)
    (tmp_path / "llama" / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    assert hosted.read_config("Host", HostedFiles.find(folder))[0]["eos_token_id"] == [2, 7]


def test_a_checkpoints_own_code_is_refused_where_the_host_was_told_to_run_it(llama, tmp_path):
    config = json.loads((llama.folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"auto_map": {"AutoModelForCausalLM": "mine.Mine"}}))
    assert hosted.read_config("vLLM", HostedFiles.find(tmp_path))[0]["family_config"]["auto_map"]
    with pytest.raises(ModelingError, match="model code of its own"):
        hosted.read_config("vLLM", HostedFiles.find(tmp_path), trust_remote_code=True)
