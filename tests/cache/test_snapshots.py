"""Prefix reuse and preemption for state that cannot be cut back."""

import random

import pytest
import torch

from modeling.cache import layout
from tests.support.agreement import assert_close
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.stateful import FAMILIES, ONE_OF_EACH_KIND
from tests.support.tiny import tokens

PAGE = {"qwen3_5_text": 1, "deepseek_v32": 1, "deepseek_v4": 256, "qwen4_exp_text": 4, "glm5_next": 4}


def complete(lm, tiny, prompts, count):
    outputs = lm.complete(prompts, max_new_tokens=count, ignore_eos=True, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids), bound=2e-4)
    return outputs


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", [*FAMILIES, "glm5_next"])
def test_six_continuations_share_their_context(stateful, family, setup):
    tiny, context = stateful(family), tokens(600, seed=0)
    pairs = [(context, [seed, *tokens(11, seed)]) for seed in range(1, 7)]
    with load(tiny.folder, setup) as lm:
        scores = lm.score(pairs)
        assert lm.stats.computed_tokens == 611 + 5 * (11 + 600 % PAGE.get(family, 1))
    for index in (0, 3, 5):
        assert_close(torch.tensor(scores[index].token_logprobs), tiny.logprobs(*pairs[index]), bound=2e-4)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize(
    ("family", "reused"), [("qwen3_5_text", 275), ("deepseek_v32", 275), ("deepseek_v4", 256), ("qwen4_exp_text", 268)]
)
def test_the_next_turn_of_a_chat_resumes(stateful, family, reused, setup):
    tiny, prompt = stateful(family), tokens(270, seed=0)
    with load(tiny.folder, setup) as lm:
        (answer,) = complete(lm, tiny, [prompt], 6)
        complete(lm, tiny, [prompt + answer.token_ids + tokens(9, seed=1)], 3)
        assert lm.stats.reused_tokens == reused


def test_a_step_queued_past_a_stop_leaves_a_snapshot_that_is_right(stateful):
    tiny, prompt = stateful("qwen3_5_text"), tokens(20, seed=0)
    answer = tiny.greedy(prompt, 4)
    with load(tiny.folder, QUEUED.values[0]) as lm:
        assert lm.generate(torch.tensor([prompt]), max_new_tokens=9, eos_token_id=answer[-1])[0, 20:].tolist() == answer
        complete(lm, tiny, [prompt + answer + tokens(3, seed=1)], 3)
        assert lm.stats.reused_tokens == 24


def test_a_branch_seen_in_one_call_serves_the_next(stateful):
    tiny, prefix, reused = stateful("qwen3_5_text"), tokens(40, seed=0), []
    with load(tiny.folder) as lm:
        for token in (5, 6, 7):
            complete(lm, tiny, [[*prefix, token, token]], 2)
            reused.append(lm.stats.reused_tokens)
    assert reused == [0, 0, 40]


def test_requests_that_end_do_not_push_out_the_shared_prefix(stateful):
    """There are 12 rows and 4 snapshots, so requests end a dozen at a time while others wait."""
    prefix = tokens(50, seed=0)
    with load(stateful("qwen3_5_text").folder) as lm:
        lm.complete([[*prefix, token] for token in range(40)], max_new_tokens=2, ignore_eos=True)
        assert lm.stats.computed_tokens == 50 + 40 * 2


def test_more_branches_than_snapshots_are_each_computed_once(stateful):
    prefix, questions = tokens(50, seed=0), [[token] * 20 for token in range(12)]
    pairs = [(prefix + question, [choice] * 4) for question in questions for choice in range(3)]
    with load(stateful("qwen3_5_text").folder) as lm:
        lm.score(pairs)
        assert lm.stats.computed_tokens == 50 + 12 * (20 + 3 * 3)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_preempted_requests_resume_where_they_were(stateful, family, setup):
    tiny, paged = stateful(family), PAGE[family] > 4
    prompts = [tokens((250 if paged else 20) + seed, seed) for seed in range(3)]
    with load(tiny.folder, setup, max_cache_tokens=1024 if paged else 80) as lm:
        complete(lm, tiny, prompts, 14)
        assert lm.stats.preemptions > 0
        assert_idle(lm)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 5))])
@pytest.mark.parametrize("family", [*ONE_OF_EACH_KIND, "glm5_next"])
def test_random_trees_of_prompts_on_a_small_pool(stateful, family, seed, monkeypatch):
    """Pages of 8 tokens and groups of 4 and 8, so that short prompts cross many boundaries."""
    rng = random.Random(seed)
    monkeypatch.setattr("modeling.attention.specs.compressed.PAGE_TOKENS", 8)
    monkeypatch.setattr(layout, "MIN_ROWS", rng.choice([2, 5, 9]))
    tiny = stateful(family, **({"compress_rate_hca": 8} if family == "deepseek_v4" else {}))
    options = {"chunk_tokens": rng.choice([5, 16, 64]), "max_cache_tokens": rng.choice([72, 100, 160])}
    known = [tokens(30, seed)]

    def prompt():
        known.append(rng.choice(known)[: rng.randint(0, 40)] + tokens(rng.randint(1, 16), rng.randrange(1000)))
        return known[-1]

    with load(tiny.folder, rng.choice([QUEUED, QUEUED, TORCH]).values[0], **options) as lm:
        for _ in range(3):
            prompts = [prompt() for _ in range(6)]
            outputs = complete(lm, tiny, prompts, [rng.randint(1, 14) for _ in prompts])
            known += [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
            pairs = [(prompt(), tokens(rng.randint(1, 5), rng.randrange(1000))) for _ in range(4)]
            for pair, score in zip(pairs, lm.score(pairs), strict=True):
                assert_close(torch.tensor(score.token_logprobs), tiny.logprobs(*pair), bound=2e-4)
            assert_idle(lm)
        assert lm.stats.reused_tokens > 0
