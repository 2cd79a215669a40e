"""With deterministic=True, nothing around a request changes a bit of its result."""

import random

import numpy as np
import pytest
import torch

import modeling
from modeling import ModelingError
from tests.support import stateful
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_agrees, assert_close
from tests.support.families import CONFIGS, make
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, TORCH, load
from tests.support.tiny import LLAMA, tokens

SAMPLING = {"temperature": 0.9, "top_p": 0.9, "seed": 7, "logprobs": True, "ignore_eos": True}
WIDE = LLAMA | {"hidden_size": 1024, "intermediate_size": 2824, "num_attention_heads": 8, "vocab_size": 5003}
ODD = LLAMA | {"hidden_size": 216, "intermediate_size": 1003, "num_attention_heads": 6, "vocab_size": 40001}


def results(start, length=37, steps=8, rounds=2, adapter=None):
    """One prompt's samples, alone and among others, in chunks of several sizes, cold and cached; then their scores."""
    prompt, draws, found = tokens(length, 1), random.Random(0), set()
    for chunk in (8192, 16, 3):
        with start(chunk_tokens=chunk) as lm:
            for turn in range(rounds):
                others = [tokens(draws.randint(1, length), draws.randrange(99)) for _ in range(turn * 3 + (chunk < 99))]
                prompts = [*others, prompt[:-2], prompt] if others else [prompt]
                draws.shuffle(prompts)
                chosen = [adapter if sent is prompt else draws.choice([adapter, None]) for sent in prompts]
                out = lm.complete(prompts, max_new_tokens=steps, adapter=chosen, **SAMPLING)[prompts.index(prompt)]
                found.add((tuple(out.token_ids), tuple(out.logprobs)))
            pairs = [(prompt, out.token_ids), *((other, [5, 6]) for other in others)]
            found.add((tuple(out.token_ids), tuple(lm.score(pairs, adapter=adapter)[0].token_logprobs)))
    return found


@pytest.mark.parametrize("setup", [TORCH, GPU_BFLOAT16])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "deepseek_v3", "minicpm5_moe"])
def test_one_result_whatever_the_batch_chunks_or_cache(family, setup, tmp_path):
    tiny = make(family, tmp_path)
    assert len(results(lambda **options: load(tiny.folder, setup, deterministic=True, **options))) == 1


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_result_is_still_right(family, setup, tmp_path):
    assert_agrees(make(family, tmp_path), setup, deterministic=True)


def test_without_the_option_these_checks_do_see_differences(llama):
    assert len(results(lambda **options: load(llama.folder, **options))) > 1


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_odd_sizes_on_several_threads(dtype):
    threads, settings = torch.get_num_threads(), {"device": "cpu", "dtype": dtype, "max_cache_tokens": 2048}
    torch.set_num_threads(3)
    try:
        assert len(results(lambda **more: modeling.from_config(ODD, deterministic=True, **settings, **more), 70)) == 1
    finally:
        torch.set_num_threads(threads)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (WIDE, {}),
        (WIDE, {"dtype": "float16"}),
        (WIDE | {"model_type": "mistral", "sliding_window": 100, "head_dim": 64}, {}),
        (WIDE, {"quantize": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
        (WIDE | {"model_type": "mixtral", "intermediate_size": 512}, {"quantize": "int4"}),
        (CONFIGS["deepseek_v3"] | {"hidden_size": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 64}, {}),
    ],
    ids=["bfloat16", "float16", "window", "fp8", "experts", "latent"],
)
def test_one_result_at_sizes_that_take_the_fast_kernels(config, options):
    settings = {"device": "cuda", "dtype": "bfloat16", "max_cache_tokens": 8192, "deterministic": True} | options
    assert len(results(lambda **more: modeling.from_config(config, **settings, **more), 300, 24)) == 1


def product_in_order(a, b, dtype):
    """Alike for all rows, as on a GPU. The interpreter calls numpy's BLAS, which may round a row by its place."""
    return sum(a[..., :, k, None].astype(dtype) * b[..., None, k, :].astype(dtype) for k in range(a.shape[-1]))


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v3"])
def test_the_triton_kernels_in_the_interpreter(family, setup, tmp_path, monkeypatch):
    monkeypatch.setattr(np, "matmul", product_in_order)
    tiny, prompt = make(family, tmp_path), tokens(11, 1)
    with load(tiny.folder, setup, deterministic=True, prefix_cache=False) as lm:
        out = lm.complete([prompt, [5]], max_new_tokens=2, logprobs=True, ignore_eos=True)[0]
        assert lm.score([(prompt, out.token_ids)])[0].token_logprobs == out.logprobs
    assert_close(torch.tensor(out.logprobs), tiny.logprobs(prompt, out.token_ids))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_adapters_are_right_and_repeat(setup, llama, tmp_path):
    adapted = save_adapter(llama.folder, tmp_path, use_dora=True, target_modules=["q_proj", "up_proj", "embed_tokens"])

    def start(**options):
        return load(tmp_path, setup, deterministic=True, **options)

    ((ids, logprobs),) = results(start, adapter="default")
    assert_close(torch.tensor(logprobs), adapted.logprobs(tokens(37, 1), ids))


@pytest.mark.parametrize(
    ("family", "kind"), [("qwen3_next", "recurrent"), ("deepseek_v32", "indexed"), ("deepseek_v4", "compressed")]
)
def test_other_kinds_of_layer_are_refused_by_name(family, kind):
    with pytest.raises(ModelingError, match=f"deterministic=True .* '{kind}'"):
        modeling.from_config({"model_type": family, **stateful.CONFIGS[family]}, device="cpu", deterministic=True)


@pytest.mark.parametrize("option", [{"deterministic": True}, {"kv_cache_dtype": "fp8_e4m3"}])
def test_a_backend_that_does_not_honour_an_option_is_refused(option, llama):
    with pytest.raises(ModelingError, match=f"flat_paged refuses: it does not implement {next(iter(option))}"):
        load(llama.folder, attention="flat_paged", **option)
