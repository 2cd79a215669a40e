"""What a single GPU can show: the kernels on shards, between gloo ranks; and NCCL in CUDA graphs, on one rank."""

from contextlib import closing

import pytest
import torch
import torch.distributed as dist

from modeling.api import load as loading
from modeling.parallel.process_group import ALONE, Ranks
from modeling.parallel.world import World
from tests.support.agreement import assert_agrees
from tests.support.families import make_without_choice
from tests.support.ranks import Processes
from tests.support.setups import load
from tests.support.workload import alone, assert_same, run_workload, workload

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def sharing():
    """NCCL refuses two ranks on one GPU."""
    with closing(Processes(2)) as processes:
        processes(start_gloo)
        yield processes


def start_gloo(rank):
    dist.init_process_group("gloo")


@pytest.mark.parametrize(
    ("name", "option"),
    [
        *((name, "tensor_parallel") for name in ("gpt_oss", "deepseek_v32", "deepseek_v4", "qwen3_next")),
        ("deepseek_v3", "expert_parallel"),
    ],
)
def test_two_ranks_on_one_gpu_equal_one_process(name, option, family, sharing):
    folder, options = family(name).folder, {"device": "cuda:0", "dtype": torch.float32, option: 2}
    for rank, found in enumerate(sharing(run_workload, folder, **options)):
        assert_same(found, alone(folder, rank if option == "expert_parallel" else 0))


def agree_in_bfloat16(rank, tiny):
    assert_agrees(tiny, {"device": "cuda:0", "dtype": torch.bfloat16}, tensor_parallel=2)
    return True


def test_bfloat16_keeps_its_bound(sharing, tmp_path):
    assert sharing(agree_in_bfloat16, make_without_choice("llama", tmp_path)) == [True, True]


def run_on_one_nccl_rank(rank, folder, option):
    dist.init_process_group("nccl")
    ranks = Ranks(0, 1, None, dist.new_subgroups(1)[0])
    ranks.all_reduce(torch.zeros(1, device="cuda"))
    loading.join = lambda options: World(ALONE, ranks, option == "tensor_parallel")
    with load(folder, device="cuda", dtype=torch.float32, **{option: 2}) as lm:
        return workload(lm), len(lm._engine.runner.graphs)


@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
def test_nccl_calls_are_captured_and_replayed(option, family):
    folder = family("mixtral").folder
    with closing(Processes(1)) as process:
        ((found, graphs),) = process(run_on_one_nccl_rank, folder, option)
    assert_same(found, alone(folder))
    assert graphs
