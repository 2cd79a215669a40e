"""`n`, `top_logprobs` and `logprobs_mode`."""

import pytest
import torch
from transformers import RepetitionPenaltyLogitsProcessor, TemperatureLogitsWarper, TopPLogitsWarper

from modeling import ModelingError
from tests.support.setups import GPU_FLOAT32, QUEUED, assert_idle, load
from tests.support.tiny import tokens

PROMPTS = [tokens(40, 0), tokens(30, 1)]
SAMPLED = {"temperature": 1.0, "max_new_tokens": 6, "ignore_eos": True}


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_samples_share_one_prefill(llama, stateful, family, prefix_cache):
    lm = load((llama if family == "llama" else stateful(family)).folder, prefix_cache=prefix_cache)
    outputs = lm.complete(PROMPTS, n=4, seed=[0, 1], **SAMPLED)
    assert lm.stats.computed_tokens == 39 + 29 + 8 * 6
    assert len({tuple(out.token_ids) for out in outputs}) == 8
    assert outputs[::4] == lm.complete(PROMPTS, seed=[0, 1], **SAMPLED)
    reused = lm.stats.reused_tokens
    assert outputs == lm.complete(PROMPTS, n=4, seed=[0, 1], **SAMPLED)
    assert prefix_cache or lm.stats.reused_tokens - reused == 3 * (39 + 29)
    assert_idle(lm)


def test_samples_differ_from_those_of_neighbouring_seeds_and_without_a_seed(llama):
    lm = load(llama.folder)
    outputs = lm.complete([PROMPTS[0]] * 2, n=3, seed=[0, 1], **SAMPLED) + lm.complete(PROMPTS[:1], n=3, **SAMPLED)
    assert len({tuple(out.token_ids) for out in outputs}) == 9
    assert len(lm.chat([[{"role": "user", "content": text}] for text in "ab"], n=2, **SAMPLED)) == 4
    assert len(lm.chat([{"role": "user", "content": "a"}], n=2, **SAMPLED)) == 2


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_top_logprobs_equal_those_of_transformers(llama, setup, mode):
    lm, options = load(llama.folder, setup, max_cache_tokens=75), {"top_p": 0.3, "repetition_penalty": 1.5, "seed": 0}
    outputs = lm.complete(
        PROMPTS, logprobs=True, top_logprobs=9, logprobs_mode=mode, **options, **SAMPLED | {"temperature": 0.7}
    )
    processors = [RepetitionPenaltyLogitsProcessor(1.5), TemperatureLogitsWarper(0.7), TopPLogitsWarper(0.3)]
    for prompt, out in zip(PROMPTS, outputs, strict=True):
        for place, (token, logprob, top) in enumerate(zip(out.token_ids, out.logprobs, out.top_logprobs, strict=True)):
            so_far = prompt + out.token_ids[:place]
            scores = llama.logits(so_far)[-1:]
            for processor in processors if mode == "processed" else ():
                scores = processor(torch.tensor([so_far]), scores)
            exact = scores.log_softmax(-1)[0]
            expected = {int(i): float(value) for value, i in zip(*exact.topk(9), strict=True) if value.isfinite()}
            assert list(top) == list(expected) and top == pytest.approx(expected, abs=2e-4)
            assert logprob == pytest.approx(float(exact[token]), abs=2e-4)
    assert lm.stats.preemptions


def test_requests_of_one_step_keep_their_own_kinds_of_logprobs(llama):
    lm, raw = load(llama.folder), {"logprobs": True, "top_logprobs": 2, "seed": 0, **SAMPLED, "temperature": 0.5}
    (alone,) = lm.complete(PROMPTS[:1], **raw)
    next(other := lm.stream("Hi", temperature=2.0, ignore_eos=True))
    (beside,) = lm.complete(PROMPTS[:1], **raw)
    other.close()
    assert beside.logprobs == pytest.approx(alone.logprobs, abs=1e-4) and len(beside.top_logprobs[0]) == 2
    assert lm.complete(PROMPTS[:1], **SAMPLED)[0].top_logprobs is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "n must be at least 1"),
        ({"n": 10**12}, "requests take"),
        ({"top_logprobs": 2000}, r"top_logprobs must be at most 1024"),
        ({"logprobs": True, "logprobs_mode": "procesed"}, "must be 'raw' or 'processed'"),
        ({"logprobs_mode": "processed"}, "needs logprobs=True"),
    ],
)
def test_refusals(llama, options, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder).complete(PROMPTS, **options)


def test_a_stream_is_one_sample(llama):
    with pytest.raises(ModelingError, match="one sample"):
        load(llama.folder).stream("Hi", n=2)
