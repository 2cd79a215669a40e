"""Images on two tensor-parallel ranks give what transformers gives."""

import pytest

from modeling import ModelingError
from tests.support.setups import assert_idle, load
from tests.support.vision import CONVERSATIONS, picture, user

SLOW = ["glm5_next", "muse_glimmer", "qwen3_vl_moe", "qwen4_moe"]


def answers(rank, folder):
    with load(folder, tensor_parallel=2) as lm:
        outputs = lm.chat(CONVERSATIONS[:3], max_new_tokens=4, ignore_eos=True, logprobs=True)
        with pytest.raises(ModelingError, match="different work"):
            lm.chat(user(picture(20, 20, seed=rank)))
        assert_idle(lm)
        return outputs, lm.explain()


@pytest.mark.parametrize(
    "family", ["qwen3_vl", "mllama", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)]
)
def test_the_same_output(two, vision, family):
    expected = [vision(family).greedy(chat, 4) for chat in CONVERSATIONS[:3]]
    for outputs, report in two(answers, vision(family).folder):
        assert "whole on every rank, because" not in report
        for output, (tokens, logprobs) in zip(outputs, expected, strict=True):
            assert output.token_ids == tokens and output.logprobs == pytest.approx(logprobs, abs=1e-4)
