"""Whole models on the sparse backends."""

from contextlib import closing

import numpy as np
import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.attention import AttentionSpec, EveryToken
from modeling.attention.backends.hip_attention import HipAttention
from modeling.attention.layer import stateful_layers
from modeling.cache.layout import plan_layout
from modeling.engine.request import Job, Request
from modeling.evaluation.calibration import calibrate
from modeling.options.sampling import SamplingParams
from modeling.testing import check_backend
from tests.support.agreement import assert_agrees
from tests.support.families import make
from tests.support.setups import assert_idle, load, needs_interpreter
from tests.support.stateful import save_stateful
from tests.support.tiny import GPT2, LLAMA, save_tiny, tokens

STAGES = [{"chunk": 8, "keep": 32, "refresh": 4}, {"chunk": 2, "keep": 8, "refresh": 2}]
HIP = {"sink_tokens": 2, "window": 6, "stages": STAGES}
SMALL = {
    "double_sparsity": {"channels": "all", "heavy_tokens": 12, "threshold": 30},
    "hip_attention": HIP,
}
DEVICES = ["queued_cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
WINDOWED = LLAMA | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 8, "attn_logit_softcapping": 5.0}


def setup(name, options, device="cpu", dtype=torch.float32):
    return {"device": device, "dtype": dtype, "attention": name, "attention_options": options}


def covering(name):
    return modeling.registry.backends[name].exact_options


def outputs(lm, prompts, count=10):
    found = lm.complete(prompts, max_new_tokens=count, ignore_eos=True, logprobs=True)
    return [(out.token_ids, pytest.approx(out.logprobs, abs=1e-4)) for out in found]


def assert_same(found, expected):
    assert [(ids, close.expected) for ids, close in found] == expected


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_check_backend_passes(name, device):
    report = check_backend(name, device)
    report.require()
    passed = {result.case for result in report.results if result.outcome == "passed"}
    assert {"rotary", "all of them", "page boundaries", "recurrent", "model: Gemma 3", "model: Qwen3.5"} < passed


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    ("device", "dtype"), [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
)
def test_a_budget_that_covers_the_context_is_exact(llama, name, device, dtype):
    assert_agrees(llama, setup(name, covering(name), device, dtype), length=100)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("config", [WINDOWED, GPT2], ids=["window layers and soft cap", "learned positions"])
def test_other_families(tmp_path, name, config):
    assert_agrees(save_tiny(tmp_path, config), setup(name, covering(name)), length=100)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize(
    ("family", "pool"),
    [("gpt_oss", "paged"), ("baichuan2_alibi", "paged"), ("deepseek_v3", "mha"), ("qwen3_5_text", "paged")],
    ids=["sinks", "ALiBi", "latent", "recurrent"],
)
def test_other_kinds_of_layer(tmp_path, name, family, pool):
    tiny = save_stateful(tmp_path, family) if family == "qwen3_5_text" else make(family, tmp_path)
    assert_agrees(tiny, setup(name, covering(name)), length=100, kv_pool=pool)


@pytest.mark.parametrize("name", SMALL)
def test_a_hybrid_model_resumes_from_its_snapshots_with_a_small_budget(tmp_path, name):
    tiny, chosen = save_stateful(tmp_path, "qwen3_5_text"), setup(name, SMALL[name])
    prompts = [tokens(300, 1)[:280] + tokens(9 + seed, seed) for seed in (2, 3, 4)]
    with load(tiny.folder, chosen, prefix_cache=False) as lm:
        alone = [outputs(lm, [prompt])[0] for prompt in prompts]
    assert alone[0][0] != tiny.greedy(prompts[0], 10)
    with load(tiny.folder, chosen, chunk_tokens=50) as lm:
        assert_same(outputs(lm, prompts), alone)
        assert_same(outputs(lm, prompts[::-1]), alone[::-1])
        assert lm.stats.reused_tokens
        assert_idle(lm)


@pytest.mark.parametrize("name", SMALL)
def test_window_layers_stay_exact(tmp_path, name):
    tiny = save_tiny(tmp_path, LLAMA | {"model_type": "mistral", "sliding_window": 50})
    assert_agrees(tiny, setup(name, SMALL[name]), length=100)


def test_dense_layers_stay_exact(llama):
    assert_agrees(llama, setup("hip_attention", HIP | {"dense_layers": 2, "offload": 16}), length=100)
    with load(llama.folder, setup("hip_attention", HIP | {"dense_layers": 1})) as lm:
        ids = torch.tensor([tokens(100, 0)])
        found, exact = (model(ids, output_hidden_states=True).hidden_states for model in (lm, llama.oracle))
        assert [torch.allclose(a, b, atol=1e-4) for a, b in zip(found, exact, strict=True)] == [True, True, False]


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("device", DEVICES)
def test_a_request_does_not_depend_on_neighbours_order_chunks_cache_or_preemption(llama, name, device):
    prompts = [tokens(129, 1), tokens(20, 2), tokens(129, 1)[:100] + tokens(21, 3), tokens(61, 4)]
    chosen = setup(name, SMALL[name], device)
    with load(llama.folder, setup(name, SMALL[name]), prefix_cache=False) as lm:
        alone = [outputs(lm, [prompt], 20)[0] for prompt in prompts]
        follow_up = prompts[2] + alone[2][0] + tokens(5, 5)
        followed = outputs(lm, [follow_up])
    assert alone[0][0] != llama.greedy(prompts[0], 20)
    with load(llama.folder, chosen, chunk_tokens=50) as lm:
        assert_same(outputs(lm, prompts, 20), alone)
        assert_same(outputs(lm, prompts[::-1], 20), alone[::-1])
        assert_same(outputs(lm, [follow_up]), followed)
        assert lm.stats.reused_tokens and bool(lm._engine.runner.graphs) == (device == "cuda")
    with load(llama.folder, chosen, max_cache_tokens=192) as lm:
        assert_same(outputs(lm, prompts[2:], 20), alone[2:])
        assert lm.stats.preemptions
        assert_idle(lm)


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.parametrize("room", [2048, 128], ids=["both fit", "they take turns"])
def test_generate_decodes_sparsely_when_the_host_sees_every_score(llama, name, room):
    prompts = [tokens(70, 1), tokens(70, 2)]
    with load(llama.folder, setup(name, SMALL[name], "queued_cpu"), max_cache_tokens=room) as lm:
        options = {"max_new_tokens": 7, "eos_token_id": 259, "output_logits": True, "return_dict_in_generate": True}
        out = lm.generate(torch.tensor(prompts), **options)
        assert room < 2048 or lm.stats.computed_tokens == 2 * 76
        assert_idle(lm)
        logprobs = torch.stack(out.logits, 1).log_softmax(2).amax(2)
        assert list(zip(out.sequences[:, 70:].tolist(), logprobs.tolist(), strict=True)) == outputs(lm, prompts, 7)


def test_a_resumed_request_does_not_take_its_output_from_the_prompt_of_another(llama):
    prompt, chosen = tokens(40, 1), setup("double_sparsity", SMALL["double_sparsity"])
    with load(llama.folder, chosen) as lm:
        expected = outputs(lm, [prompt])
        outputs(lm, [prompt + expected[0][0]], 1)
        request = Request(np.array(prompt, np.int32), 10, SamplingParams(logprobs=True))
        with closing(lm._engine.steps(Job([request]))) as steps:
            for step, _ in enumerate(steps):
                if step == 5:
                    lm._engine.scheduler._preempt()
        assert [(request.output.tolist(), request.logprobs.tolist())] == expected


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize(("name", "more"), [("double_sparsity", {}), ("hip_attention", {"offload": 24})])
def test_one_captured_plan_serves_every_step(llama, name, more):
    prompts = [tokens(40, 1), tokens(28, 2), tokens(3, 3)]
    with load(llama.folder, setup(name, SMALL[name])) as lm:
        expected = outputs(lm, prompts, 6)
    with load(
        llama.folder, setup(name, SMALL[name] | more | {"kernels": "triton"}, "interpreted_gpu"), max_cache_tokens=256
    ) as lm:
        assert_same(outputs(lm, prompts, 6), expected)
        assert lm._engine.runner.graphs


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("more", [{}, {"extend_context": True}, {"dense_layers": 1}], ids=str)
def test_offload_gives_the_same_results_while_slots_are_reused(llama, device, more):
    prompts = [tokens(150, seed) for seed in range(4)]
    with load(llama.folder, setup("hip_attention", HIP | more)) as lm:
        expected = outputs(lm, prompts)
    with load(llama.folder, setup("hip_attention", HIP | more | {"offload": 96}, device), max_cache_tokens=384) as lm:
        assert_same(outputs(lm, prompts), expected)
        assert all(layer.state["keys"].is_cpu for layer in stateful_layers(lm.model))
        assert "on the host" in lm.explain()


@pytest.mark.parametrize(
    "scaling", [{}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}]
)
def test_extension_passes_the_trained_length(tmp_path, scaling):
    tiny, prompt = save_tiny(tmp_path, LLAMA | {"max_position_embeddings": 96} | scaling), tokens(300, 1)
    with load(tiny.folder, setup("hip_attention", HIP)) as lm, pytest.raises(ModelingError, match="96"):
        outputs(lm, [prompt])
    with load(tiny.folder, setup("hip_attention", HIP | {"extend_context": 400})) as lm:
        torch.testing.assert_close(
            lm(torch.tensor([prompt])).logits[0, :64], tiny.logits(prompt[:64]), atol=1e-4, rtol=0
        )
        assert len(outputs(lm, [prompt])[0][0]) == 10
        with pytest.raises(ModelingError, match="400"):
            outputs(lm, [prompt * 2])
    with pytest.raises(ModelingError, match="3,518 positions, but the model has 96"):
        load(tiny.folder, setup("hip_attention", {"extend_context": True}))


def test_labels_count_in_the_pool_and_offloaded_keys_do_not(llama):
    def token_bytes(name, options):
        with load(llama.folder, setup(name, options)) as lm:
            return lm._engine.layout.bytes(EveryToken) / (2048 + lm._engine.layout.page_size)

    channels = calibrate(llama.folder, ["Some text."])
    assert token_bytes("torch", {}) == 512
    assert token_bytes("double_sparsity", {"channels": channels, "heavy_channels": 4}) == 512 + 2 * 2 * 4 * 4
    assert token_bytes("hip_attention", {"offload": True}) == 2 * 4


def test_pinned_memory_has_a_budget_and_by_default_holds_one_context():
    sizes = (HipAttention(offload=8).state(AttentionSpec(1, 1, 256)), torch.float32, 64, 4096, 1 << 50)
    assert plan_layout(*sizes).tokens == 4096
    with pytest.raises(ModelingError, match="on the host, but its budget"):
        plan_layout(*sizes, tokens=1 << 36)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 0}, "window must be an integer from 1"),
        ({"sink_tokens": 1.5}, "sink_tokens"),
        ({"stages": []}, "at least one stage"),
        ({"stages": {"chunk": 2, "keep": 4}}, "must be a list"),
        ({"stages": [{"chunk": 2, "keep": 4, "stride": 1}]}, "stride"),
        ({"stages": [{"chunk": 3, "keep": 6}]}, "power of two"),
        ({"stages": [{"chunk": 4, "keep": 6}]}, "multiple of its chunk"),
        ({"stages": [{"chunk": 4, "keep": 8, "refresh": 0}]}, r"stages\[0\].refresh"),
        ({"stages": STAGES[::-1]}, "larger chunk or keep"),
        ({"dense_layers": [0, 1]}, "dense_layers must be an integer"),
        ({"dense_layers": 3}, "has 2 layers"),
        ({"dense_layers": 1, "extend_context": True}, "dense_layers=0"),
        ({"offload": "yes"}, "offload"),
        ({"kernels": "cuda"}, "Unknown kernels"),
    ],
)
def test_bad_hip_options(llama, options, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, setup("hip_attention", options))


def test_learned_positions_cannot_be_extended():
    with pytest.raises(ModelingError, match="needs rotary positions"):
        modeling.from_config(GPT2, **setup("hip_attention", {"extend_context": True}))
