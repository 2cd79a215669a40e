"""After a real signal at any moment, the next call on any model equals a cold one."""

import random
import signal
import time

import pytest
import torch

from modeling.fallback.tiny_configs import tiny_config
from tests.engine.test_faults import interrupt_everywhere
from tests.lora import test_tower
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.any_type import save_any
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import tokens
from tests.support.vision import SMALL, user

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
TRIES = [25, pytest.param(300, marks=pytest.mark.slow)]


def signalled(call, tries):
    """Cuts `call` short by an alarm, and yields after each try. The tracebacks stay alive, as in a notebook."""
    call()
    started = time.perf_counter()
    call()
    seconds, chance, interrupts = time.perf_counter() - started, random.Random(0), []

    def interrupt(*_):
        interrupts.append(KeyboardInterrupt())
        raise interrupts[-1]

    handler = signal.signal(signal.SIGALRM, interrupt)
    try:
        while len(interrupts) < tries:
            before = len(interrupts)
            try:
                signal.setitimer(signal.ITIMER_REAL, chance.uniform(1e-6, seconds))
                call()
                signal.setitimer(signal.ITIMER_REAL, 0)
            except BaseException as error:  # C code may turn the interrupt into another error.
                if len(interrupts) == before:
                    raise
                interrupts[-1] = error
                assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
                yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, handler)


def outcome(lm, **options):
    (out,) = lm.complete([tokens(20, 0)], max_new_tokens=3, ignore_eos=True, logprobs=True, **options)
    return torch.tensor([*out.token_ids, *out.logprobs])


@pytest.mark.parametrize("tries", TRIES)
@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("kind", ["adapter", "recurrent", "drafter", "fallback"])
def test_generation(llama, stateful, tmp_path, kind, setup, tries):
    folder = stateful("qwen3_next").folder if kind == "recurrent" else llama.folder
    if kind == "fallback":
        save_any(folder := tmp_path, tiny_config("phi"))
    options = {"speculate": str(llama.folder), "draft_tokens": 2} if kind == "drafter" else {}
    lm, other = load(folder, setup, **options), load(folder, setup)
    cold, chance = outcome(other), random.Random(1)
    if kind == "adapter":
        lm.load_adapter(save_adapter(folder, tmp_path, target_modules=["k_proj"], modules_to_save=["norm"]).folder)

    def call():
        lm.complete([tokens(20, 0)[: chance.randint(1, 20)] + tokens(3, chance.randrange(99))], max_new_tokens=4)

    for _ in signalled(call, tries):
        assert_close(outcome(other), cold)
        assert_close(outcome(lm, adapter=None), cold)
        assert_idle(lm)


@pytest.mark.parametrize("setup", [GPU_FLOAT32])
def test_ctrl_c_as_a_capture_begins(llama, setup, ctrl_c, monkeypatch):
    lm, begin = load(llama.folder, setup), torch.cuda.CUDAGraph.capture_begin

    def interrupted(*arguments, **keywords):
        monkeypatch.undo()
        begin(*arguments, **keywords)
        ctrl_c()

    monkeypatch.setattr(torch.cuda.CUDAGraph, "capture_begin", interrupted)
    with pytest.raises(KeyboardInterrupt):
        outcome(lm)
    assert_close(outcome(lm), outcome(load(llama.folder)))


@pytest.mark.parametrize("tries", TRIES)
@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_changes_of_the_model(llama, tmp_path, setup, tries):
    lm, adapter = load(llama.folder, setup), save_adapter(llama.folder, tmp_path, target_modules=["k_proj"])
    cold = outcome(lm)

    def change():
        lm.load_adapter(adapter.folder, merge=True)
        lm.set_adapter(None)
        lm.flush_cache()
        lm.sleep()
        lm.wake()
        lm.unload_adapter("default")

    for _ in signalled(change, tries):
        lm.wake()
        assert_close(outcome(lm, adapter=None), cold)


def test_no_lock_stays_held(llama):
    lm, interrupts = load(llama.folder), []
    cold = outcome(lm)

    def change():
        lm.set_adapter(None)
        lm.update_weights({"lm_head.weight": llama.oracle.lm_head.weight})
        lm.score([([5], [6])])

    for error in interrupt_everywhere(change, ("contextlib.py", "grad_mode.py", "lock.py", "change_gate.py")):
        interrupts.append(error)
        assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
        assert_close(outcome(lm), cold)
    assert len(interrupts) > 20


@pytest.mark.parametrize("how", ["everywhere", pytest.param("signals", marks=pytest.mark.slow)])
def test_a_vision_tower_does_not_keep_its_adapter(vision, tmp_path, how):
    base = vision("llava")
    test_tower.save_adapter(base, tmp_path, target_modules=["fc1"], modules_to_save=["multi_modal_projector"])
    lm, inputs, expected = load(base.folder), base.inputs(user(SMALL)), base.logits(user(SMALL))
    lm.load_adapter(tmp_path)

    def call():
        lm.flush_cache()
        lm(**inputs)

    files, interrupts = ("tower.py", "encoder.py", "contextlib.py"), []
    for error in signalled(call, 600) if how == "signals" else interrupt_everywhere(call, files):
        interrupts.append(error)
        assert_close(lm(**inputs, adapter=None).logits[0], expected)
    assert len(interrupts) > 20
