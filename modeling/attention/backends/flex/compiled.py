"""torch's compiled FlexAttention, which reads the KV pool in place as one long sequence.

A batch entry is a split of a tile of queries, and its rows are (token, query head of one KV head), so that each key is
loaded once for the whole group. Their number is dynamic, so one kernel serves all decode steps and one all others.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention

from modeling.attention import AttentionSpec, Capture, ForwardBatch, LayerState, Plan, Spec, StatePart
from modeling.attention.backends.flex.base import FlexAttention, dense_form
from modeling.attention.backends.flex.block_lists import (
    BLOCK,
    BlockLists,
    Tiles,
    list_blocks,
    mask_by_block,
    plan_tiles,
)
from modeling.attention.backends.flex.mods import Mod, Mods, ModsByLayer
from modeling.attention.backends.triton.dense import Dense, DensePlan
from modeling.attention.plan import copied, matched, rebound
from modeling.kernels.triton.attention.open_blocks import open_blocks
from modeling.kernels.triton.attention.paged import Tile, choose_tile
from modeling.kernels.triton.launch import gpu_info

MIN_HEAD_DIM = 16
MAX_SPLITS = 16
PROGRAMS_PER_SM = 4
"""A decode step splits its keys until it has so many programs."""
MAX_VARIANTS = 4096
"""torch's limit on the compilations of one function, which here has some for each kind of layer and each mod."""


class FlexPlan(Plan):
    dense: DensePlan = copied()
    """For RoPE and the KV cache write."""
    positions: Tensor = copied()
    tiles: Tiles = copied()
    kernel: Tile = matched()
    lists: dict[Mod | None, tuple[LayerState, BlockLists]] = rebound()
    """By `mask_mod`, with the KV cache of the first layer that has it. That layer makes them anew in each pass."""


def attend(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    key_positions: Tensor,
    lists: BlockLists,
    places: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    spec: AttentionSpec,
    mods: Mods,
    kernel: Tile,
) -> Tensor:
    """q and the result are [tokens, heads, size], and the KV cache is [slots, KV heads, size].

    `places` [tokens, S] has each token's index among the queries of `lists`, in each of its splits.
    """
    group, positions, last_keys = spec.heads // spec.kv_heads, lists.positions, lists.last_keys
    window, soft_cap, user_mask, user_score = spec.window, spec.soft_cap, mods.mask, mods.score

    def in_request(entry: Tensor, kv_head: Tensor, row: Tensor, slot: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The arguments of the user's mods. A key that the query cannot see stands for the last one that it can."""
        key = torch.minimum(key_positions[slot], last_keys[entry, row // group])
        return entry * 0, kv_head * group + row % group, positions[entry, row // group], key

    def mask_mod(entry: Tensor, kv_head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        visible = key_positions[slot] <= last_keys[entry, row // group]
        if window:
            visible = visible & (key_positions[slot] > positions[entry, row // group] - window)
        return visible & user_mask(*in_request(entry, kv_head, row, slot)) if user_mask else visible

    def score_mod(score: Tensor, entry: Tensor, kv_head: Tensor, row: Tensor, slot: Tensor) -> Tensor:
        if soft_cap:
            score = soft_cap * torch.tanh(score / soft_cap)
        if slopes is not None:
            _, head, query, key = in_request(entry, kv_head, row, slot)
            score = score + slopes[head] * (key - query)
        return user_score(score, *in_request(entry, kv_head, row, slot)) if user_score else score

    tile = lists.tokens.shape[1]
    rows = q[lists.tokens].unflatten(2, (spec.kv_heads, group)).transpose(1, 2).flatten(2, 3).contiguous()
    block_mask = BlockMask.from_kv_blocks(
        *lists[3:], (kernel.rows, BLOCK), mask_mod, seq_lengths=(tile * group, keys.shape[0]), compute_q_blocks=False
    )
    options: Any = {
        "BACKEND": "TRITON",
        "BLOCK_M": kernel.rows,
        "BLOCK_N": kernel.keys,
        "IS_DIVISIBLE": tile * group == kernel.rows,
        "num_warps": kernel.warps,
        "num_stages": kernel.stages,
    }
    keys, values = keys.transpose(0, 1)[None], values.transpose(0, 1)[None]
    out, aux = flex_attention(
        rows, keys, values, score_mod, block_mask, spec.scale, kernel_options=options, return_aux=AuxRequest(lse=True)
    )
    assert aux.lse is not None
    out, lse = (x.unflatten(2, (tile, group))[places // tile, :, places % tile].flatten(2, 3) for x in (out, aux.lse))
    total = lse.logsumexp(1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.float())
    shares = torch.where(lse == -torch.inf, 0, (lse - total).exp())
    return (out * shares[..., None]).sum(1).to(q.dtype)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    limits = torch._dynamo.config.patch(recompile_limit=MAX_VARIANTS, accumulated_recompile_limit=MAX_VARIANTS)
    return limits(torch.compile(function, fullgraph=True, dynamic=False))


def _dynamic(tensor: Tensor, *axes: int) -> Tensor:
    """Have one compilation serve all sizes of these axes."""
    for axis in axes:
        torch._dynamo.maybe_mark_dynamic(tensor, axis)
    return tensor


def _mask_by_block(mask: Mod, heads: int, *tensors: Tensor) -> tuple[Tensor, Tensor]:
    return _compiled(mask_by_block)(mask, heads, *(_dynamic(tensor, 0) for tensor in tensors))


def make_traceable(mod: Any) -> None:
    """torch.compile imports a function's module by name. Code that was run from a file has none, so its name goes."""
    while isinstance(mod, partial):
        mod = mod.func
    namespace = getattr(mod, "__globals__", None) or getattr(type(mod).__call__, "__globals__", {})
    if namespace.get("__name__") not in sys.modules:
        namespace.pop("__name__", None)


class CompiledFlex(FlexAttention):
    def __init__(self, masks: ModsByLayer, scores: ModsByLayer) -> None:
        super().__init__(masks, scores)
        self._dense, self._dtype = Dense(), torch.float32

    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        dense = dense_form(spec)
        is_small = min(dense.head_dim, dense.value_dim) < MIN_HEAD_DIM
        return self._dense.unsupported(dense, device, dtype) + [f"it needs heads of at least {MIN_HEAD_DIM}"] * is_small

    def state(self, spec: Spec) -> tuple[StatePart, ...]:
        parts = spec.state() and (*spec.state(), StatePart("positions", (), dense_form(spec).lifetime, torch.int32))
        return tuple(replace(part, int32_offsets=True) for part in parts)

    def fuses_qk_norm(self, spec: Spec) -> bool:
        return isinstance(spec, AttentionSpec) and self._dense.fuses_qk_norm(spec)

    def page_size(self, spec: Spec) -> int:
        return BLOCK

    def capture(self, spec: Spec) -> Capture:
        return Capture.DECODE

    def prepare(self, specs: Sequence[Spec], device: torch.device, dtype: torch.dtype) -> None:
        super().prepare(specs, device, dtype)
        self._dense.prepare(specs, device, dtype)
        self._dtype = dtype
        for layer in range(len(specs)):
            for mod in filter(None, (self._masks[layer], self._scores[layer])):
                make_traceable(mod)

    def _kernel(self, spec: AttentionSpec, batch: ForwardBatch) -> Tile:
        size, group = max(spec.head_dim, spec.value_dim), spec.heads // spec.kv_heads
        kernel = choose_tile(group, size, self._dtype, batch.device, batch.decode)
        return kernel._replace(stages=min(kernel.stages, 3))

    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: FlexPlan | None) -> FlexPlan:
        kernel = self._kernel(spec, batch)
        if batch.decode:
            splits = PROGRAMS_PER_SM * gpu_info(batch.device).sms // (len(batch.q_lens_host) * spec.kv_heads)
            tiles = plan_tiles(spec, batch, 1, min(max(splits, 2), MAX_SPLITS))
        else:
            tiles = plan_tiles(spec, batch, kernel.rows // (spec.heads // spec.kv_heads), 1)
        dense = self._dense.plan(spec, batch, into.dense if into else None)
        positions = torch.from_numpy(batch.positions_host().astype(np.int32))
        return FlexPlan(dense, positions, tiles, kernel, {}).place(batch.device, into)

    def _store(self, spec: AttentionSpec, inputs: Any, state: LayerState, plan: FlexPlan) -> Tensor:
        open_blocks(state["values"], state["positions"], plan.positions, plan.dense.slots, BLOCK)
        return self._dense.store(spec, inputs, state, plan.dense)

    def _rotate(self, spec: AttentionSpec, q: Tensor, plan: FlexPlan) -> Tensor:
        return self._dense.rotate(spec, q, plan.dense)

    def _attend(
        self, spec: AttentionSpec, mods: Mods, q: Tensor, state: LayerState, plan: FlexPlan, sinks: Tensor | None
    ) -> Tensor:
        tiles = plan.tiles
        if mods.mask not in plan.lists or plan.lists[mods.mask][0] is state:
            lists = list_blocks(tiles, spec.window, mods, _mask_by_block)
            for tensor in lists:
                _dynamic(tensor, *((0, 3) if tensor.dim() == 4 else (0,)))
            plan.lists[mods.mask] = state, lists
        lists, count = plan.lists[mods.mask][1], len(q)
        q = q.contiguous() if count > 1 else q.repeat(2, 1, 1)
        cache = (_dynamic(state[name].flatten(0, 1), 0) for name in ("keys", "values", "positions"))
        places = _dynamic(tiles.places, 0, 1)
        settings = (plan.dense.slopes, sinks, spec, mods, plan.kernel)
        return _compiled(attend)(_dynamic(q, 0), *cache, lists, places, *settings)[:count]
