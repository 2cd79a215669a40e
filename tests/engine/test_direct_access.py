"""What users do to `lm.model` behind the engine's back: writes, hooks and pickling."""

import copy
import pickle

import pytest
import torch

from modeling import ModelingError
from tests.support.agreement import assert_close
from tests.support.setups import GPU_FLOAT32, INTERPRETED, TORCH, load
from tests.support.tiny import Tiny, load_oracle, tokens

PAIR = (tokens(40, 0), tokens(3, 1))


def scored(lm):
    return torch.tensor(lm.score([PAIR])[0].token_logprobs)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("how", ["all of .data", "one row of .data", "an alias", "past torch"])
def test_a_write_is_noticed(llama, setup, how):
    lm, oracle = load(llama.folder, setup), load_oracle(llama.folder)
    weight = lm.model.embed_tokens.weight
    alias, row = weight.data, PAIR[0][5] if "row" in how or "alias" in how else slice(None)
    scored(lm)
    oracle.model.embed_tokens.weight.data[row] *= -2
    new = oracle.model.embed_tokens.weight.data
    if how == "past torch":
        weight.untyped_storage().copy_(new.untyped_storage())
    else:
        (alias if how == "an alias" else weight.data)[row].copy_(new[row])
    assert_close(scored(lm), Tiny(None, oracle).logprobs(*PAIR))
    reused = lm.stats.reused_tokens
    scored(lm)
    assert lm.stats.reused_tokens > reused


def test_a_write_to_a_quantised_weight_is_noticed(llama):
    lm, cold = load(llama.folder, quantize="int8"), load(llama.folder, quantize="int8", prefix_cache=False)
    weights = [model.model.layers[0].self_attn.o_proj.weight for model in (lm, cold)]
    before = scored(lm)
    for weight in weights:
        weight.data.copy_(torch.eye(*weight.shape))
    assert_close(scored(lm), scored(cold))
    assert not torch.allclose(scored(lm), before)


@pytest.mark.parametrize("setup", [TORCH, INTERPRETED, GPU_FLOAT32])
@pytest.mark.parametrize("length", [5, 200])
def test_a_hook_keeps_its_tensors(llama, setup, length):
    lm, kept = load(llama.folder, setup), []
    lm.complete([tokens(length, 0)], max_new_tokens=2)

    def keep(_, inputs, output=None):
        kept.extend((tensor, tensor.clone()) for tensor in (inputs[0], output) if tensor is not None)

    first, second = lm.model.layers[:2]
    for module in (lm.model.embed_tokens, first, second.self_attn, lm.model.lm_head):
        module.register_forward_hook(keep)
    second.mlp.register_forward_pre_hook(keep)
    (out,) = lm.complete([tokens(length, 0)], max_new_tokens=2, ignore_eos=True)
    assert out.token_ids == llama.greedy(tokens(length, 0), 2)
    assert len(kept) == 2 * 9 and len(kept[0][0]) == length
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_a_hook_that_steers_counts_exactly_while_it_is_there(llama, setup):
    lm, steered = load(llama.folder, setup), Tiny(None, load_oracle(llama.folder))

    def steer(_, __, output):
        output[..., :8] += 3

    steered.oracle.model.layers[0].register_forward_hook(steer)
    for _ in range(2):
        assert_close(scored(lm), llama.logprobs(*PAIR))
        with lm.model.layers[0].register_forward_hook(steer):
            assert_close(scored(lm), steered.logprobs(*PAIR))
            assert lm.complete([PAIR[0]], max_new_tokens=6, ignore_eos=True)[0].token_ids == steered.greedy(PAIR[0], 6)
    assert_close(scored(lm), llama.logprobs(*PAIR))
    assert not lm.model.layers[0]._forward_hooks


@pytest.mark.parametrize("copier", [pickle.dumps, copy.deepcopy])
def test_the_kv_cache_is_never_pickled(llama, copier):
    lm = load(llama.folder)
    for holder in (lm, lm.model, {"call": lm.complete}, lm.model.layers[0]):
        with pytest.raises(ModelingError, match="cannot be pickled"):
            copier(holder)


def test_datasets_maps_a_function_that_calls_the_model(llama):
    datasets = pytest.importorskip("datasets")
    lm = load(llama.folder)
    rows = datasets.Dataset.from_dict({"prompt": [tokens(5, seed) for seed in range(3)]})
    mapped = rows.map(lambda row: {"next": lm.complete([row["prompt"]], max_new_tokens=1)[0].token_ids})
    assert list(mapped["next"]) == [llama.greedy(tokens(5, seed), 1) for seed in range(3)]
