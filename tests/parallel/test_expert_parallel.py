"""Ranks with requests of their own that share their experts."""

import pytest
import torch
import torch.distributed as dist

from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import read
from tests.support.setups import QUEUED, load
from tests.support.tiny import tokens
from tests.support.workload import REPLAYED, alone, assert_same, run_workload, workload

PROMPT = tokens(7, 0)
TWO = {"expert_parallel": 2}


def watched(rank, folder, prompts, **options):
    passes = []
    with load(folder, **TWO, **options) as lm:
        lm.model.register_forward_pre_hook(
            lambda _, inputs: passes.append((inputs[1].dp_token_counts, inputs[1].dp_is_decode, inputs[1].static))
        )
        outputs = lm.complete(prompts[rank], max_new_tokens=2, ignore_eos=True)
        dist.barrier()  # A rank that had returned too early would wait here for one that waits for its experts.
        return passes, [out.token_ids for out in outputs], lm.model.layers[0].mlp.experts.down_proj.data


def test_a_rank_with_no_work_lends_its_experts(family, two):
    tiny = family("mixtral")
    results = two(watched, tiny.folder, [[], [PROMPT]])
    assert [outputs for _, outputs, _ in results] == [[], [tiny.greedy(PROMPT, 2)]]
    for rank, (passes, _, experts) in enumerate(results):
        assert passes == [((1, 7), (True, False), False), ((1, 1), (True, True), False)]
        assert torch.equal(experts, tiny.oracle.model.layers[0].mlp.experts.down_proj[2 * rank : 2 * rank + 2])


@pytest.mark.parametrize("setup", [REPLAYED])
def test_a_graph_needs_every_rank_to_decode_and_fits_the_largest(setup, family, two):
    tiny, prompts = family("mixtral"), [[tokens(5, seed) for seed in (1, 2, 3)], [PROMPT]]
    for rank_prompts, (passes, outputs, _) in zip(prompts, two(watched, tiny.folder, prompts, **setup), strict=True):
        assert passes == [((15, 7), (False, False), False), ((4, 4), (True, True), True)]
        assert outputs == [tiny.greedy(prompt, 2) for prompt in rank_prompts]


@pytest.mark.parametrize("setup", [QUEUED, REPLAYED])
def test_steps_that_are_queued_ahead_or_replayed(setup, family, two):
    folder = family("gpt_oss").folder
    for rank, found in enumerate(two(run_workload, folder, **setup, **TWO)):
        assert_same(found, alone(folder, rank))


def call_unevenly(rank, folder):
    with load(folder, **TWO) as lm:
        scores = lm.score([(PROMPT, [5])] * rank)
        dist.barrier()
        ids = lm.generate(torch.tensor([PROMPT]), max_new_tokens=1 + 3 * rank, suppress_tokens=[0])
        dist.barrier()
        return len(scores), ids[0, len(PROMPT) :].tolist()


def test_a_call_returns_only_when_no_rank_needs_it(family, two):
    tiny = family("mixtral")
    assert two(call_unevenly, tiny.folder) == [(0, tiny.greedy(PROMPT, 1)), (1, tiny.greedy(PROMPT, 4))]


def call_only_on_the_first(rank, folder):
    with load(folder, **TWO) as lm:
        return None if rank else workload(lm)


def test_a_rank_that_is_closing_serves_until_all_are(family, two):
    folder = family("deepseek_v4").folder
    assert_same(two(call_only_on_the_first, folder)[0], alone(folder))


def with_adapter_on_the_second(rank, folder, adapter):
    with load(folder, **TWO) as lm:
        name = next(name for name in read(folder)[1] if ".experts.3.w1." in name).removesuffix(".weight")
        factors = {f"{name}.lora_A.weight": torch.ones(2, 64), f"{name}.lora_B.weight": torch.ones(96, 2)}
        with pytest.raises(ModelingError, match="changes routed experts, which under expert_parallel"):
            lm.load_adapter(factors, config={"r": 2, "lora_alpha": 2})
        lm.load_adapter(adapter, merge=True)
        return lm(torch.tensor([PROMPT] * 2), adapter=["default" if rank else None, None]).logits


def test_each_rank_chooses_its_own_adapters(family, two, tmp_path):
    base = family("mixtral")
    peft = save_adapter(base.folder, tmp_path, target_modules=["q_proj", "o_proj"])
    first, second = two(with_adapter_on_the_second, base.folder, peft.folder)
    assert_close(torch.cat([first, second]), torch.stack([one.logits(PROMPT) for one in (base, base, peft, base)]))
