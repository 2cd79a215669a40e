"""Our model files inside vLLM on a GPU: in bfloat16, with its CUDA graphs and its default attention backend."""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import try_to_load_from_cache

from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, like_llama, make_without_choice
from tests.support.hosts import SMOL
from tests.support.quantised import quantise
from tests.support.stateful import save_stateful
from tests.support.tiny import load_oracle, save_tiny, tokens

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="needs vLLM")]
LONG = tokens(300, seed=0)
BATCHES = [
    [LONG],
    [LONG[:280], LONG[:1], *(tokens(length, length) for length in (200, 30, 9))],
    [tokens(2 + seed % 5, seed) for seed in range(70)],
]
"""Chunked prefill; a cache hit in a padded batch; many requests."""
FAMILIES = ["llama", "gemma3_text", "qwen3_moe", "gpt_oss"]
CASES = [*FAMILIES, "deepseek_v3", "qwen3_5_text", "published", "awq", "lora", "vllm_lora"]
CASES += ["reload", "uncapturable", "breakable", "named_backend"]


def prepare(case, folder):
    """The model that vLLM is given, its options, and the plain checkpoint that transformers runs."""
    if case in FAMILIES:
        return make_without_choice(case, folder).folder, {}, folder
    if case == "named_backend":  # It attends in decode steps too, and writes the KV cache itself.
        return make_without_choice("qwen3_moe", folder).folder, {"attention_backend": "FLASH_ATTN"}, folder
    if case == "deepseek_v3":  # vLLM's MLA takes only the published sizes. Every token takes every expert.
        sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        return (
            save_tiny(folder, CONFIGS[case] | sizes | {"num_experts_per_tok": 12, "topk_group": 4}).folder,
            {},
            folder,
        )
    if case == "qwen3_5_text":
        return save_stateful(folder, case).folder, {}, folder
    if case == "uncapturable":
        config = like_llama("jetmoe", kv_channels=16, num_local_experts=2, num_experts_per_tok=2)
        return save_tiny(folder, config).folder, {}, folder
    if case == "published":
        name = os.environ.get("MODELING_TEST_CHECKPOINT", SMOL)
        if not (os.path.isdir(name) or isinstance(try_to_load_from_cache(name, "config.json"), str)):
            pytest.skip(f"{name} is not in the cache. Set MODELING_TEST_CHECKPOINT to a folder.")
        return name, {}, name
    llama = save_tiny(folder / "llama", CONFIGS["llama"])
    if case == "awq":
        packed, plain = quantise(llama, case, folder)
        return packed, {}, plain.folder
    if case in ("lora", "vllm_lora"):
        from tests.support.adapters import save_adapter

        adapter = save_adapter(llama.folder, folder / "adapter")
        adapter.oracle.merge_and_unload().save_pretrained(folder / "merged")
        served = (adapter.folder, {}) if case == "lora" else (llama.folder, {"lora": adapter.folder})
        return *served, folder / "merged"
    if case == "reload":
        other = save_tiny(folder / "other", CONFIGS["llama"], seed=1)
        return llama.folder, {"reload": other.folder}, other.folder
    return llama.folder, {}, llama.folder


def variables(case):
    return {"VLLM_USE_BREAKABLE_CUDAGRAPH": "1"} if case == "breakable" else {}


@torch.no_grad()
def logprobs_by_batch(found, plain):
    """For each batch: vLLM's top log-probabilities, and transformers' of those tokens in float32 and in bfloat16."""
    oracles = [load_oracle(plain, dtype).cuda() for dtype in (torch.float32, torch.bfloat16)]
    for prompts, outputs in zip(BATCHES, found["batches"], strict=True):
        columns = [], [], []
        for prompt, (generated, top) in zip(prompts, outputs, strict=True):
            steps, ids, values = zip(*((step, *pair) for step, pairs in enumerate(top) for pair in pairs), strict=True)
            columns[0].append(torch.tensor(values))
            for column, oracle in zip(columns[1:], oracles, strict=True):
                logits = oracle(torch.tensor([prompt + generated]).cuda(), use_cache=False).logits[0, len(prompt) - 1 :]
                column.append(logits.float().log_softmax(-1)[list(steps), list(ids)].cpu())
        yield tuple(map(torch.cat, columns))


def check(case, found, by_batch):
    graphs = {"uncapturable": "NONE", "breakable": "FULL_AND_PIECEWISE"}.get(case, "FULL_DECODE_ONLY")
    assert (found["cuda_graphs"], found["cached"] > 0) == (graphs, True)
    for ours, exact, rival in by_batch:
        assert_close(ours, exact, rival)


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_close_to_float32_as_transformers_is(case, tmp_path):
    (folder, options, plain), job, result = prepare(case, tmp_path / case), tmp_path / "job", tmp_path / "result"
    job.write_text(json.dumps([folder, BATCHES, options], default=str))
    script = Path(__file__).with_name("vllm_on_gpu.py")
    subprocess.run([sys.executable, script, job, result], env=os.environ | variables(case), check=True, timeout=900)
    found = json.loads(result.read_text())
    check(case, found, logprobs_by_batch(found, plain))
