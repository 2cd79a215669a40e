import pytest
import torch

from modeling import ModelingError
from modeling.cache import shared_prefixes as sharing
from tests.support.setups import GPU_FLOAT32, QUEUED, SLOWLY_INTERPRETED, TORCH, assert_idle, load
from tests.support.tiny import tokens

SETUPS = [TORCH, QUEUED, GPU_FLOAT32]


def greedy(lm, prompts, count):
    return [out.token_ids for out in lm.complete(prompts, max_new_tokens=count, ignore_eos=True)]


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("chunk", [1, 4, 22, 23])
def test_any_chunk_size(llama, setup, chunk):
    lm, ids = load(llama.folder, setup, chunk_tokens=chunk), tokens(23, 0)
    (score,) = lm.score([(ids[:1], ids[1:])])
    torch.testing.assert_close(torch.tensor(score.token_logprobs), llama.logprobs(ids[:1], ids[1:]), atol=1e-4, rtol=0)
    assert greedy(lm, [ids[:3], tokens(30, 1)], 6) == [llama.greedy(ids[:3], 6), llama.greedy(tokens(30, 1), 6)]


@pytest.mark.parametrize("setup", SETUPS)
def test_a_shared_prefix_is_computed_once_within_one_batch(llama, setup):
    lm, prefix = load(llama.folder, setup), tokens(50, 0)
    prompts = [[*prefix, 200 + i, 7] for i in range(6)]
    assert greedy(lm, prompts, 4) == [llama.greedy(prompt, 4) for prompt in prompts]
    stats = lm.stats
    assert (stats.computed_tokens, stats.reused_tokens, stats.generated_tokens, stats.steps) == (50 + 6 * 5, 250, 24, 4)


def test_without_the_prefix_cache_nothing_is_reused(llama):
    lm = load(llama.folder, prefix_cache=False)
    assert greedy(lm, [tokens(20, 0)] * 2, 3) == [llama.greedy(tokens(20, 0), 3)] * 2
    assert (lm.stats.computed_tokens, lm.stats.reused_tokens) == (44, 0)
    assert_idle(lm)


@pytest.mark.parametrize("setup", [SLOWLY_INTERPRETED, GPU_FLOAT32])
def test_decoding_over_a_shared_prefix(llama, setup, monkeypatch):
    monkeypatch.setattr(sharing, "MIN_LENGTH", 16)
    monkeypatch.setattr(sharing, "MIN_SAVED_TOKENS", 32)
    lm, prefix = load(llama.folder, setup), tokens(70, 0)
    prompts = [[*prefix, 200], tokens(5, 1), [*prefix, 201, 9], [*prefix[:66], 202], tokens(20, 2)]
    assert greedy(lm, prompts, 4) == [llama.greedy(prompt, 4) for prompt in prompts]
    assert any(key.shared_prefixes for key in lm._engine.runner.graphs)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_nothing(llama, setup, prefix_cache):
    prompts = [tokens(10 + i, i) for i in range(8)]
    options = {
        "max_new_tokens": 30,
        "ignore_eos": True,
        "logprobs": True,
        "temperature": 1.0,
        "seed": 3,
        "frequency_penalty": 0.5,
    }
    small = load(llama.folder, setup, max_cache_tokens=70, prefix_cache=prefix_cache)
    for found, expected in zip(
        small.complete(prompts, **options), load(llama.folder).complete(prompts, **options), strict=True
    ):
        assert found.token_ids == expected.token_ids
        assert found.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
    assert small.stats.preemptions > 0
    assert_idle(small)


def test_a_request_may_fill_the_pool_but_not_exceed_it(llama):
    lm = load(llama.folder, max_cache_tokens=32)
    with pytest.raises(ModelingError, match="cache of 32 tokens"):
        greedy(lm, [tokens(3, 0), tokens(30, 0)], 4)
    assert lm.stats.computed_tokens == 0
    assert greedy(lm, [tokens(30, 0), tokens(30, 1)], 3) == [llama.greedy(tokens(30, seed), 3) for seed in (0, 1)]


def test_more_requests_than_rows(llama):
    lm = load(llama.folder, max_cache_tokens=8000)
    assert (
        greedy(lm, [tokens(4, i % 3) for i in range(1200)], 2)
        == [llama.greedy(tokens(4, i), 2) for i in range(3)] * 400
    )
    assert_idle(lm)
