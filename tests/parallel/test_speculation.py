"""Speculation on two ranks gives the output of plain decoding on one."""

import pytest

from modeling.engine.speculation import speculator
from tests.support import round_heads
from tests.support.draft_heads import with_head
from tests.support.drafts import assert_same_outputs
from tests.support.setups import assert_idle, load
from tests.support.tiny import tokens

PROMPTS = [tokens(12, 0), tokens(7, 1)]
OPTIONS = {"max_new_tokens": 16, "ignore_eos": True, "logprobs": True, "temperature": 0.3, "seed": 0}
OPTIONS |= {"repetition_penalty": 3.0}  # Drafts ignore it, so a drafter equal to the model is sometimes wrong.


def speculated(rank, folder, options):
    with load(folder, device="overlapping_cpu", **options) as lm, pytest.MonkeyPatch.context() as patch:
        # The ranks' clocks disagree on what a draft costs.
        patch.setattr(speculator, "perf_counter", lambda: lm.stats.steps + rank * lm.stats.drafted_tokens)
        outputs = lm.complete(PROMPTS, **OPTIONS)
        assert_idle(lm)
        return outputs, lm.stats


@pytest.mark.parametrize(
    ("name", "own_drafter", "options"),
    [
        ("qwen3_next", True, {"tensor_parallel": 2, "draft_tokens": 3}),
        ("qwen3_next", True, {"tensor_parallel": 2}),
        ("deepseek_v3", False, {"tensor_parallel": 2, "draft_tokens": 2}),
        ("qwen4_exp_text", True, {"tensor_parallel": 2, "draft_tokens": 3}),
        ("eagle3-qwen3", False, {"tensor_parallel": 2, "draft_tokens": 2}),
        ("deepseek_v3", False, {"expert_parallel": 2, "draft_tokens": 2}),
    ],
    ids=str,
)
def test_the_same_output(two, name, own_drafter, options, tmp_path):
    target, head, _ = with_head(tmp_path, name)
    expected = load(target.folder).complete(PROMPTS, **OPTIONS)
    for outputs, stats in two(
        speculated, target.folder, {"speculate": target.folder if own_drafter else head, **options}
    ):
        assert_same_outputs(outputs, expected)
        assert 0 < stats.accepted_tokens < stats.drafted_tokens if own_drafter else stats.drafted_tokens


def drafted(rank, folder, options):
    with load(folder, draft_tokens=3, **options) as lm:
        return lm.complete(round_heads.PROMPTS, **OPTIONS | {"temperature": 4.0, "seed": 1}), lm.stats.accepted_tokens


@pytest.mark.parametrize("name", ["dspark", "assistant"])
def test_sharded_heads_draft_as_whole_ones(two, name, tmp_path):
    is_block = name == "dspark"
    head = round_heads.recorded("dspark_gated") if is_block else round_heads.with_assistant("gemma4_text", tmp_path)
    expected, accepted = drafted(0, head.target.folder, {"speculate": head.speculate})
    for outputs, found in two(drafted, head.target.folder, {"speculate": head.speculate, "tensor_parallel": 2}):
        assert_same_outputs(outputs, expected)
        assert found == accepted > 0
