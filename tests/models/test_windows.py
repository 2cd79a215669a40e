"""Window layers keep only their window, and whatever is reused, evicted or preempted, the results stay exact."""

import random

import pytest
import torch

import modeling
from modeling.attention.layer import stateful_layers
from modeling.cache import layout
from tests.support.agreement import assert_close
from tests.support.families import make
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import tokens


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    """One layer with a window of 9, and one without."""
    return make("gemma2", tmp_path_factory.mktemp("gemma2"))


@pytest.fixture
def few_window_pages(monkeypatch):
    monkeypatch.setattr(layout, "WINDOW_SLACK", 24)


def test_window_layers_take_a_small_part_of_the_pool(gemma):
    with modeling.from_pretrained(gemma.folder, device="cpu", max_cache_tokens=200_000) as lm:
        windowed, full = (len(layer.state["keys"]) for layer in stateful_layers(lm.model))
    assert full > 200_000 and windowed < 4000


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_a_request_far_longer_than_the_window_pool(gemma, setup, few_window_pages):
    with load(gemma.folder, setup, max_cache_tokens=400) as lm:
        assert lm._engine.layout.window_pages < 50
        prompt = tokens(350, seed=1)
        assert_close(lm(torch.tensor([prompt])).logits[0], gemma.logits(prompt))
        assert lm.complete([prompt], max_new_tokens=5, ignore_eos=True)[0].token_ids == gemma.greedy(prompt, 5)
        assert lm.stats.reused_tokens > 300
        assert_idle(lm)


def test_a_prefix_whose_window_is_gone_is_computed_again(gemma, few_window_pages):
    with load(gemma.folder, max_cache_tokens=400) as lm:
        prompt = tokens(300, seed=1)
        lm.complete([prompt], max_new_tokens=1)
        found = lm.score([(prompt[:100], [5, 6, 7])])[0].token_logprobs
        assert_close(torch.tensor(found), gemma.logprobs(prompt[:100], [5, 6, 7]))
        assert lm.stats.reused_tokens == 0


def crowd(tiny, setup, seed, rounds):
    """Calls of many related requests, on pools that hold only a few of them."""
    chance, stems = random.Random(seed), [tokens(70, seed + i) for i in range(3)]
    sizes = {"max_cache_tokens": chance.choice([110, 200, 600]), "chunk_tokens": chance.choice([5, 16, 256])}
    with load(tiny.folder, setup, **sizes) as lm:
        for _ in range(rounds):
            prompts = [
                chance.choice(stems)[: chance.randint(1, 70)]
                + tokens(chance.choice([0, 0, 2, 12]), chance.randint(0, 2))
                for _ in range(chance.randint(1, 10))
            ]
            if chance.random() < 0.3:
                pairs = [(prompt, tokens(chance.randint(1, 15), 1)) for prompt in prompts]
                found = [score.token_logprobs for score in lm.score(pairs)]
            else:
                lengths = [chance.randint(1, 25) for _ in prompts]
                outputs = lm.complete(prompts, max_new_tokens=lengths, ignore_eos=True, logprobs=True)
                pairs = [(prompt, out.token_ids) for prompt, out in zip(prompts, outputs, strict=True)]
                found = [out.logprobs for out in outputs]
                stems[chance.randrange(3)] = (prompts[0] + outputs[0].token_ids)[:70]
            for pair, values in zip(pairs, found, strict=True):
                assert_close(torch.tensor(values), tiny.logprobs(*pair), bound=2e-4)
            assert_idle(lm)
        return lm.stats


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_crowded_pools(gemma, setup, few_window_pages):
    stats = [crowd(gemma, setup, seed, rounds=4) for seed in range(3)]
    assert sum(s.reused_tokens for s in stats) and sum(s.preemptions for s in stats)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [TORCH, QUEUED])
@pytest.mark.parametrize("name", ["mistral", "gemma3_text", "gpt_oss"])
def test_crowded_pools_at_length(name, setup, few_window_pages, tmp_path):
    tiny = make(name, tmp_path)
    for seed in range(10, 14):
        crowd(tiny, setup, seed, rounds=6)
