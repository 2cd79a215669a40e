import pytest

from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, load
from tests.support.tiny import tokens


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("chunk", [7, 8192])
def test_each_distinct_prefix_token_is_computed_once(llama, setup, chunk):
    shots, lm = tokens(30, 0), load(llama.folder, setup, chunk_tokens=chunk)
    pairs = [
        (shots + tokens(5, question), choice)
        for choice in ([9], [9, 8, 7], [9, 8, 6, 5], [4, 4])
        for question in (1, 2, 3)
    ]
    pairs += [pairs[0], (shots[:10], shots[10:20]), (shots, llama.greedy(shots, 3))]
    scores = lm.score(pairs)
    for pair, score in zip(pairs, scores, strict=True):
        assert score.token_logprobs == pytest.approx(llama.logprobs(*pair).tolist(), abs=1e-4)
        assert score.logprob == pytest.approx(sum(score.token_logprobs))
    assert [score.is_greedy for score in scores] == [False] * 14 + [True]
    assert lm.stats.computed_tokens == len({tuple((a + b)[:n]) for a, b in pairs for n in range(1, len(a + b))})
    assert [score.logprob for score in lm.score(pairs)] == pytest.approx([score.logprob for score in scores], abs=1e-4)
