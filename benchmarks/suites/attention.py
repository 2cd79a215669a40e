"""The attention kernels alone, as a graph: 32 query heads on 8 KV heads of 128, in scattered pages of 16."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from benchmarks.measure import BF16, Figure, ceilings, kernel_seconds
from modeling.attention import AttentionSpec, ForwardBatch, LayerState

SPEC = AttentionSpec(heads=32, kv_heads=8, head_dim=128)
PAGE = 16
# Requests, new tokens for each, and their context lengths.
DECODE = ((1, 1, 1024), (1, 1, 32768), (16, 1, 4096), (64, 1, 2048), (256, 1, 1024))
PREFILL = ((16, 1024, 1024), (4, 4096, 4096), (1, 16384, 16384), (16, 128, 4096))


def case(requests: int, new: int, length: int, spec: AttentionSpec = SPEC, page: int = PAGE) -> Callable[[], object]:
    from modeling.attention.backends.triton.dense import Dense

    pages = torch.randperm(requests * length // page, device="cuda").view(requests, -1)
    batch = ForwardBatch.from_block_table(pages, [new] * requests, [length] * requests, page)
    parts = {part.name: torch.randn(pages.numel(), page, *part.shape, **BF16) for part in spec.state()}
    state = LayerState(0, {name: part.to(spec.cache_dtype or part.dtype) for name, part in parts.items()})
    q, backend = torch.randn(requests * new, spec.heads, spec.head_dim, **BF16), Dense()
    backend.prepare([spec], q.device, q.dtype)
    plan = backend.plan(spec, replace(batch, static=batch.decode))  # as the runtime plans them
    return lambda: backend.attend(spec, q, state, plan)


def run() -> Iterator[Figure]:
    gpu = ceilings()
    for requests, new, length in DECODE + PREFILL:
        if new == 1:
            name = f"decode {requests} x {length:,}"
            limit = requests * length * SPEC.kv_heads * SPEC.head_dim * 4 / gpu.copy
        else:
            name = f"prefill {requests} x {new:,}" + (f" over {length:,}" if new < length else "")
            limit = 4 * requests * SPEC.heads * SPEC.head_dim * new * (length - new / 2) / gpu.matmul
        yield Figure(name, kernel_seconds(case(requests, new, length)) * 1e6, "us", limit * 1e6, lower_is_better=True)
