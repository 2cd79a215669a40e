"""Our model files inside vLLM, beside its own models, on workloads of `real_use`. Each has a process of its own."""

import sys
from collections.abc import Iterator, Sequence

from benchmarks import vllm_peer
from benchmarks.measure import Figure

TARGETS = {"batch1": 1.15, "batch16": 1.0, "standard": 1.0}
"""How many times the rate of vLLM's own model each workload should reach."""


def run(models: Sequence[str] = ("8b", "0.6b", "qwen3-30b-a3b"), workloads: Sequence[str] = ()) -> Iterator[Figure]:
    if not (version := vllm_peer.installed_version()):
        sys.exit("The suite inside_vllm needs vLLM.")
    for model in models:
        ours, theirs = (vllm_peer.rates(model, workloads or list(TARGETS), files) for files in ("modeling", "auto"))
        for name, rate in ours.items():
            note = f"{rate:,.0f} tok/s; vLLM {version}'s own model {theirs[name]:,.0f}"
            yield Figure(f"{model}, {name}", rate / theirs[name], "times vLLM", target=TARGETS.get(name), note=note)
