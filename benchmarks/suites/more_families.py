"""Gemma 4, LFM2, LFM3 and Nemotron-H against their limits, and the fallback against the native Llama."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import modeling
from benchmarks.measure import Figure, ceilings, free_memory
from benchmarks.roofline import Roofline
from benchmarks.shapes import LLAMA_1B, LLAMA_8B
from benchmarks.suites.real_use import WORKLOADS, measure

SHARE = 0.75
FALLBACK = {"batch1": 0.7, "standard": 0.85}
"""By workload: the share of the native rate that we aim for."""

_COMMON = {"dtype": "bfloat16", "max_position_embeddings": 8192}
FAMILIES: dict[str, Mapping[str, Any]] = {
    "Gemma 4 E4B": _COMMON
    | {"model_type": "gemma4_text", "hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 42}
    | {"num_key_value_heads": 2, "num_kv_shared_layers": 18, "final_logit_softcapping": 30.0},
    "LFM2-2.6B": _COMMON
    | {"model_type": "lfm2", "hidden_size": 2048, "intermediate_size": 10752, "num_hidden_layers": 30}
    | {"block_auto_adjust_ff_dim": False, "full_attn_idxs": [2, 5, 9, 13, 17, 21, 24, 27]},
    "LFM3-1.7B": _COMMON | {"model_type": "lfm3"},
    "Nemotron-H-8B": _COMMON
    | {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
}
LLAMAS = {"Llama 8B": LLAMA_8B, "Llama 1B": LLAMA_1B}


def against_the_limit(lm: modeling.LanguageModel, name: str) -> Iterator[Figure]:
    for workload in FALLBACK:
        figure = measure(lm, f"{name}, {workload}", WORKLOADS[workload], Roofline(lm.model, ceilings()))
        yield replace(figure, target=figure.limit and SHARE * figure.limit)


def against_native(name: str, shape: Mapping[str, Any]) -> Iterator[Figure]:
    """The native rate stands as the limit."""
    free_memory()
    with modeling.from_config(shape) as lm:
        limit = Roofline(lm.model, ceilings())
        native = {workload: measure(lm, name, WORKLOADS[workload], limit).value for workload in FALLBACK}
    del lm
    free_memory()
    with modeling.from_config(shape, implementation="transformers") as lm:
        for workload, share in FALLBACK.items():
            figure = measure(lm, f"{name} by the fallback, {workload}", WORKLOADS[workload], limit)
            yield replace(figure, limit=native[workload], target=share * native[workload])


def run() -> Iterator[Figure]:
    for name, shape in FAMILIES.items():
        free_memory()
        with modeling.from_config(shape, memory_fraction=0.8) as lm:
            yield from against_the_limit(lm, name)
        del lm
    for name, shape in LLAMAS.items():
        yield from against_native(name, shape)
