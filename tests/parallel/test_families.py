"""Ranks equal one process, for every family."""

import pytest

from tests.support import families, stateful
from tests.support.workload import alone, assert_same, run_workload

EVERY_FAMILY = [*families.CONFIGS, *families.GOLDEN_NAMES, *stateful.FAMILIES]
WITH_EXPERTS = [
    *("mixtral", "qwen3_moe", "dbrx", "gpt_oss", "grok1", "qwen3_5_moe_text", "qwen3_next"),
    *(name for name in EVERY_FAMILY if name.startswith("deepseek")),
]


@pytest.mark.parametrize("name", EVERY_FAMILY)
def test_tensor_parallel(name, family, two):
    expected = alone(family(name).folder)
    for found in two(run_workload, family(name).folder, tensor_parallel=2):
        assert_same(found, expected)


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_expert_parallel(name, family, two):
    for rank, found in enumerate(two(run_workload, family(name).folder, expert_parallel=2)):
        assert_same(found, alone(family(name).folder, rank))


@pytest.mark.parametrize("name", ["cohere", "qwen3_next"])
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
