"""Dense attention (MHA and GQA) in plain torch."""

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import upload
from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState, PageTable
from modeling.attention.backends import longrope
from modeling.attention.backends.reference.blocks import Block, cut_into_blocks, cut_into_tokens
from modeling.attention.plan import Plan, rebound
from modeling.attention.spec import RotarySpec
from modeling.kernels.reference.attention import attend, attend_all, gather, store
from modeling.kernels.reference.rotary import CosSin, apply_rope, cos_sin, with_matrix


class DensePlan(Plan):
    slots: Tensor = rebound()
    blocks: list[Block] = rebound()
    cos_sin: CosSin | None = rebound()
    single_token: slice | Tensor | None = rebound()
    """In place of blocks, for a step of one token: the slots that it sees. A slice is read without a copy."""


def plan_rope(rotary: RotarySpec | None, batch: ForwardBatch, backend: Backend) -> CosSin | None:
    if rotary is None:
        return None
    frequencies = backend.constant(rotary.frequencies, batch.device)
    if rotary.long_frequencies and (long := longrope.long_tokens(rotary, batch)) is not None:
        chosen = upload(long, batch.device)[:, None, None]
        frequencies = torch.where(chosen, backend.constant(rotary.long_frequencies, batch.device), frequencies)
    positions = batch.positions
    if rotary.axes and batch.images.rope_positions is not None:
        positions = batch.images.rope_positions[list(rotary.axes)].T
    return cos_sin(positions, frequencies, rotary.mscale, rotary.adjacent, rotary.offset)


def _single_token_slots(batch: ForwardBatch, table: PageTable, window: int | None) -> slice | Tensor:
    length = int(batch.kv_lens_host[0])
    request = np.array(0)
    slots = table.slots_host(request, np.arange(int(table.first_keys(request, np.array(length - 1), window)), length))
    return slice(int(slots[0]), int(slots[-1]) + 1) if (np.diff(slots) == 1).all() else upload(slots, batch.device)


def _read(cache: Tensor, slots: slice | Tensor, dtype: torch.dtype) -> Tensor:
    """The keys or values at `slots`, as [1, heads, keys, size]."""
    if isinstance(slots, slice):
        if cache.dtype == dtype and cache.is_contiguous():
            heads, size = cache.shape[2:]
            shape, start = (1, heads, slots.stop - slots.start, size), slots.start * heads * size
            return cache.as_strided(shape, (0, size, heads * size, 1), int(cache.storage_offset()) + start)
        slots = torch.arange(slots.start, slots.stop, device=cache.device)
    return gather(cache, slots[None], dtype).transpose(1, 2)


def rotated(inputs: AttentionInputs, rope: CosSin | None) -> tuple[Tensor, Tensor]:
    """The queries and keys after RoPE."""
    return (inputs.q, inputs.k) if rope is None else (apply_rope(inputs.q, rope), apply_rope(inputs.k, rope))


def apply_rope_and_store(
    inputs: AttentionInputs, state: LayerState, slots: Tensor, rope: CosSin | None
) -> tuple[Tensor, Tensor]:
    """Write the rotated keys and the values to `slots`. Returns the rotated queries and keys."""
    q, k = rotated(inputs, rope)
    store(state["keys"], slots, k)
    store(state["values"], slots, inputs.v)
    return q, k


class Dense(Backend[AttentionSpec]):
    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def unsupported_images(self, spec: AttentionSpec) -> list[str]:
        return []

    def context_length(self, spec: AttentionSpec, trained: int) -> int:
        return longrope.context_length(spec, trained)

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table = batch.table_for(spec.lifetime)
        rope = plan_rope(spec.rotary, batch, self)
        if len(batch.positions) == 1 and not (spec.invariant or spec.alibi):
            blocks, single_token = [], _single_token_slots(batch, table, spec.window)
            rope = with_matrix(rope) if rope and batch.device.type == "cpu" else rope
        else:
            last = batch.last_visible() if spec.bidirectional and batch.images.blocks_host is not None else None
            cut = cut_into_tokens if spec.invariant else cut_into_blocks
            blocks, single_token = cut(batch, table, spec.window, last), None
        return DensePlan(table.slots.long(), blocks, rope, single_token).place(batch.device, into)

    def run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> Tensor:
        return self.attend(spec, self.store(spec, inputs, state, plan), state, plan, inputs.sinks)

    def store(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> Tensor:
        """Write the rotated keys and the values to the KV cache. Returns the rotated queries."""
        return apply_rope_and_store(inputs, state, plan.slots, plan.cos_sin)[0]

    def rotate(self, spec: AttentionSpec, q: Tensor, plan: DensePlan) -> Tensor:
        return q if plan.cos_sin is None else apply_rope(q, plan.cos_sin)

    def attend(
        self, spec: AttentionSpec, q: Tensor, state: LayerState, plan: DensePlan, sinks: Tensor | None = None
    ) -> Tensor:
        """Attention of rotated queries over keys that are already stored."""
        if plan.single_token is not None:
            keys, values = (_read(state[name], plan.single_token, q.dtype) for name in ("keys", "values"))
            return attend_all(q, keys, values, spec.scale, spec.soft_cap, sinks)
        out = q.new_empty(q.shape[0], spec.heads, spec.value_dim)
        for block in plan.blocks:
            bias = None
            if spec.alibi:
                slopes = self.constant(spec.alibi, q.device)
                bias = slopes[:, None, None] * (block.k_positions - block.q_positions)[:, None]
            keys, values = gather(state["keys"], block.slots, q.dtype), gather(state["values"], block.slots, q.dtype)
            out[block.tokens] = attend(
                q[block.tokens], keys, values, block.visible(spec.window), spec.scale, spec.soft_cap, bias, sinks
            )
        return out
