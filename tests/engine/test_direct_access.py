"""What users do to `lm.model` behind the engine's back: writes, hooks and pickling."""

import copy
import pickle

import pytest
import torch

from modeling import ModelingError
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS
from tests.support.setups import GPU_FLOAT32, SLOWLY_INTERPRETED, TORCH, load
from tests.support.stateful import CONFIGS as STATEFUL
from tests.support.tiny import Tiny, load_oracle, save_tiny, tokens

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


@pytest.mark.parametrize("setup", [TORCH, SLOWLY_INTERPRETED, GPU_FLOAT32])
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


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma2", "deepseek_v3"])
def test_a_hook_on_a_sublayer_sees_and_changes_what_it_does_in_transformers(family, setup, tmp_path):
    tiny = save_tiny(tmp_path, CONFIGS[family])
    lm, seen = load(tmp_path, setup), []

    def halve(_, inputs, output):
        first = output[0] if isinstance(output, tuple) else output
        seen.append([tensor.flatten().cpu().clone() for tensor in (first, *inputs[:1])])
        first.mul_(0.5)

    paths = ["input_layernorm", "self_attn", "self_attn.o_proj", "post_attention_layernorm", "mlp"]
    for path in [*paths, "self_attn.q_norm"] if family == "qwen3_moe" else paths:
        hooks = [m.layers[1].get_submodule(path).register_forward_hook(halve) for m in (tiny.oracle.model, lm.model)]
        assert_close(lm(torch.tensor([PAIR[0]])).logits[0], tiny.logits(PAIR[0]))
        for ours, theirs in zip(seen.pop(0), seen.pop(), strict=False):
            assert_close(ours, theirs)
        for hook in hooks:
            hook.remove()


def test_a_hook_that_would_never_run_is_refused_unless_all_modules_have_it(tmp_path):
    tiny = save_tiny(tmp_path, CONFIGS["deepseek_v3"])
    lm = load(tmp_path)
    lm.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *_: None)
    with pytest.raises(ModelingError, match=r"kv_b_proj is computed inside layers\.0\.self_attn"):
        scored(lm)
    for module in lm.model.modules():
        module.register_forward_hook(lambda *_: None)
    assert_close(scored(lm), tiny.logits(PAIR[0] + PAIR[1]).log_softmax(1)[range(39, 42), PAIR[1]])


@pytest.mark.parametrize("family", sorted(STATEFUL))
def test_a_hook_changes_no_familys_result(stateful, family):
    lm = load(stateful(family).folder)
    expected = scored(lm)
    lm.model.register_forward_hook(lambda *_: None)
    assert_close(scored(lm), expected)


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
