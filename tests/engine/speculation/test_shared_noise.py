"""A network draws its drafts with the noise that the model will use."""

import numpy as np
import pytest

from tests.support.draft_heads import draft_logits, with_head
from tests.support.drafts import assert_same_outputs
from tests.support.setups import GPU_FLOAT32, OVERLAPPING, SLOWLY_INTERPRETED, TORCH, assert_idle, load
from tests.support.tiny import tokens

PROMPTS = [tokens(5 + seed, seed) for seed in range(3)]


@pytest.mark.parametrize("setup", [TORCH, OVERLAPPING, SLOWLY_INTERPRETED, GPU_FLOAT32])
@pytest.mark.parametrize("sampling", [{"temperature": 1.5}, {"temperature": 0.8, "top_k": 20, "top_p": 0.9}])
def test_a_drafter_equal_to_the_model_is_always_accepted(llama, setup, sampling):
    options = {"max_new_tokens": 13, "ignore_eos": True, "logprobs": True, "seed": 7, **sampling}
    lm = load(llama.folder, setup, speculate=llama.folder, draft_tokens=3)
    assert lm.stats.tokens_per_verification is None
    assert_same_outputs(lm.complete(PROMPTS, **options), load(llama.folder).complete(PROMPTS, **options))
    assert lm.stats.accepted_tokens == lm.stats.drafted_tokens == 3 * 9
    assert lm.stats.tokens_per_verification == 4 and "so far 4.00 tokens a step" in lm.explain()
    assert_idle(lm)


@pytest.mark.parametrize("setup", [TORCH, OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("name", ["eagle3-llama", "deepseek_v3"])
def test_a_head_shares_the_noise_by_position_and_target_id(name, setup, tmp_path):
    """At a huge temperature the noise alone decides, so a draft is right whenever the head has the model's token."""
    target, speculate, definition = with_head(tmp_path, name)
    known = [definition.target_id(place) for place in range(draft_logits(definition, PROMPTS[0], 1).shape[1])]
    options = {"max_new_tokens": 40, "ignore_eos": True, "seed": 3, "temperature": 1e6}
    lm = load(target.folder, setup, speculate=speculate, draft_tokens=2)
    [output] = lm.complete(PROMPTS[:1], **options)
    assert output.token_ids == load(target.folder).complete(PROMPTS[:1], **options)[0].token_ids
    right, position, accepted = np.isin(output.token_ids[:-1], known), 1, 0
    while position < len(right):
        run = int(right[position : position + 2].cumprod().sum())
        accepted, position = accepted + run, position + run + 1
    assert lm.stats.accepted_tokens == accepted > 5
