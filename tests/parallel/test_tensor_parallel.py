"""What tensor-parallel ranks must agree on, beyond a forward pass."""

import asyncio

import pytest
import torch
from transformers import StoppingCriteria

import modeling
from modeling import ModelingError
from modeling.devices.cpu import Cpu
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, read
from tests.support.setups import QUEUED, assert_idle, load
from tests.support.tiny import LLAMA, save_tiny, tokens
from tests.support.workload import REPLAYED, alone, assert_same, run_workload, workload

PROMPT = tokens(12, 0)
TWO = {"tensor_parallel": 2}


def holdings(rank, folder):
    with load(folder, **TWO) as lm:
        stored, model = read(folder)[1]["model.layers.0.mlp.down_proj.weight"], lm.model
        ((_, read_part),) = Targets(model).place(Stored("", "model.layers.0.mlp.down_proj.weight", stored))
        assert read_part.data_ptr() == stored[:, 48 * rank :].data_ptr() and read_part.shape == (64, 48)
        keys = model.layers[0].self_attn.attention.state["keys"]
        return model.layers[0].self_attn.qkv_proj.weight.data, keys.shape[2], lm.num_parameters(), lm.explain()


def test_each_rank_reads_and_holds_only_its_slice(llama, two):
    q, k, v = (read(llama.folder)[1][f"model.layers.0.self_attn.{name}_proj.weight"].chunk(2) for name in "qkv")
    for rank, (qkv, kv_heads, count, report) in enumerate(two(holdings, llama.folder)):
        assert torch.equal(qkv, torch.cat([q[rank], k[rank], v[rank]]))
        assert (kv_heads, count) == (1, llama.oracle.num_parameters())
        assert f"tensor_parallel=2: rank {rank} holds" in report and "2 of 4 heads, on 1 of 2 KV heads" in report


@pytest.mark.parametrize("setup", [QUEUED, REPLAYED])
def test_steps_that_are_queued_ahead_or_replayed(setup, llama, two):
    expected = alone(llama.folder)
    for found in two(run_workload, llama.folder, **setup, **TWO):
        assert_same(found, expected)


def sample(rank, folder, **options):
    torch.manual_seed(rank)
    with load(folder, **options) as lm:
        settings = {"max_new_tokens": 8, "temperature": 2.0, "repetition_penalty": 1.2}
        ids = torch.tensor([PROMPT] * 2)
        return [
            [out.token_ids for out in lm.complete([PROMPT] * 2, **settings)],
            lm.generate(ids, do_sample=True, **settings).tolist(),
            lm.generate(ids, do_sample=True, no_repeat_ngram_size=2, **settings).tolist(),
            "".join(lm.stream(PROMPT, **settings)),
        ]


def test_unseeded_sampling_follows_the_first_rank(llama, two):
    expected = sample(0, llama.folder)
    assert expected != sample(1, llama.folder)
    assert two(sample, llama.folder, **TWO) == [expected, expected]


def gather_async_calls(rank, folder, **options):
    async def staggered(seed):
        await asyncio.sleep(0.05 * seed * (1 + rank))
        return await lm.acomplete([f"Text {seed}"], max_new_tokens=30, ignore_eos=True)

    async def main():
        return await asyncio.gather(*map(staggered, range(3)))

    with load(folder, **options) as lm:
        return [out.token_ids for (out,) in asyncio.run(main())]


def test_async_calls_that_arrive_at_other_times_on_each_rank(llama, two):
    assert two(gather_async_calls, llama.folder, **TWO) == [gather_async_calls(0, llama.folder)] * 2


def stop_by_own_clock(rank, folder):
    class Clock(StoppingCriteria):
        def __call__(self, ids, scores):
            return torch.tensor([ids.shape[1] >= len(PROMPT) + 5 - 3 * rank])

    with load(folder, **TWO) as lm:
        return lm.generate(torch.tensor([PROMPT]), max_new_tokens=9, stopping_criteria=[Clock()])[0].tolist()


def test_stopping_criteria_follow_the_first_rank(llama, two):
    assert two(stop_by_own_clock, llama.folder) == [PROMPT + llama.greedy(PROMPT, 5)] * 2


def differ(rank, folder):
    with load(folder, **TWO) as lm:
        with pytest.raises(ModelingError, match="Ranks 0 and 1 were given different work"):
            lm.complete([tokens(12, rank)], max_new_tokens=3)
        with pytest.raises(ModelingError, match="Every rank must make the same calls"):
            lm.update_weights(folder) if rank else lm.complete([PROMPT])
        assert_idle(lm)
        return lm.complete([PROMPT], max_new_tokens=3)[0].token_ids


def test_ranks_that_make_different_calls_are_told_so(llama, two):
    assert two(differ, llama.folder) == [llama.greedy(PROMPT, 3)] * 2


def with_memory(rank, folder, free):
    class FakeGpu(Cpu):
        def free_memory(self):
            return free[rank]

    modeling.registry.register_device("fake_gpu", FakeGpu)
    try:
        with modeling.from_pretrained(folder, device="fake_gpu", **TWO) as lm:
            prompts = [tokens(500, seed) for seed in range(6)]
            lm.complete(prompts, max_new_tokens=2)
            return lm._engine.layout.tokens
    except ModelingError as error:
        return str(error)


def test_pools_are_sized_by_the_smallest_rank(llama, two):
    bytes_a_token = 2 * 2 * 16 * 4  # layers, key and value, one head of 16, float32
    assert two(with_memory, llama.folder, [1 << 20, 1_000_000]) == [500_000 // bytes_a_token - 1] * 2


def test_unbalanced_memory_is_refused_on_every_rank(llama, two):
    for message in two(with_memory, llama.folder, [1 << 30, 1 << 29]):
        assert "unbalanced: rank 1 has 512 MiB free, and rank 0 has 1 GiB" in message


def adapted(rank, folder, adapters, merge=False):
    with load(folder, **TWO) as lm:
        for number, adapter in enumerate(adapters):
            lm.load_adapter(adapter, str(number), merge=merge)
        names = [*lm.adapters, None]
        together = lm(torch.tensor([PROMPT] * len(names)), adapter=names).logits
        return together, lm.complete([PROMPT], max_new_tokens=3, ignore_eos=True, adapter="0")[0].token_ids


@pytest.mark.parametrize("merge", [False, True])
def test_adapters_equal_peft(merge, two, tmp_path):
    base = save_tiny(tmp_path / "base", LLAMA | {"attention_bias": True, "mlp_bias": True})
    settings = [
        {"use_dora": True},
        {"lora_bias": True},
        {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["k_proj", "down_proj"]},
    ]
    pefts = [save_adapter(base.folder, tmp_path / str(i), i, **options) for i, options in enumerate(settings)]
    for logits, greedy in two(adapted, base.folder, [peft.folder for peft in pefts], merge):
        assert_close(logits, torch.stack([oracle.logits(PROMPT) for oracle in (*pefts, base)]))
        assert greedy == pefts[0].greedy(PROMPT, 3)


@pytest.mark.slow
def test_target_parameters_equal_peft(family, two, tmp_path):
    base = family("mixtral")
    peft = save_adapter(base.folder, tmp_path)
    for logits, greedy in two(adapted, base.folder, [peft.folder]):
        assert_close(logits, torch.stack([peft.logits(PROMPT), base.logits(PROMPT)]))
        assert greedy == peft.greedy(PROMPT, 3)


def after_sleep(rank, folder, **options):
    with load(folder, **options) as lm:
        lm.sleep(keep_weights=False)
        lm.wake()
        lm.update_weights(read(folder)[1])
        return workload(lm)


@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
@pytest.mark.slow
def test_all_ranks_sleep_and_wake(option, family, two):
    for found in two(after_sleep, family("mixtral").folder, **{option: 2}):
        assert_same(found, alone(family("mixtral").folder))


def with_lora_everywhere(rank, folder, **options):
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, weight in read(folder)[1].items():
        if weight.dim() == 2 and ".layers." in name and name.endswith(".weight"):
            module, (outputs, inputs) = name.removesuffix(".weight"), weight.shape
            tensors[f"{module}.lora_A.weight"] = 0.1 * torch.randn(3, inputs, generator=generator)
            tensors[f"{module}.lora_B.weight"] = 0.1 * torch.randn(outputs, 3, generator=generator)
            tensors[f"{module}.lora_magnitude_vector"] = 1 + torch.rand(outputs, generator=generator)
    with load(folder, **options) as lm:
        lm.load_adapter(tensors, config={"r": 3, "lora_alpha": 6, "use_dora": True})
        return workload(lm)


@pytest.mark.parametrize("name", ["internlm2", "deepseek_moe", "deepseek_v32", "qwen3_next"])
def test_adapters_on_interleaved_latent_recurrent_and_expert_weights(name, family, two):
    expected = with_lora_everywhere(0, family(name).folder)
    for found in two(with_lora_everywhere, family(name).folder, **TWO):
        assert_same(found, expected)


def updated(rank, folder, other, **options):
    with load(folder, **options) as lm:
        before, weights = workload(lm), read(other)[1]
        name = next(name for name in sorted(weights, reverse=True) if "up_proj" in name or ".w3." in name)
        broken = {name: weights[name].clone()}
        broken[name][-1, -1] = torch.nan  # Only the last rank holds it.
        with pytest.raises(ModelingError, match="not finite"):
            lm.update_weights(weights | broken)
        assert_same(workload(lm), before)
        lm.update_weights(other)
        from_folder = workload(lm)
        lm.update_weights(read(folder)[1])
        assert_same(workload(lm), before)
        return from_folder


@pytest.mark.parametrize("option", ["tensor_parallel", "expert_parallel"])
def test_update_weights_succeeds_or_fails_on_all_ranks(option, family, two, tmp_path):
    other = save_tiny(tmp_path, CONFIGS["mixtral"], seed=1).folder
    for found in two(updated, family("mixtral").folder, other, **{option: 2}):
        assert_same(found, alone(other))
