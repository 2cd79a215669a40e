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
from modeling.engine.runner.cuda_graphs import CudaGraphs
from tests.support.families import CONFIGS
from tests.support.setups import TORCH, assert_idle, load, needs_triton
from tests.support.tiny import tokens


def use(lm):
    """Batches, lengths and ways of sampling that the warm-up does not run itself."""
    for count, length, sampling in [(1, 40, {}), (3, 17, {"top_p": 0.9}), (13, 5, {"top_k": 5}), (70, 11, {})]:
        prompts = [[1 + i] * length for i in range(count)]
        lm.complete(prompts, max_new_tokens=3, ignore_eos=True, temperature=0.7 * bool(sampling), **sampling)


@pytest.mark.parametrize("family", ["llama", "qwen3_next", "deepseek_v4"])
def test_its_steps_change_no_result(family, llama, stateful, monkeypatch):
    monkeypatch.setattr(warmup, "TOY_PARAMETERS", 0)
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

    monkeypatch.setattr(warmup, "TOY_PARAMETERS", 0)
    lm, compiled = modeling.from_config(CONFIGS[family], dtype=torch.bfloat16, max_cache_tokens=16384), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda fn, **_: compiled.append(fn.name))
    captures = CudaGraphs.captures
    lm.complete([[1] * 40], max_new_tokens=20, ignore_eos=True, temperature=0.7, top_p=0.9)
    lm.complete([[2 + i] * 50 for i in range(13)], max_new_tokens=20, ignore_eos=True)
    assert CudaGraphs.captures == captures
    use(lm)
    assert not compiled
