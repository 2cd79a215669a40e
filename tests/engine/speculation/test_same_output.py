"""Speculation never changes the output."""

import functools

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, example, given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import modeling
from modeling import ModelingError
from modeling.engine.speculation import speculator
from modeling.speculation import Drafter, Drafts
from tests.support import families
from tests.support.adapters import save_adapter
from tests.support.drafts import assert_same_outputs
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, OVERLAPPING, TORCH, assert_idle, load
from tests.support.stateful import CONFIGS, save_stateful
from tests.support.tiny import LLAMA, save_tiny, save_tokenizer, tokens

OPTIONS = st.fixed_dictionaries(
    {"max_new_tokens": st.integers(1, 14), "seed": st.integers(0, 9), "logprobs": st.just(True)},
    optional={
        "temperature": st.sampled_from([0.2, 2.0]),
        "top_p": st.just(0.8),
        "top_k": st.just(4),
        "repetition_penalty": st.just(1.2),
        "frequency_penalty": st.just(-0.5),
        "top_logprobs": st.just(2),
        "logprobs_mode": st.just("processed"),
        "stop": st.just(list("aeiou")),
        "regex": st.just("[a-z]{4,9}[0-9]"),
        "adapter": st.sampled_from([None, "default"]),
        "n": st.just(2),
    },
)


@pytest.mark.parametrize("family", ["gemma3_text", "deepseek_v3", "deepseek_v32", "deepseek_v4", "qwen3_5_text"])
def test_any_options_with_the_model_as_its_own_drafter(family, tmp_path):
    """It is right on greedy output, and wrong wherever an option changes a token."""
    save = functools.partial(save_stateful, tmp_path / "model", family, vocab_size=260)
    tiny = (
        save() if family in CONFIGS else save_tiny(tmp_path / "model", families.CONFIGS[family] | {"vocab_size": 260})
    )
    save_tokenizer(tiny.folder)
    adapter = save_adapter(tiny.folder, tmp_path / "adapter", target_modules=r".*(q_proj|q_a_proj|in_proj_qkv)")
    plain = load(tiny.folder, prefix_cache=False)
    lm = load(tiny.folder, device="overlapping_cpu", speculate=tiny.folder, draft_tokens=3, chunk_tokens=12)
    for model in (plain, lm):
        model.load_adapter(adapter.folder)

    @settings(
        max_examples=8,
        derandomize=True,
        deadline=None,
        database=None,
        phases=[Phase.explicit, Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.integers(1, 4), min_size=1, max_size=2), OPTIONS)
    @example(
        [1, 2], {"max_new_tokens": 12, "seed": 0, "logprobs": True, "temperature": 4.0, "regex": "[a-z]{4,9}[0-9]"}
    )
    def check(seeds, options):
        prompts = [tokens(10, 0) + tokens(seed, seed) for seed in seeds]
        assert_same_outputs(lm.complete(prompts, **options), plain.complete(prompts, **options), tolerance=1e-3)

    check()
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens
    assert_idle(lm)


@pytest.mark.parametrize("setup", [TORCH, GPU_BFLOAT16])
def test_deterministic_output_has_the_same_bits(llama, setup):
    prompts = [tokens(5, 0), tokens(9, 1)]
    options = {"max_new_tokens": 12, "temperature": 0.3, "seed": 1, "logprobs": True, "top_logprobs": 3}
    lm = load(llama.folder, setup, deterministic=True, speculate=llama.folder, draft_tokens=3)
    assert lm.complete(prompts, **options) == load(llama.folder, setup, deterministic=True).complete(prompts, **options)
    assert lm.stats.accepted_tokens


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("speculate", ["suffix", "model"])
def test_the_adaptive_number_of_drafts_streams_and_generate(llama, setup, speculate, monkeypatch):
    plain, lm = (
        load(llama.folder, setup),
        load(llama.folder, setup, speculate=speculate.replace("model", str(llama.folder))),
    )
    monkeypatch.setattr(speculator, "perf_counter", lambda: lm.stats.steps)  # Every step costs the same.
    options, ids = {"max_new_tokens": 40, "ignore_eos": True}, torch.tensor([tokens(6, 0)])
    for _ in range(2):
        assert "".join(lm.stream("Hi", **options)) == plain.complete(["Hi"], **options)[0].text
    assert lm.stats.accepted_tokens
    for more in ({}, {"stopping_criteria": [lambda ids, _: ids.shape[1] > 15]}, {"no_repeat_ngram_size": 2}):
        assert torch.equal(lm.generate(ids, max_new_tokens=20, **more), plain.generate(ids, max_new_tokens=20, **more))
    assert_idle(lm)


def test_sampled_output_follows_the_models_distribution(tmp_path):
    """The second and third tokens come from one step that verifies a draft."""
    tiny = save_tiny(tmp_path, LLAMA | {"vocab_size": 5, "hidden_size": 32, "eos_token_id": None})
    other = save_tiny(tmp_path / "drafter", LLAMA | {"vocab_size": 5, "hidden_size": 32, "eos_token_id": None}, 1)
    lm, draws = load(tiny.folder, speculate=other.folder, draft_tokens=1, max_cache_tokens=8192), 4000
    outputs = lm.complete([[3, 4]], n=draws, max_new_tokens=3, temperature=1.5, seed=0)
    assert 0.1 * draws < lm.stats.accepted_tokens < 0.9 * lm.stats.drafted_tokens
    every = torch.cartesian_prod(*[torch.arange(5)] * 3)
    with torch.no_grad():
        logits = tiny.oracle(torch.cat([torch.tensor([[3, 4]]).expand(125, 2), every], 1)).logits[:, 1:4].double()
    expected = (logits / 1.5).softmax(-1).gather(2, every[..., None]).prod(1).flatten().numpy() * draws
    counts = np.bincount(np.array([out.token_ids for out in outputs]) @ [25, 5, 1], minlength=125)
    common = expected > 5
    assert common.sum() > 30
    assert chisquare(*(np.append(bins[common], bins[~common].sum()) for bins in (counts, expected))).pvalue > 0.01


def test_a_fault_and_new_weights_in_mid_stream(llama, tmp_path):
    other, options = save_tiny(tmp_path, LLAMA, 1), {"max_new_tokens": 30, "ignore_eos": True}
    lm = load(llama.folder, device="overlapping_cpu", speculate=llama.folder, draft_tokens=2)
    text = next(bystander := lm.stream("Hi", **options))
    with lm.model.layers[1].register_forward_pre_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        lm.complete(["Ho"])
    assert text + "".join(bystander) == load(llama.folder).complete(["Hi"], **options)[0].text
    lm.update_weights(other.folder)
    assert lm.complete([[5, 6]], **options)[0].token_ids == other.greedy([5, 6], 30)
    assert_idle(lm)


class Repeating(Drafter):
    extra = 0

    def propose(self, requests):
        return Drafts.from_lists(
            [[10**6, *request.tokens[-1:].repeat(9)][: request.limit + self.extra] for request in requests]
        )


def test_a_registered_drafter_and_its_slips(llama, monkeypatch):
    monkeypatch.setitem(modeling.registry.drafters.entries, "repeating", None)
    modeling.registry.register_drafter("repeating", Repeating)
    lm = load(llama.folder, speculate="repeating", draft_tokens=2)
    assert lm.complete([[5, 6]], max_new_tokens=8, ignore_eos=True)[0].token_ids == llama.greedy([5, 6], 8)
    assert lm.stats.drafted_tokens and "speculation: repeating; drafts a step: 2" in lm.explain()
    monkeypatch.setattr(Repeating, "extra", 1)
    with pytest.raises(ModelingError, match=r"Repeating proposed \[3\] tokens .* limits \[2\]"):
        lm.complete([[5, 6]], max_new_tokens=8, ignore_eos=True)
    assert_idle(lm)
