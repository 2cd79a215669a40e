"""The limits that benchmarks are printed beside, against sums done by hand."""

import numpy as np
import pytest

import modeling
from benchmarks.measure import Ceilings
from benchmarks.roofline import Roofline, distinct_tokens
from benchmarks.shapes import LLAMA_8B, MODELS, QWEN4_35B_A3B
from benchmarks.suites.batch_sweep import STEPS, step_seconds, sweep
from benchmarks.suites.real_use import USUAL, WORKLOADS, Workload, measure
from modeling.loading.config import parse_config
from modeling.loading.weights import build_empty
from tests.support import stateful
from tests.support.tiny import LLAMA, require_type

GPU = Ceilings("a GPU", 3e12, 700e12)


def test_a_shared_prefix_counts_once():
    assert distinct_tokens([[1, 2, 3, 4], [5], [1, 2, 6], [1, 2, 3, 4]]).tolist() == [4, 1, 1, 0]


def test_the_limit_of_llama_8b():
    model = build_empty(*parse_config(dict(LLAMA_8B), "config"), "config").bfloat16()
    layers, head, kv_bytes = 32 * 4096 * (6144 + 4096 + 3 * 14336), 128256 * 4096, 32 * 2 * 8 * 128 * 2
    prefill = 2 * layers * 1000 / GPU.matmul + 2 * head / GPU.copy
    decode = (2 * 2 * (layers + head) + (1001 + 1002) * kv_bytes) / GPU.copy
    assert Roofline(model, GPU).call_seconds([[7] * 1000], [3]) == pytest.approx(prefill + decode)


def test_the_limit_of_qwen4_past_its_indexers_budget():
    require_type("qwen4_moe_text")
    model = build_empty(*parse_config(dict(QWEN4_35B_A3B), "config"), "config").bfloat16()
    delta_net, attention = 2048 * (8192 + 4096 + 64 + 4096), 2048 * (8192 + 1024 + 1280 + 4096)
    streams, experts = 2 * 8192 * 320, 9 * 3 * 2048 * 512 + 2048
    weights = 30 * delta_net + 10 * attention + 40 * (experts + 2 * (streams + 4 * 8192)) + streams + 248320 * 2048
    state, cache = 30 * 2 * (32 * 128 * 128 * 4 + 3 * 8192 * 2), 10 * 2 * (2048 * 1024 + 2500 * 256)
    lengths = np.array([9999])
    found = Roofline(model, GPU).decode_seconds(lengths, lengths, np.array([1]))
    assert found == pytest.approx((2 * weights + state + cache) / GPU.copy)


def test_the_sweep_times_steps_of_the_whole_batch():
    with modeling.from_config(LLAMA) as lm:
        assert step_seconds(lm, 3) > 0
        assert lm.stats.generated_tokens == 3 * lm.stats.steps > 3 * STEPS


def test_the_sweep_stops_where_recurrent_state_limits_the_batch():
    config = stateful.CONFIGS["qwen3_5_text"] | {"model_type": "qwen3_5_text"}
    with modeling.from_config(config, max_cache_tokens=4096) as lm:
        assert 8 <= lm._engine.layout.requests < 16
        names = [figure.name for figure in sweep(lm, "hybrid", Roofline(lm.model, GPU))]
    assert names == [f"hybrid, step of {size}" for size in (1, 2, 4, 8)]


def test_a_workload_is_timed_twice_on_new_prompts():
    with modeling.from_config(LLAMA | {"vocab_size": 40000}) as lm:
        figure = measure(lm, "tiny", Workload([20, 20], [1, 1]), Roofline(lm.model, GPU))
        assert (lm.stats.computed_tokens, lm.stats.reused_tokens) == (80, 0)
    assert 0 < figure.share < 1
    assert USUAL.keys() == MODELS.keys() and set().union(*USUAL.values()) <= WORKLOADS.keys()
