"""Sleep and wake. Memory that comes back is full of NaN or -1, so that whatever should have been kept shows."""

import gc

import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.attention.layer import stateful_layers
from modeling.user_files import read_json
from tests.support.adapters import save_adapter
from tests.support.families import GOLDEN
from tests.support.setups import GPU_BFLOAT16, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import LLAMA, save_tiny, tokens

PROMPTS = [tokens(20, 0), tokens(7, 1)]
OPTIONS = {"max_new_tokens": 6, "logprobs": True, "ignore_eos": True, "repetition_penalty": 1.1}


@pytest.fixture(autouse=True)
def poisoned_memory(monkeypatch):
    resize = torch.UntypedStorage.resize_
    monkeypatch.setattr(torch.UntypedStorage, "resize_", lambda self, size: resize(self, size).fill_(255))


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_BFLOAT16])
@pytest.mark.parametrize("quantize", [None, "int8"])
def test_outputs_are_the_same_after_waking_with_every_adapter(llama, tmp_path, setup, quantize):
    lm, adapter = load(llama.folder, setup, quantize=quantize), save_adapter(llama.folder, tmp_path, use_dora=True)
    lm.load_adapter(adapter.folder, "merged", merge=True)
    lm.load_adapter(adapter.folder, "apart")

    def outputs():
        return lm.complete([*PROMPTS, tokens(9, 2)], adapter=[None, "merged", "apart"], **OPTIONS)

    before, held = outputs(), [lm.model.lm_head.weight, *next(stateful_layers(lm.model)).state.parts.values()]
    for _ in range(2):
        lm.sleep()
        lm.sleep()
        assert [tensor.untyped_storage().nbytes() for tensor in held[bool(quantize) :]] == [0] * len(
            held[bool(quantize) :]
        )
        lm.wake()
        lm.wake()
        assert outputs() == before
    assert_idle(lm)


@pytest.mark.parametrize("setup", [QUEUED, GPU_BFLOAT16])
@pytest.mark.parametrize("family", ["qwen4_exp_text", "deepseek_v4"])
def test_carried_state_and_a_drafter_survive_the_loss_of_the_weights(stateful, family, setup):
    tiny = stateful(family)
    lm = load(tiny.folder, setup, speculate=tiny.folder, draft_tokens=2)
    before, accepted = lm.complete(PROMPTS, **OPTIONS), lm.stats.accepted_tokens
    lm.sleep(keep_weights=False)
    lm.wake()
    lm.update_weights(tiny.folder)
    assert lm.complete(PROMPTS, **OPTIONS) == before and lm.stats.accepted_tokens == 2 * accepted > 0


def test_an_eagle_head_that_shares_the_models_embedding_drafts_as_before(tmp_path):
    config = read_json(GOLDEN / "eagle3/llama/config.json")["transformer_layer_config"]
    sizes = {name: config[name] for name in ("vocab_size", "hidden_size")}
    tiny = save_tiny(tmp_path, LLAMA | sizes | {"num_hidden_layers": 6})
    lm = load(tiny.folder, speculate=GOLDEN / "eagle3/llama", draft_tokens=2)
    prompts = [tokens(9, 0, sizes["vocab_size"])]
    before, drafted = lm.complete(prompts, **OPTIONS), lm.stats.drafted_tokens
    lm.sleep()
    lm.wake()
    assert lm.complete(prompts, **OPTIONS) == before and lm.stats.drafted_tokens == 2 * drafted > 0


def test_dropped_weights_must_all_come_back_and_may_come_one_by_one(llama, tmp_path):
    lm, other = load(llama.folder), save_tiny(tmp_path, LLAMA, 1)
    lm.sleep(keep_weights=False)
    lm.wake()
    for name, tensor in other.oracle.state_dict().items():
        with pytest.raises(ModelingError, match="update_weights has yet to bring"):
            lm.complete(PROMPTS)
        lm.update_weights({name: tensor})
    assert lm.complete(PROMPTS[:1], max_new_tokens=4, ignore_eos=True)[0].token_ids == other.greedy(PROMPTS[0], 4)


def test_a_call_while_asleep_says_so_and_an_open_stream_goes_on_after_waking(llama, tmp_path):
    lm, adapter = load(llama.folder), save_adapter(llama.folder, tmp_path)
    expected = "".join(lm.stream("Hi", max_new_tokens=20))
    kept, broken = (lm.stream("Hi", max_new_tokens=20) for _ in range(2))
    first, _ = next(kept), next(broken)
    lm.sleep()
    for call in (
        lambda: lm.complete(PROMPTS),
        lambda: lm.score([("a", "b")]),
        lambda: lm.embed(["a"]),
        lambda: lm.generate(torch.tensor(PROMPTS[:1])),
        lambda: lm.update_weights(llama.folder),
        lambda: lm.load_adapter(adapter.folder),
        lambda: modeling.evaluate(lm, ["a"]),
        lambda: lm.model,
        lambda: list(broken),
    ):
        with pytest.raises(ModelingError, match=r"asleep\. Call wake"):
            call()
    lm.wake()
    assert first + "".join(kept) == expected
    lm.sleep()
    lm.close()


def test_a_wake_that_does_not_fit_leaves_the_model_asleep_and_whole(llama, monkeypatch):
    lm, resize, sizes = load(llama.folder), torch.UntypedStorage.resize_, []
    before = lm.complete(PROMPTS, **OPTIONS)
    lm.sleep()

    def scarce(storage, size):
        if size and len(sizes) > 6:
            raise torch.OutOfMemoryError
        sizes.append(size)
        return resize(storage, size)

    with monkeypatch.context() as patch, pytest.raises(ModelingError, match="still asleep"):
        patch.setattr(torch.UntypedStorage, "resize_", scarce)
        lm.wake()
    lm.wake()
    assert lm.complete(PROMPTS, **OPTIONS) == before


@pytest.mark.gpu
def test_the_card_gets_its_memory_back(llama):
    gc.collect()
    lm = load(llama.folder, device="cuda", max_cache_tokens=1 << 21)
    lm.complete(PROMPTS, **OPTIONS)
    cache, awake = lm._engine.layout.bytes(), torch.cuda.memory_reserved()
    lm.sleep()
    assert awake - torch.cuda.memory_reserved() > 0.9 * cache
