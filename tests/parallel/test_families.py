"""Ranks equal one process, for every family."""

from contextlib import closing

import pytest
import torch

import modeling
from tests.support import families, stateful
from tests.support.agreement import assert_close
from tests.support.quantised import quantise
from tests.support.ranks import Processes
from tests.support.rounding import PROMPTS, assert_most_agree, rounded_oracle
from tests.support.setups import load
from tests.support.tiny import tokens
from tests.support.workload import alone, assert_same, run_workload

EVERY_FAMILY = [*families.CONFIGS, *families.GOLDEN_NAMES, *stateful.FAMILIES]
WITH_EXPERTS = [
    *("mixtral", "qwen3_moe", "dbrx", "gpt_oss", "grok1", "qwen3_5_moe_text", "qwen3_next", "qwen4_exp_text"),
    *(name for name in EVERY_FAMILY if name.startswith("deepseek")),
]


OTHER_KINDS = [*families.VARIANTS, *stateful.ONE_OF_EACH_HYBRID, "falcon_h1", "granitemoehybrid", "glm_moe_dsa"]
OTHER_KINDS += ["lfm3", "olmo_hybrid", "minicpm5_moe"]


@pytest.mark.parametrize("name", [*EVERY_FAMILY, *(pytest.param(name, marks=pytest.mark.slow) for name in OTHER_KINDS)])
def test_tensor_parallel(name, family, two):
    expected = alone(family(name).folder)
    for found in two(run_workload, family(name).folder, tensor_parallel=2):
        assert_same(found, expected)


@pytest.mark.parametrize("name", [*WITH_EXPERTS, "nemotron_h", "llama4_text", "gemma4_text", "glm5_next"])
def test_expert_parallel(name, family, two):
    for rank, found in enumerate(two(run_workload, family(name).folder, expert_parallel=2)):
        assert_same(found, alone(family(name).folder, rank))


@pytest.mark.parametrize("name", ["cohere", "qwen3_next", "minimax_m2"])
def test_fewer_kv_heads_than_ranks(name, family, four):
    expected = alone(family(name).folder)
    for found in four(run_workload, family(name).folder, tensor_parallel=4):
        assert_same(found, expected)


@pytest.mark.parametrize("options", [{"expert_parallel": 4}, {"expert_parallel": 2, "data_parallel": 2}], ids=str)
def test_experts_on_four_ranks(options, family, four):
    for rank, found in enumerate(four(run_workload, family("qwen3_moe").folder, **options)):
        assert_same(found, alone(family("qwen3_moe").folder, rank % 2))


def test_latent_attention_on_an_ordinary_pool(family, two):
    folder = family("deepseek_v2").folder
    assert_same(two(run_workload, folder, tensor_parallel=2, kv_pool="mha")[1], alone(folder))


def run_packed(rank, folder, **options):
    with load(folder, **options) as lm:
        return lm(torch.tensor([tokens(20, 0)])).logits[0], lm.explain()


@pytest.mark.parametrize(
    ("name", "form", "option"),
    [
        ("mixtral", "awq", "tensor_parallel"),
        ("mixtral", "awq", "expert_parallel"),
        ("llama", "gptq-act-order", "tensor_parallel"),
        ("deepseek_v3", "fp8-block-weights", "tensor_parallel"),
        ("gpt_oss", "mxfp4", "tensor_parallel"),
        ("gpt_oss", "mxfp4", "expert_parallel"),
    ],
)
def test_quantised_checkpoints(name, form, option, family, two, tmp_path):
    folder, plain = quantise(family(name), form, tmp_path)
    for logits, report in two(run_packed, folder, **{option: 2}):
        assert_close(logits, plain.logits(tokens(20, 0)))
        assert "of the parameters as" in report


def run_prompts(rank, folder, **options):
    with load(folder, **options) as lm:
        return lm(torch.tensor(PROMPTS)).logits


@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
def test_calibrated_input_scales_follow_their_shards(option, family, two, tmp_path):
    folder, oracle = rounded_oracle(family("mixtral"), "fp8-static", tmp_path)
    for logits in two(run_prompts, folder, **{option: 2}):
        assert_most_agree(logits, map(oracle, PROMPTS))


def test_each_rank_rounds_its_own_share(family, two):
    tiny = family("llama")
    exact, rounded = tiny.logits(tokens(20, 0)), run_packed(0, tiny.folder, quantize="int8")[0]
    logits, report = two(run_packed, tiny.folder, quantize="int8", tensor_parallel=2)[1]
    assert_close(logits, exact, rounded)
    assert "of the parameters as" in report


def complete_texts(rank, name, **options):
    with modeling.from_pretrained(name, device="cpu", max_cache_tokens=256, **options) as lm:
        return lm.complete(["The capital of France is", "def fibonacci(n):"], max_new_tokens=12)


@pytest.mark.slow
def test_smollm2_on_three_ranks():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    expected = complete_texts(0, name)
    with closing(Processes(3)) as three:
        assert three(complete_texts, name, tensor_parallel=3) == [expected] * 3
