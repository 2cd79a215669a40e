"""LongRoPE on both sides of the trained length, against uncached passes of transformers."""

import pytest
import torch

from modeling.cli import main
from tests.support.agreement import assert_close
from tests.support.families import LONGROPE, RELATIVES
from tests.support.setups import GPU_FLOAT32, INTERPRETED, OVERLAPPING, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import save_tiny, tokens

TRAINED = 24
SLOW_INTERPRETED = pytest.param(*INTERPRETED.values, marks=[*INTERPRETED.marks, pytest.mark.slow], id=INTERPRETED.id)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    changes = {"original_max_position_embeddings": TRAINED, "rope_scaling": dict(LONGROPE), "sliding_window": None}
    return save_tiny(tmp_path_factory.mktemp("phi3"), RELATIVES["phi3"] | changes)


@pytest.mark.parametrize("setup", [TORCH, SLOW_INTERPRETED, GPU_FLOAT32])
def test_a_sequence_is_rotated_by_its_own_length_whatever_it_shares(phi3, setup):
    text = tokens(28, 1)
    pairs = [(text[:10], text[10:end]) for end in (TRAINED, 28, TRAINED + 1, 15)]
    with load(phi3.folder, setup, chunk_tokens=13) as lm:
        for pair, score in zip(pairs, lm.score(pairs), strict=True):
            assert_close(torch.tensor(score.token_logprobs), phi3.logprobs(*pair), bound=2e-4)
        assert_close(lm(torch.tensor([text])).logits[0], phi3.logits(text))
        assert lm.stats.reused_tokens > 0


@pytest.mark.parametrize("options", [{}, {"speculate": "suffix", "draft_tokens": 3}], ids=["plain", "drafts"])
@pytest.mark.parametrize("setup", [TORCH, QUEUED, OVERLAPPING, GPU_FLOAT32])
def test_generation_switches_where_it_passes_the_trained_length(phi3, setup, options):
    text = tokens(5, 2) * 8
    prompts = [text[:18], text[:TRAINED], text[:30], text[:4]]
    with load(phi3.folder, setup, chunk_tokens=13, **options) as lm:
        outputs = lm.complete(prompts, max_new_tokens=10, ignore_eos=True, logprobs=True)
        assert lm.stats.preemptions == 2
        assert_idle(lm)
    for prompt, output in zip(prompts, outputs, strict=True):
        ids = output.token_ids
        expected = torch.stack([phi3.logits(prompt + ids[:i])[-1].log_softmax(-1) for i in range(10)]).max(-1)
        assert ids == expected.indices.tolist()
        assert_close(torch.tensor(output.logprobs), expected.values, bound=2e-4)


def test_verify_keeps_its_passes_on_one_side_of_the_trained_length(phi3):
    assert main(["verify", str(phi3.folder), "--device", "cpu", "--tokens", str(TRAINED + 6)]) == 0
