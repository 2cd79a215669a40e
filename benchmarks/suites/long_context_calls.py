"""Whole calls on the `flex` and `eviction` backends, beside `triton` and vLLM's FlexAttention backend."""

from collections.abc import Iterator, Mapping
from typing import Any

import modeling
from benchmarks import vllm_peer
from benchmarks.measure import Figure, ceilings, free_memory
from benchmarks.shapes import LLAMA_8B, QWEN3_06B
from benchmarks.suites.real_use import WORKLOADS, Workload, call_rate

LONG_OUTPUTS = Workload([256] * 128, [4096] * 128)
BUDGET = 512
USUAL = ("batch1", "batch16", "standard")


def evicting(policy: str, **options: int) -> dict[str, Any]:
    return {"attention": "eviction", "attention_options": {"policy": policy, **options}}


def rates(shape: Mapping[str, Any], **options: Any) -> dict[str, float]:
    free_memory()
    with modeling.from_config(shape, **options) as lm:
        return {name: max(call_rate(lm, WORKLOADS[name]) for _ in range(2)) for name in USUAL}


def rate_and_pages(workload: Workload, **options: Any) -> tuple[float, int]:
    """The rate of one call to Qwen3-0.6B's shape, and the most pages that its requests held at a time."""
    free_memory()
    with modeling.from_config(QWEN3_06B, **options) as lm:
        call_rate(lm, Workload([2 * BUDGET] * 2, [2] * 2))  # It compiles the kernels of a compaction.
        cache, held = lm._engine.scheduler.cache, [0]
        free_unneeded_pages = cache.free_unneeded_pages

        def counted(*arguments: Any) -> None:
            held.append(cache.allocator.capacity - cache.available)
            free_unneeded_pages(*arguments)

        cache.free_unneeded_pages = counted
        return call_rate(lm, workload), max(held)


def run() -> Iterator[Figure]:
    ceilings()
    exact, flex = rates(LLAMA_8B), rates(LLAMA_8B, attention="flex")
    for label, found in (("flex", flex), ("snapkv under its budget", rates(LLAMA_8B, **evicting("snapkv")))):
        for name, rate in found.items():
            target = 0.97 if found is not flex else 0.7 if name == "standard" else None
            note = f"{rate:,.0f} tok/s; triton {exact[name]:,.0f}"
            yield Figure(f"8b, {name}, {label}", rate / exact[name], "times triton", target=target, note=note)
    if version := vllm_peer.installed_version():
        free_memory()
        theirs = vllm_peer.in_subprocess(__name__)
        note = f"vLLM {version} on FlexAttention {theirs:,.0f} tok/s"
        yield Figure("8b, standard, flex", flex["standard"] / theirs, "times vLLM", target=1, note=note)

    exact_rate, exact_pages = rate_and_pages(LONG_OUTPUTS)
    for policy in modeling.registry.policies.entries:
        rate, pages = rate_and_pages(LONG_OUTPUTS, **evicting(policy, budget=BUDGET))
        note = f"{rate:,.0f} tok/s in {pages:,} pages; triton {exact_rate:,.0f} in {exact_pages:,}"
        yield Figure(f"0.6b, long outputs, {policy}", rate / exact_rate, "times triton", target=2.5, note=note)


if __name__ == "__main__":
    llm = vllm_peer.load("8b", attention_backend="FLEX_ATTENTION")
    vllm_peer.report(max(vllm_peer.rate(llm, WORKLOADS["standard"]) for _ in range(2)))
