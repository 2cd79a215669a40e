"""Recurrent, indexed and compressed layers beside transformers: one request of 32,768 tokens, random bfloat16 weights.

Widths are the published ones, which are the defaults of transformers' configs. Layers and experts are cut to fit.
"""

from collections.abc import Iterator, Mapping
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

import modeling
from benchmarks.measure import Figure, ceilings, random_tokens, wall_seconds

CONTEXT, STEPS, PEER_STEPS = 32768, 256, 16
GAINS = {"prefill": 2, "decode": 5}
"""The targets, as multiples of transformers' rate."""
_LONG = {"max_position_embeddings": 262144}
_V32 = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "n_routed_experts": 16}
_V4 = {"num_hidden_layers": 8, "compress_ratios": [0, 0, *[4, 128] * 3], "n_routed_experts": 16}
# Each with the tokens that transformers takes at a time: it holds the indexer's scores for every head at once.
SHAPES = {
    "Qwen3.5-9B": ({"model_type": "qwen3_5_text", **_LONG}, CONTEXT),
    "Qwen3-Next": ({"model_type": "qwen3_next", "num_hidden_layers": 8, "num_experts": 64, **_LONG}, CONTEXT),
    "DeepSeek-V3.2": ({"model_type": "deepseek_v32", **_V32}, 1024),
    "DeepSeek-V4": ({"model_type": "deepseek_v4", **_V4}, 1024),
}
KDA = {"model_type": "kimi_linear", "num_hidden_layers": 4, "layer_types": ["linear_attention"] * 4, **_LONG}
KDA |= {"mlp_layer_types": ["dense"] * 4}


def spread_hash_routes(model: nn.Module) -> None:
    """A table of zeros would send every token to one expert."""
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            merit = torch.rand(len(table), model.config.n_routed_experts, device=table.device)
            table.copy_(merit.topk(table.shape[1]).indices)


def measure(lm: modeling.LanguageModel) -> tuple[float, float]:
    """Tokens a second in prefill and decode. The decoding call resumes from the cache, and that is in its time."""
    for steps in (4, STEPS):
        prompt = random_tokens(CONTEXT, lm.model.vocab_size)
        prefill = wall_seconds(lambda: lm.complete([prompt], max_new_tokens=1))  # noqa: B023
        decode = wall_seconds(lambda: lm.complete([[*prompt, 10]], max_new_tokens=steps, ignore_eos=True))  # noqa: B023
    return CONTEXT / prefill, STEPS / decode


@torch.no_grad()
def measure_transformers(shape: Mapping[str, Any], chunk: int, device: str = "cuda") -> tuple[float, float]:
    """With its default attention and experts, and without cuDNN's attention, which plans again for each length."""
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

    with torch.device(device):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape), dtype=torch.bfloat16).eval()
    spread_hash_routes(model)

    def feed(count: int, size: int) -> None:
        for ids in torch.tensor([random_tokens(count, model.config.vocab_size)], device=device).split(size, 1):
            model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)

    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        for length in (CONTEXT // 8, CONTEXT):
            cache = DynamicCache(config=model.config)
            prefill = wall_seconds(lambda: feed(length, chunk))  # noqa: B023
            feed(4, 1)
        return CONTEXT / prefill, PEER_STEPS / wall_seconds(lambda: feed(PEER_STEPS, 1))


def measure_modeling(shape: Mapping[str, Any]) -> tuple[float, float]:
    with modeling.from_config(shape, dtype="bfloat16", max_cache_tokens=2 * CONTEXT) as lm:
        spread_hash_routes(lm.model)
        return measure(lm)


def compare(name: str) -> Iterator[Figure]:
    shape, chunk = SHAPES[name]
    results = zip(GAINS.items(), measure_modeling(shape), measure_transformers(shape, chunk), strict=True)
    for (phase, gain), rate, peer in results:
        note = f"transformers {peer:,.1f}: {rate / peer:.1f} times"
        yield Figure(f"{phase} at 32K, {name}", rate, "tok/s", target=gain * peer, note=note)


def kda_prefill() -> Iterator[Figure]:
    """Kimi Linear's widths in four KDA layers, in blocks and token by token."""
    from modeling.kernels.triton.recurrent import conv, delta_rule

    def by_token(qkv: Any, gates: Any, state: Any, out: Any, _: Any, requests: Any, rows: Any, heads: Any) -> None:
        delta_rule.token_scan(qkv, gates, state, out, conv.Walk(requests, rows), heads)

    with modeling.from_config(KDA, dtype="bfloat16", max_cache_tokens=2 * CONTEXT) as lm:
        rate = measure(lm)[0]
        with patch.object(delta_rule, "chunked_scan", by_token):
            before = measure(lm)[0]
    yield Figure("prefill at 32K, KDA", rate, "tok/s", note=f"token by token {before:,.0f}: {rate / before:.1f} times")


def run() -> Iterator[Figure]:
    ceilings()
    for name in SHAPES:
        yield from compare(name)
    yield from kda_prefill()
