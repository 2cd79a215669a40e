"""Every family against its oracle, in every way that it can run."""

import pytest
import torch

import modeling
from modeling.attention import AttentionInputs
from tests.support.agreement import assert_agrees, assert_close
from tests.support.families import CONFIGS, GOLDEN_NAMES, Golden, make, make_without_choice
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, TORCH, load


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32, GPU_BFLOAT16])
@pytest.mark.parametrize("name", [*CONFIGS, *GOLDEN_NAMES])
def test_family_agrees_with_its_oracle(name, setup, tmp_path):
    half = setup.get("dtype") == torch.bfloat16
    assert_agrees((make_without_choice if half else make)(name, tmp_path), setup)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_chunks_and_cache_hits_give_the_publishers_logits(name, setup):
    golden = Golden(name)
    with load(golden.folder, setup, chunk_tokens=7) as lm:
        assert_close(lm(torch.tensor([golden.ids])).logits[0], golden.expected)
        ends = [20, 33, 47]
        outputs = lm.complete([golden.ids[:end] for end in ends], max_new_tokens=1, logprobs=True)
        best = golden.expected.log_softmax(-1)[[end - 1 for end in ends]].max(-1)
        assert [out.token_ids[0] for out in outputs] == best.indices.tolist()
        assert_close(torch.tensor([out.logprobs[0] for out in outputs]), best.values)
        assert lm.stats.reused_tokens == sum(ends) - len(ends)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", ["deepseek_v2", "deepseek_v3"])
def test_latent_attention_runs_on_an_ordinary_pool(name, setup, tmp_path):
    tiny = make(name, tmp_path)
    assert_agrees(tiny, setup, kv_pool="mha")
    assert "keeps keys, values" in load(tiny.folder, kv_pool="mha").explain()
    assert "keeps latents" in load(tiny.folder).explain()


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt_oss"])
def test_bfloat16_on_the_cpu(name, tmp_path):
    assert_agrees(make_without_choice(name, tmp_path), {"device": "cpu", "dtype": torch.bfloat16})


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
def test_latent_attention_and_experts_in_the_interpreter(setup, tmp_path):
    assert_agrees(make("deepseek_v3", tmp_path), setup, steps=4)


@pytest.mark.parametrize("setup", [INTERPRETED, GPU_FLOAT32])
def test_qk_norm_inside_the_backend_and_before_a_subclass_that_runs_its_own_way(setup, tmp_path, monkeypatch):
    from modeling.attention.backends.triton import TritonBackend

    class Wrapping(TritonBackend):
        def run(self, spec, inputs, state, plan):
            q, k, v, sinks = inputs
            return super().run(spec, AttentionInputs(q, k, v, sinks), state, plan)

    monkeypatch.setitem(modeling.registry.backends.entries, "wrapping", Wrapping)
    tiny, prompt = make("qwen3", tmp_path), [5, 9, 3, 77, 12]
    ids = tiny.greedy(prompt, 3)
    logprobs = tiny.oracle(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1).amax(-1)
    for attention in ("triton", "wrapping"):
        with load(tiny.folder, setup | {"attention": attention}) as lm:
            assert lm.model.layers[0].self_attn.attention.fuses_qk_norm == (attention == "triton")
            (output,) = lm.complete([prompt], max_new_tokens=3, ignore_eos=True, logprobs=True)
        assert output.token_ids == ids
        assert_close(torch.tensor(output.logprobs), logprobs.detach())
