"""Workloads of `real_use` beside vLLM, with default options. Each figure is the better of two calls."""

from collections.abc import Iterator, Sequence

import modeling
from benchmarks import vllm_peer
from benchmarks.measure import Figure, ceilings, free_memory
from benchmarks.shapes import MODELS
from benchmarks.suites.real_use import WORKLOADS, call_rate

TARGETS = {
    "8b": {"batch1": 1.25, "batch16": 1.16, "standard": 1.06, "few-shot": 1.85},
    "8b-fp8-kv8": {"offline128": 1.6},
    "0.6b": {"batch1": 2.5, "batch16-nucleus": 2.1, "nano-qwen": 1.14, "many-short": 2.2, "rollouts": 1.65},
    "gpt-oss-20b": {"batch1": 1.61, "batch4": 1.25, "batch16": 1.34, "standard": 1.4},
    "qwen3-30b-a3b": {"batch1": 2.0, "batch16": 1.1, "standard": 1.5},
}
"""How many times vLLM's rate each workload should reach."""


def run(models: Sequence[str] = tuple(TARGETS), workloads: Sequence[str] = ()) -> Iterator[Figure]:
    ceilings()
    version = vllm_peer.installed_version()
    for model in models:
        (shape, options), targets = MODELS[model], TARGETS.get(model, {})
        names = workloads or list(targets) or ["batch1", "standard"]
        with modeling.from_config(shape, **options) as lm:
            ours = {name: max(call_rate(lm, WORKLOADS[name]) for _ in range(2)) for name in names}
        free_memory()
        theirs = vllm_peer.rates(model, names) if version else {}
        for name, rate in ours.items():
            if version:
                note = f"{rate:,.0f} tok/s; vLLM {version} {theirs[name]:,.0f}"
                yield Figure(f"{model}, {name}", rate / theirs[name], "times vLLM", target=targets.get(name), note=note)
            else:
                yield Figure(f"{model}, {name}", rate, "tok/s", note="vLLM is not installed")
