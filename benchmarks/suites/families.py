"""Latent attention's decode kernel, and one request on the shapes of two mixtures of experts beside transformers."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import modeling
from benchmarks.measure import BF16, Figure, ceilings, free_memory, kernel_seconds, random_tokens, wall_seconds
from benchmarks.roofline import Roofline
from benchmarks.shapes import QWEN3_30B_A3B
from benchmarks.suites.real_use import WORKLOADS, measure
from modeling.attention import ForwardBatch, RotarySpec
from modeling.attention.specs.latent import LatentSpec

REQUESTS, LENGTH, PAGE = 64, 4096, 16
PROMPT, PEER_OUTPUT = 128, 32

_COMMON = {"dtype": "bfloat16", "hidden_size": 2048, "max_position_embeddings": 32768}
MODELS: dict[str, Mapping[str, Any]] = {
    "Qwen3-30B-A3B": QWEN3_30B_A3B,
    "DeepSeek-V2-Lite": _COMMON
    | {"model_type": "deepseek_v2", "vocab_size": 102400, "num_hidden_layers": 27}
    | {"num_attention_heads": 16, "q_lora_rank": None, "intermediate_size": 10944, "first_k_dense_replace": 1}
    | {"n_routed_experts": 64, "n_shared_experts": 2, "num_experts_per_tok": 6, "moe_intermediate_size": 1408},
}


def latent_case(heads: int) -> Callable[[], object]:
    from modeling.attention.backends.triton.latent import Latent

    spec, backend = LatentSpec(heads, 512, 128, 128, RotarySpec((1.0,) * 32), 0.07), Latent()
    pages = torch.randperm(REQUESTS * LENGTH // PAGE, device="cuda").view(REQUESTS, -1)
    batch = replace(ForwardBatch.from_block_table(pages, [1] * REQUESTS, [LENGTH] * REQUESTS, PAGE), static=True)
    latents = torch.randn(pages.numel(), PAGE, 576, **BF16)
    q, q_rope = (torch.randn(REQUESTS, heads, size, **BF16) for size in (512, 64))
    backend.prepare([spec], q.device, q.dtype)
    plan = backend.plan(spec, batch).absorbed
    return lambda: backend.attend(spec, q, q_rope, latents, plan)


def latent_decode() -> Iterator[Figure]:
    gpu = ceilings()
    for heads in (16, 128):
        limit = REQUESTS * LENGTH * max(2 * 576 / gpu.copy, 2 * heads * (576 + 512) / gpu.matmul)
        name = f"latent decode {REQUESTS} x {LENGTH:,}, {heads} heads"
        yield Figure(name, kernel_seconds(latent_case(heads)) * 1e6, "us", limit * 1e6, lower_is_better=True)


def peer(config: Mapping[str, Any]) -> float:
    """The rate of transformers' `generate` with its default settings, between the first new token and the last."""
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), dtype=torch.bfloat16).eval()
    ids = torch.tensor([random_tokens(PROMPT, config["vocab_size"])], device="cuda")

    def seconds(count: int) -> float:
        return wall_seconds(lambda: model.generate(ids, max_new_tokens=count, min_new_tokens=count, do_sample=False))

    # cuDNN's attention plans again for each new length, which would slow transformers down.
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        seconds(3)
        return PEER_OUTPUT / (seconds(PEER_OUTPUT + 1) - seconds(1))


def run() -> Iterator[Figure]:
    yield from latent_decode()
    for name, config in MODELS.items():
        free_memory()
        with modeling.from_config(config, device="cuda", max_cache_tokens=8192) as lm:
            figure = measure(lm, f"{name}, batch1", WORKLOADS["batch1"], Roofline(lm.model, ceilings()))
        del lm
        yield figure
        free_memory()
        yield Figure(f"{name}, batch1, transformers", peer(config), "tok/s", figure.limit)
