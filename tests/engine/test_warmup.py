"""The steps that run at load."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import modeling
from modeling.engine import warmup
from modeling.engine.runner.cuda_graphs import EAGER_STEPS, CudaGraphs
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS
from tests.support.setups import GPU_FLOAT32, TORCH, assert_idle, load, needs_triton
from tests.support.tiny import tokens
from tests.support.workload import REPLAYED


def use(lm):
    """Batches, lengths and ways of sampling that the warm-up does not run itself."""
    for count, length, sampling in [(1, 40, {}), (3, 17, {"top_p": 0.9}), (13, 5, {"top_k": 5}), (70, 11, {})]:
        prompts = [[1 + i] * length for i in range(count)]
        lm.complete(prompts, max_new_tokens=3, ignore_eos=True, temperature=0.7 * bool(sampling), **sampling)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v4"])
def test_its_steps_change_no_result(family, llama, stateful, monkeypatch):
    monkeypatch.setattr(warmup, "MIN_PARAMETERS_FOR_WARMUP", 0)
    tiny = llama if family == "llama" else stateful(family)
    lm, prompt = (
        load(tiny.folder, TORCH.values[0], max_cache_tokens=256, chunk_tokens=32),
        [t % 128 for t in tokens(20, 0)],
    )
    before = lm.complete([prompt], max_new_tokens=4, logprobs=True)
    warmup.warm_up(lm._engine)
    assert_idle(lm)
    assert lm.stats.steps == 0
    assert lm.complete([prompt], max_new_tokens=4, logprobs=True) == before


@pytest.mark.parametrize("setup", [REPLAYED, GPU_FLOAT32])
def test_long_prefills_replay_its_graphs(setup, llama, monkeypatch):
    monkeypatch.setattr(warmup, "MIN_PARAMETERS_FOR_WARMUP", 0)
    monkeypatch.setattr(warmup, "PREFILL_TOKENS", (512,))
    with load(llama.folder, setup, chunk_tokens=1024, max_cache_tokens=4096) as lm:
        warmup.warm_up(lm._engine)
        long = {key.shape.tokens for key in lm._engine.runner.graphs if key.shape.tokens > max(512, key.shape.requests)}
        assert long == {640, 768, 1024}
        for lengths in ([600], [300, 5, 420], [*range(20, 45)]):
            prompts, captures = [tokens(length, sum(lengths) + length) for length in lengths], CudaGraphs.captures
            first = [out.token_ids[0] for out in lm.complete(prompts, max_new_tokens=1, ignore_eos=True)]
            assert first == [llama.greedy(prompt, 1)[0] for prompt in prompts]
            assert CudaGraphs.captures == captures
        for seed in range(EAGER_STEPS + 2):
            prompts = [tokens(15, 100 * seed + index) for index in range(40)]
            outputs = lm.complete(prompts, max_new_tokens=1, logprobs=True, ignore_eos=True)
            for prompt, out in zip(prompts, outputs, strict=True):
                assert_close(torch.tensor(out.logprobs), llama.logprobs(prompt, out.token_ids))
            assert CudaGraphs.captures == captures + (seed >= EAGER_STEPS)


@needs_triton
def test_kernels_compile_side_by_side_and_once(monkeypatch):
    from modeling.kernels.triton import compilation

    monkeypatch.setattr(compilation, "_with_launcher", lambda build: build())
    started, registered, pending = threading.Barrier(3, timeout=60), [], []
    with ThreadPoolExecutor(2) as threads, compilation.BackgroundCompiler(threads) as compiler:
        for key in "aab":
            with pytest.raises(compilation.Compiling) as pause:
                compiler.submit(key, lambda key=key: (started.wait(), key.upper())[1], registered.append)
            pending.append(pause.value.kernel)
        started.wait()
        assert [kernel.result() for kernel in pending] == list("AAB")
        assert [compiler.submit(key, None, registered.append) for key in "ab"] == registered == list("AB")


@needs_triton
def test_cache_keys_do_not_depend_on_the_order_of_launches():
    """The parallel warm-up launches in an order of its own each time."""
    code = """
import sys
from modeling.kernels.triton.experts import grouped_gemm
from modeling.kernels.triton.linear import dequantise, gemm
kernels = [dequantise._dequantise, grouped_gemm._grouped_gemm, gemm._gemm]
print(sorted(kernel.cache_key for kernel in kernels[:: int(sys.argv[1])]))
"""
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    one, other = (subprocess.check_output([sys.executable, "-c", code, way], env=environment) for way in ("1", "-1"))
    assert one == other


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_a_first_call_compiles_and_captures_nothing(family, monkeypatch):
    import triton

    monkeypatch.setattr(warmup, "MIN_PARAMETERS_FOR_WARMUP", 0)
    lm, compiled = modeling.from_config(CONFIGS[family], dtype=torch.bfloat16, max_cache_tokens=16384), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    captures = CudaGraphs.captures
    lm.complete([[1] * 40], max_new_tokens=20, ignore_eos=True, temperature=0.7, top_p=0.9)
    lm.complete([[2 + i] * 50 for i in range(13)], max_new_tokens=20, ignore_eos=True)
    assert CudaGraphs.captures == captures
    use(lm)
    assert not compiled
