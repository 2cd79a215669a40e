"""A KV pool that borrows memory during a call, against the same calls with a fixed pool."""

import numpy as np
import pytest
import torch

import modeling
from modeling.api.language_model import internals
from modeling.devices.base import ResizableMemory
from modeling.loading import elastic_pool
from modeling.loading.plan import LoadPlan
from tests.support.setups import QueuedCpu, assert_idle, load
from tests.support.tiny import tokens

FREE = 1 << 17


class Poisoned(ResizableMemory):
    """What it gives back turns to NaN."""

    def __init__(self, device, capacity):
        self.device, self.bytes, self.size = device, torch.from_numpy(np.full(capacity, 255, np.uint8)), 0

    def resize(self, size):
        if size - self.size > self.device.spare:
            raise torch.OutOfMemoryError
        self.device.spare -= size - self.size
        self.bytes[size:], self.size = 255, size
        return self.bytes[:size]


class ElasticCpu(QueuedCpu):
    spare, claimed = FREE, 0

    def spare_memory(self):
        return self.spare + self.claimed

    def resizable_memory(self, capacity):
        return Poisoned(self, capacity)


modeling.registry.register_device("elastic_cpu", ElasticCpu)
PROMPTS, OPTIONS = [tokens(30, seed) for seed in range(5)], {"max_new_tokens": 10, "ignore_eos": True}


@pytest.fixture(params=["elastic_cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def lm(request, llama, monkeypatch):
    layout_for = LoadPlan.cache_layout
    with monkeypatch.context() as loading:
        loading.setattr(LoadPlan, "cache_layout", lambda plan, _: layout_for(plan, FREE))
        if request.param != "cuda":
            loading.setattr(LoadPlan, "_may_borrow", True)
            monkeypatch.setattr(elastic_pool, "RESERVE", 0)
        lm = modeling.from_pretrained(llama.folder, device=request.param, dtype="float32")
    with lm:
        yield lm


def outputs(lm, prompts=PROMPTS):
    return [completion.token_ids for completion in lm.complete(prompts, **OPTIONS)]


def test_a_call_that_is_short_of_pages_borrows_them_and_gives_them_back(lm, llama):
    engine = internals(lm).engine
    assert engine.layout.tokens < 5 * 30 and engine.layout.tokens + engine.layout.extra_pages > 5 * 40
    expected = outputs(load(llama.folder))
    for _ in range(2):
        steps = lm.stats.steps
        assert outputs(lm) == expected and lm.stats.steps - steps < 16 and not lm.stats.preemptions
        assert engine.memory.elastic.pages == engine.layout.pages == engine.scheduler.cache.available
        assert_idle(lm)
    assert lm.stats.reused_tokens
    lm.sleep()
    assert not engine.model.layers[0].self_attn.attention.state["keys"].numel()
    lm.wake()
    assert outputs(lm) == expected
    device, state = engine.device, engine.model.layers[0].self_attn.attention.state
    lm.close()
    assert not state["keys"].numel() and getattr(device, "spare", FREE) == FREE


@pytest.mark.parametrize("lm", ["elastic_cpu"], indirect=True)
@pytest.mark.parametrize("claimed", [0, FREE])
def test_memory_that_others_have_taken_is_not_borrowed(lm, llama, claimed):
    device = internals(lm).engine.device
    device.spare, device.claimed = 300, claimed
    assert outputs(lm) == outputs(load(llama.folder)) and lm.stats.steps >= 20 and device.spare == 300


@pytest.mark.parametrize("lm", ["elastic_cpu"], indirect=True)
def test_ctrl_c_while_it_borrows_keeps_no_memory(lm, llama, ctrl_c, monkeypatch):
    device, resize = internals(lm).engine.device, Poisoned.resize
    spare = device.spare

    def interrupted(memory, size):
        monkeypatch.undo()
        values = resize(memory, size)
        ctrl_c()
        return values

    monkeypatch.setattr(Poisoned, "resize", interrupted)
    with pytest.raises(KeyboardInterrupt):
        outputs(lm)
    assert_idle(lm)
    assert device.spare == spare and outputs(lm) == outputs(load(llama.folder))


@pytest.mark.gpu
def test_a_size_that_was_asked_for_is_never_exceeded(llama):
    wide = llama.oracle.config.to_dict() | {"head_dim": 128, "max_position_embeddings": 1 << 17}
    wide |= {"num_attention_heads": 8, "num_key_value_heads": 8}
    for options in {"memory_fraction": 0.001}, {"max_cache_tokens": 99}:
        with modeling.from_config(wide, device="cuda", **options) as lm:
            assert "more tokens while requests wait" not in lm.explain()
