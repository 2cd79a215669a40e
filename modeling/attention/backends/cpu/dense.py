"""Dense attention (MHA and GQA) on the CPU's kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, segment_indices
from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState
from modeling.attention.backends import longrope
from modeling.attention.backends.reference.dense import plan_rope
from modeling.attention.plan import Plan, rebound
from modeling.attention.specs.dense import UnnormedInputs
from modeling.errors import ModelingError
from modeling.kernels.cpu import softmax_attention as kernels
from modeling.kernels.cpu.compiler import threads_for, workspace
from modeling.kernels.cpu.language import LANES
from modeling.kernels.cpu.operands import with_unit_stride
from modeling.kernels.cpu.pages import rotate_and_store
from modeling.kernels.reference.rotary import CosSin, apply_rope

DECODE_ROWS = 8
"""A request with fewer pairs of a token and a query head for each KV head would leave most lanes of a tile empty."""
_NO_ROPE, _NO_QK_NORM = (0,) * 5, (0, 0, 0, 0.0)


class DensePlan(Plan):
    """The arguments that a step's layers share. They are addresses, and `tables` keeps what lies there alive."""

    tables: tuple[Any, ...] = rebound()
    cos_sin: CosSin | None = rebound()
    rope_and_slots: tuple[int, ...] = rebound()
    queries: Tensor = rebound()
    """Each layer's queries after RoPE, in float32."""
    step: tuple[Any, ...] = rebound()
    """The fields of the kernels' `Step`, up to `alibi`."""
    decode: tuple[int, ...] = rebound()
    prefill: tuple[int, ...] = rebound()
    store_threads: int = rebound()
    threads: int = rebound()
    workspace_size: int = rebound()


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

    def fuses_qk_norm(self, spec: AttentionSpec) -> bool:
        return True

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, q_lens = batch.table_for(spec.lifetime), batch.q_lens_host
        requests, offsets = segment_indices(q_lens)
        positions = (batch.kv_lens_host - q_lens)[requests] + offsets
        firsts = table.first_keys(requests, positions, spec.window)
        lasts = batch.last_visible() if spec.bidirectional else positions
        tokens, counts = _table(table.starts_host[requests], positions, firsts, lasts), lasts + 1 - firsts
        threads = threads_for(int(counts.sum()) * spec.heads * spec.head_dim * 2)
        rows = q_lens * (spec.heads // spec.kv_heads)
        tiled = (q_lens > 1) & (rows >= DECODE_ROWS)
        single = np.flatnonzero(~tiled[requests])
        splits, merges = _splits(single, firsts[single], counts[single], threads)
        tiles = _tiles(cumsum_from_zero(q_lens)[:-1][tiled], rows[tiled]) if tiled.any() else splits[:0]

        cos_sin, rope = plan_rope(spec.rotary, batch, self), _NO_ROPE
        if cos_sin:
            rope = cos_sin.cos.data_ptr(), cos_sin.sin.data_ptr(), cos_sin.cos.shape[-1], *cos_sin[2:4]
        pages, slots = table.pages.int().contiguous(), table.slots.int().contiguous()
        queries = pages.new_empty((len(positions), spec.heads, spec.head_dim), dtype=torch.float32)
        alibi = self.constant(spec.alibi, batch.device).data_ptr() if spec.alibi else 0
        addresses = tokens.ctypes.data, pages.data_ptr(), queries.data_ptr()
        return DensePlan(
            tables=(tokens, splits, merges, tiles, pages, slots),
            cos_sin=cos_sin,
            rope_and_slots=(*rope, slots.data_ptr()),
            queries=queries,
            step=(*addresses, spec.heads, spec.scale, spec.soft_cap or 0.0, alibi),
            decode=(splits.ctypes.data, len(splits), merges.ctypes.data, len(merges), threads) if len(splits) else (),
            prefill=(tiles.ctypes.data, len(tiles)) if len(tiles) else (),
            store_threads=threads_for(queries.numel() * 8 if len(positions) > 1 else 0),
            threads=threads,
            workspace_size=max(
                kernels.decode_workspace(len(splits), spec.heads, spec.value_dim, threads),
                kernels.prefill_workspace(spec.head_dim, spec.value_dim, torch.get_num_threads()),
            ),
        ).place(batch.device, into)

    def run(
        self, spec: AttentionSpec, inputs: AttentionInputs | UnnormedInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        dtype, (cache_dtype, caches) = inputs.q.dtype, _caches(state)
        q, k, v = (
            with_unit_stride(inputs.q, dtype),
            with_unit_stride(inputs.k, dtype),
            with_unit_stride(inputs.v, dtype),
        )
        if (tokens := q.shape[0]) != plan.queries.shape[0]:
            raise ModelingError(f"The batch has {len(plan.queries)} tokens, but the layer was given {tokens}.")
        qk_norm = _NO_QK_NORM
        if isinstance(inputs, UnnormedInputs):
            weights = [with_unit_stride(weight, dtype) for weight in inputs.norm[:2]]
            qk_norm = 1, weights[0].data_ptr(), weights[1].data_ptr(), inputs.norm.eps
        heads = *_heads(q), *_heads(k), *_heads(v)
        rotate_and_store(dtype, cache_dtype)(
            plan.store_threads,
            tokens,
            *heads,
            *qk_norm,
            *plan.rope_and_slots,
            *caches,
            plan.step[2],
            workspace(plan.workspace_size),
        )
        return self._attend(spec, q, cache_dtype, caches, plan, inputs.sinks)

    def rotate(self, spec: AttentionSpec, q: Tensor, plan: DensePlan) -> Tensor:
        return q if plan.cos_sin is None else apply_rope(q, plan.cos_sin)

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
        step = *plan.step, 0 if sinks is None else sinks.data_ptr(), *caches, out.data_ptr()
        if plan.decode:
            kernels.decode(out.dtype, cache_dtype)(plan.threads, *step, *plan.decode, workspace(plan.workspace_size))
        if plan.prefill:
            kernels.prefill(out.dtype, cache_dtype)(plan.threads, *step, *plan.prefill, workspace(plan.workspace_size))
        return out
