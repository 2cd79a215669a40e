"""Adapters reach projections that are packed or regrouped, and never resume from the base's snapshots."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model

from tests.support.agreement import assert_close
from tests.support.setups import load
from tests.support.stateful import ONE_OF_EACH_KIND
from tests.support.tiny import Tiny, tokens

TARGETS = {
    "qwen3_5_text": ["in_proj_qkv", "in_proj_a", "out_proj", "q_proj"],
    "qwen3_next": ["in_proj_qkvz", "in_proj_ba"],
    "qwen4_text": ["q_proj", "index_qk_proj", "input_mix_weight_up", "block_inject_weight"],
    "qwen4_exp_text": ["in_proj_z", "key_proj", "value_proj", "input_mix_weight_down", "shared_expert.up_proj"],
    "deepseek_v32": ["q_a_proj", "q_b_proj", "wk", "wq_b"],
    "deepseek_v4": ["q_a_proj", "q_b_proj", "kv_proj", "weights_proj", "o_b_proj"],
}


@pytest.mark.parametrize("family", TARGETS)
def test_an_adapter_matches_peft_after_the_base_has_cached_the_prompt(stateful, family, tmp_path):
    tiny = stateful(family)
    torch.manual_seed(0)
    config = LoraConfig(r=4, target_modules=TARGETS[family], init_lora_weights=False)
    adapted = get_peft_model(copy.deepcopy(tiny.oracle), config).eval()
    adapted.save_pretrained(tmp_path)
    pairs = [(tokens(260, seed=0), [token] * 4) for token in (5, 6)]
    with load(tiny.folder) as lm:
        lm.score(pairs)
        lm.load_adapter(tmp_path)
        for pair, score in zip(pairs, lm.score(pairs), strict=True):
            assert_close(torch.tensor(score.token_logprobs), Tiny(tmp_path, adapted).logprobs(*pair), bound=2e-4)


@pytest.mark.parametrize("family", ONE_OF_EACH_KIND)
def test_new_weights_from_a_live_model_replace_cached_state(stateful, family):
    tiny, pairs = stateful(family), [(tokens(260, seed=0), [token] * 4) for token in (5, 6)]
    trained = Tiny(tiny.folder, copy.deepcopy(tiny.oracle))
    for parameter in trained.oracle.parameters():
        parameter.data *= 0.9
    with load(tiny.folder) as lm:
        lm.score(pairs)
        lm.update_weights(trained.oracle.state_dict())
        assert_close(torch.tensor(lm.score(pairs)[1].token_logprobs), trained.logprobs(*pairs[1]), bound=2e-4)
