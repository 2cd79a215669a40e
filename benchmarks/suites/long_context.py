"""One attention layer of an 8B model at 128K, sparse against our dense kernels, the cache write included.

Keys and queries are random and every step has new queries, which is the worst case for caches and for the bank.
"""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from benchmarks.measure import BF16, Figure, wall_seconds
from modeling import registry
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState
from modeling.attention.backends.double_sparsity.channels import key
from modeling.cache import Pool
from modeling.cache.layout import Layout

SPEC = AttentionSpec(heads=32, kv_heads=8, head_dim=128)
LENGTH, PAGE, CHUNK = 1 << 17, 64, 8192
STEPS = 64
"""A whole cycle of HiP's refreshes."""


class Layer:
    """A backend over `requests` sequences of LENGTH random tokens, in scattered pages."""

    def __init__(self, requests: int, name: str, **options: Any) -> None:
        self.backend, self.requests, device = registry.make_backend(name, options), requests, torch.device("cuda")
        assert not self.backend.unsupported(SPEC, device, torch.bfloat16)
        self.backend.prepare([SPEC], device, torch.bfloat16)
        self.table = torch.randperm(requests * LENGTH // PAGE, device=device).view(requests, -1)
        layout = Layout(self.backend.state(SPEC), torch.bfloat16, PAGE, self.table.numel(), requests=requests)
        parts = {p.name: Pool().allocate(p, layout.shape(p), p.dtype or layout.dtype, device) for p in layout.parts}
        for part in parts.keys() & {"keys", "values", "labels"}:
            parts[part].copy_(torch.randn(parts[part].shape, **BF16))
        if "bank_table" in parts:
            parts["bank_table"].fill_(-1)
        self.state = LayerState(0, parts)

    def batch(self, new: int, length: int, prompt: int) -> ForwardBatch:
        batch = ForwardBatch.from_block_table(self.table, [new] * self.requests, [length] * self.requests, PAGE)
        return replace(batch, prompt_lens_host=np.full(self.requests, prompt), static=batch.decode)

    def inputs(self, new: int) -> AttentionInputs:
        heads = (SPEC.heads, SPEC.kv_heads, SPEC.kv_heads)
        return AttentionInputs(*(torch.randn(self.requests * new, count, SPEC.head_dim, **BF16) for count in heads))

    def decode_seconds(self, steps: int = STEPS) -> float:
        """The mean over the last `steps` tokens, each a replay of one graph after the L2 cache was emptied."""
        prompt, inputs, graph = LENGTH - steps, self.inputs(1), torch.cuda.CUDAGraph()
        plan = self.backend.plan(SPEC, self.batch(1, prompt + 1, prompt))
        self.backend.run(SPEC, inputs, self.state, plan)
        with torch.cuda.graph(graph):
            self.backend.run(SPEC, inputs, self.state, plan)
        graph.replay()
        if "bank_counts" in self.state.parts:
            self.state["bank_counts"][1:] = 0
        flushed, times = torch.empty(1 << 30, dtype=torch.int8, device="cuda"), []
        for length in range(prompt + 1, LENGTH + 1):
            self.backend.plan(SPEC, self.batch(1, length, prompt), into=plan)
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            inputs.q.normal_()
            flushed.zero_()
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.mean(times)

    def prefill_seconds(self) -> float:
        """In chunks, as the runtime computes a prompt."""
        inputs, ends = self.inputs(CHUNK), range(CHUNK, LENGTH + 1, CHUNK)
        plans = [self.backend.plan(SPEC, self.batch(CHUNK, end, LENGTH)) for end in ends]

        def work() -> None:
            for plan in plans:
                inputs.k.normal_()
                self.backend.run(SPEC, inputs, self.state, plan)

        return min(wall_seconds(work) for _ in range(3))


def sparsity_options(channels: int = 8, shared: bool = True) -> dict[str, Any]:
    orders = {key(0, "qk"): torch.rand(SPEC.heads, SPEC.head_dim).argsort(1).tolist()}
    return {"channels": orders, "heavy_channels": channels, "heavy_tokens": LENGTH // 16, "share_tokens": shared}


def _decode(name: str, seconds: float, dense: float, times: int | None = None) -> Figure:
    target, note = times and dense * 1e6 / times, f"{dense / seconds:.1f} times as fast as dense"
    return Figure(name, seconds * 1e6, "us", target=target, lower_is_better=True, note=note)


def run() -> Iterator[Figure]:
    dense = min(Layer(8, "triton").decode_seconds() for _ in range(3))  # A GPU that has just worked hard is slower.
    yield Figure("decode 8 x 128K, dense", dense * 1e6, "us")
    yield _decode("decode, hip_attention", Layer(8, "hip_attention").decode_seconds(), dense, 10)
    for channels, shared in ((8, True), (16, True), (32, True), (8, False), (32, False)):
        seconds = Layer(8, "double_sparsity", **sparsity_options(channels, shared)).decode_seconds(16)
        name = f"decode, double_sparsity, {channels} channels{', shared' * shared}"
        yield _decode(name, seconds, dense, 4 if channels == 8 else None)
    seconds = Layer(8, "double_sparsity", **sparsity_options(32), label_dtype="fp8_e4m3").decode_seconds(16)
    yield _decode("decode, double_sparsity, 32 FP8 channels, shared", seconds, dense)

    dense, seconds = (Layer(1, name).prefill_seconds() for name in ("triton", "hip_attention"))
    yield Figure("prefill 128K, dense", dense * 1e3, "ms")
    note = f"{dense / seconds:.1f} times as fast as dense"
    yield Figure("prefill, hip_attention", seconds * 1e3, "ms", target=dense * 1e3 / 2, lower_is_better=True, note=note)

    dense = Layer(1, "triton").decode_seconds(16)
    yield Figure("decode 1 x 128K, dense", dense * 1e6, "us")
    yield _decode("decode, hip_attention", Layer(1, "hip_attention").decode_seconds(), dense)
    layer = Layer(1, "hip_attention", offload=LENGTH // 4)
    seconds = layer.decode_seconds(4 * STEPS)
    _, attended, hits = layer.state["bank_counts"].tolist()
    yield Figure("decode, offloaded with a bank of 32K", seconds * 1e6, "us", note=f"hit rate {hits / attended:.1%}")
    yield Figure("prefill, offloaded", layer.prefill_seconds() * 1e3, "ms")
