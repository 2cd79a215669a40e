"""Dense attention (MHA and GQA) on the CPU's kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, segment_indices
from modeling.attention import AttentionInputs, AttentionSpec, Backend, Capture, ForwardBatch, LayerState
from modeling.attention.backends import longrope
from modeling.attention.backends.reference.dense import plan_rope
from modeling.attention.plan import Plan, copied, matched, rebound
from modeling.attention.specs.dense import UnnormedInputs
from modeling.errors import ModelingError
from modeling.kernels.cpu import softmax_attention as kernels
from modeling.kernels.cpu.compiler import host_target, threads_for, workspace
from modeling.kernels.cpu.language import LANES
from modeling.kernels.cpu.operands import with_unit_stride
from modeling.kernels.cpu.pages import rotate_and_store
from modeling.kernels.cpu.weights import word_dtype
from modeling.kernels.reference.rotary import CosSin, apply_rope

DECODE_ROWS = 8
"""A request with fewer pairs of a token and a query head for each KV head would leave most lanes of a tile empty."""
_NO_ROPE, _NO_QK_NORM = (0,) * 5, (0, 0, 0, 0.0)


class DensePlan(Plan):
    tables: Tensor = copied()
    """The kernels' `Tables`."""
    arrays: tuple[Any, ...] = rebound()
    """What lies at the addresses in `tables`."""
    cos: Tensor | None = copied()
    sin: Tensor | None = copied()
    queries: Tensor = copied()
    """Each layer's queries after RoPE, in float32."""
    decodes: bool = matched()
    prefills: bool = matched()
    threads: int = rebound()


def _table(*columns: Array) -> Array:
    return np.stack(columns, 1, dtype=np.int64)


def _splits(tokens: Array, firsts: Array, counts: Array, threads: int) -> tuple[Array, Array]:
    """The tables of the decode kernel: each token's keys, cut so that all threads get about as many."""
    share = ceil_div(int(counts.sum()), threads * LANES) * LANES
    splits = ceil_div(counts, min(max(share, LANES), kernels.SPLIT_KEYS))
    sizes = ceil_div(counts, splits * LANES) * LANES
    token, index = segment_indices(splits)
    skipped = index * sizes[token]
    split_table = _table(tokens[token], firsts[token] + skipped, np.minimum(counts[token] - skipped, sizes[token]))
    return split_table, _table(tokens, splits.cumsum() - splits, splits)


def _tiles(first_tokens: Array, rows: Array) -> Array:
    """The table of the prefill kernel, for requests with so many rows."""
    request, index = segment_indices(ceil_div(rows, kernels.QUERY_ROWS))
    first_rows = index * kernels.QUERY_ROWS
    return _table(first_tokens[request], first_rows, np.minimum(first_rows + kernels.QUERY_ROWS, rows[request]) - 1)


def _heads(x: Tensor) -> tuple[int, ...]:
    (_, count, size), (token_stride, head_stride, _) = x.shape, x.stride()
    return x.data_ptr(), count, size, token_stride, head_stride


def _caches(state: LayerState) -> tuple[torch.dtype, tuple[int, ...]]:
    """The dtype of the KV cache, and its keys and values as the kernels' `Cache`."""
    keys, values = state["keys"], state["values"]
    if keys.dtype is not values.dtype:
        raise ModelingError(f"The cpu backend needs keys and values in one dtype, not {keys.dtype} and {values.dtype}.")
    fields = (
        keys.data_ptr(),
        *keys.shape[1:],
        *keys.stride()[:3],
        values.data_ptr(),
        *values.shape[1:],
        *values.stride()[:3],
    )
    return keys.dtype, fields


class Dense(Backend[AttentionSpec]):
    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return [f"its heads' sizes are multiples of {LANES}"] * bool(spec.head_dim % LANES or spec.value_dim % LANES)

    def unsupported_images(self, spec: AttentionSpec) -> list[str]:
        return []

    def context_length(self, spec: AttentionSpec, trained: int) -> int:
        return longrope.context_length(spec, trained)

    def capture(self, spec: AttentionSpec) -> Capture:
        return Capture.DECODE

    def fuses_qk_norm(self, spec: AttentionSpec) -> bool:
        return True

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, q_lens = batch.table_for(spec.lifetime), batch.q_lens_host
        requests, offsets = segment_indices(q_lens)
        positions = (batch.kv_lens_host - q_lens)[requests] + offsets
        firsts = table.first_keys(requests, positions, spec.window)
        lasts = batch.last_visible() if spec.bidirectional else positions
        tokens, counts = _table(table.starts_host[requests], positions, firsts, lasts), lasts + 1 - firsts
        work_per_key = spec.heads * spec.head_dim * 2
        sharers = threads_for(int(counts.sum()) * work_per_key)  # A graph cuts keys as an eager step does.
        threads = threads_for(len(positions) * kernels.SPLIT_KEYS * work_per_key) if batch.static else sharers
        rows = q_lens * (spec.heads // spec.kv_heads)
        tiled = (q_lens > 1) & (rows >= DECODE_ROWS)
        single = np.flatnonzero(~tiled[requests])
        splits, merges = _splits(single, firsts[single], counts[single], sharers)
        tiles = _tiles(cumsum_from_zero(q_lens)[:-1][tiled], rows[tiled]) if tiled.any() else splits[:0]

        rope = plan_rope(spec.rotary, batch, self)
        pages, slots = table.pages.int().contiguous(), table.slots.int().contiguous()
        partials = np.empty(kernels.partials_size(len(splits), spec.heads, spec.value_dim), np.float32)
        tables = (
            *(tokens.ctypes.data, pages.data_ptr(), slots.data_ptr(), splits.ctypes.data, len(splits)),
            *(merges.ctypes.data, len(merges), partials.ctypes.data, tiles.ctypes.data, len(tiles)),
        )
        shape = len(positions), spec.heads, spec.head_dim
        return DensePlan(
            tables=torch.from_numpy(np.array(tables, np.int64)),
            arrays=(tokens, pages, slots, splits, merges, partials, tiles),
            cos=rope.cos if rope else None,
            sin=rope.sin if rope else None,
            queries=into.queries if into else pages.new_empty(shape, dtype=torch.float32),
            decodes=len(splits) > 0,
            prefills=len(tiles) > 0,
            threads=threads,
        ).place(batch.device, into)

    def run(
        self, spec: AttentionSpec, inputs: AttentionInputs | UnnormedInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        cache = _caches(state)
        self._store(spec, inputs, *cache, plan)
        return self._attend(spec, inputs.q, *cache, plan, inputs.sinks)

    def store(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> Tensor:
        """Write the rotated keys and the values to the KV cache. Returns the rotated queries."""
        self._store(spec, inputs, *_caches(state), plan)
        return plan.queries.to(inputs.q.dtype)

    def _store(
        self,
        spec: AttentionSpec,
        inputs: AttentionInputs | UnnormedInputs,
        cache_dtype: torch.dtype,
        caches: tuple[int, ...],
        plan: DensePlan,
    ) -> None:
        dtype = inputs.q.dtype
        q, k, v = (with_unit_stride(x, dtype) for x in inputs[:3])
        if (tokens := q.shape[0]) != plan.queries.shape[0]:
            raise ModelingError(f"The batch has {len(plan.queries)} tokens, but the layer was given {tokens}.")
        qk_norm, rope = _NO_QK_NORM, _NO_ROPE
        if isinstance(inputs, UnnormedInputs):
            weights = [with_unit_stride(weight, dtype) for weight in inputs.norm[:2]]
            qk_norm = 1, weights[0].data_ptr(), weights[1].data_ptr(), inputs.norm.eps
        if spec.rotary and plan.cos is not None and plan.sin is not None:
            rope = plan.cos.data_ptr(), plan.sin.data_ptr(), spec.rotary.width, spec.rotary.adjacent, spec.rotary.offset
        threads = threads_for(8 * q.numel()) if tokens > 1 else 1
        rotate_and_store(dtype, cache_dtype)(
            *(threads, tokens, *_heads(q), *_heads(k), *_heads(v), *qk_norm, *rope, plan.tables.data_ptr(), *caches),
            *(plan.queries.data_ptr(), workspace(4 * threads * spec.head_dim)),
        )

    def rotate(self, spec: AttentionSpec, q: Tensor, plan: DensePlan) -> Tensor:
        if spec.rotary is None or plan.cos is None or plan.sin is None:
            return q
        return apply_rope(q, CosSin(plan.cos, plan.sin, spec.rotary.adjacent, spec.rotary.offset))

    def attend(self, spec: AttentionSpec, q: Tensor, state: LayerState, plan: DensePlan) -> Tensor:
        """Attention of rotated queries over keys that are already stored."""
        plan.queries.copy_(q)
        return self._attend(spec, q, *_caches(state), plan, None)

    def _attend(
        self,
        spec: AttentionSpec,
        like: Tensor,
        cache_dtype: torch.dtype,
        caches: tuple[int, ...],
        plan: DensePlan,
        sinks: Tensor | None,
    ) -> Tensor:
        out = like.new_empty((like.shape[0], spec.heads, spec.value_dim))
        sinks = None if sinks is None else with_unit_stride(sinks, torch.float32)
        alibi = self.constant(spec.alibi, like.device).data_ptr() if spec.alibi else 0
        arguments = (
            *(
                plan.threads,
                plan.tables.data_ptr(),
                plan.queries.data_ptr(),
                spec.heads,
                spec.scale,
                spec.soft_cap or 0,
            ),
            *(alibi, 0 if sinks is None else sinks.data_ptr(), *caches, out.data_ptr()),
            workspace(kernels.workspace_size(spec.heads, spec.head_dim, spec.value_dim, plan.threads)),
        )
        paired = out.dtype is cache_dtype and spec.head_dim % (2 * LANES) == 0
        dtypes = out.dtype, cache_dtype, word_dtype(cache_dtype, host_target()) if paired else torch.float32
        if plan.decodes:
            kernels.decode(*dtypes)(*arguments)
        if plan.prefills:
            kernels.prefill(*dtypes)(*arguments)
        return out
