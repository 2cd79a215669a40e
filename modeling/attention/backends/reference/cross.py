"""Cross-attention in plain torch."""

import torch
from torch import Tensor

from modeling.attention import Backend, ForwardBatch, LayerState, Plan, rebound
from modeling.attention.backends.reference.blocks import QUERY_TILE
from modeling.attention.specs.cross import CrossAttentionInputs, CrossAttentionSpec
from modeling.kernels.reference.attention import attend, gather, store


def slots_of(pages: Tensor, spec: CrossAttentionSpec) -> Tensor:
    return (pages.long()[:, None] * spec.tile_tokens + torch.arange(spec.tile_tokens, device=pages.device)).flatten()


def store_tiles(inputs: CrossAttentionInputs, state: LayerState, slots: Tensor | None) -> None:
    if slots is not None and inputs.k is not None and inputs.v is not None:
        store(state["keys"], slots, inputs.k)
        store(state["values"], slots, inputs.v)


class CrossPlan(Plan):
    new_slots: Tensor | None = rebound()
    runs: list[tuple[range, Tensor]] = rebound()
    """Runs of tokens, each with the slots that it attends to."""


class Cross(Backend[CrossAttentionSpec]):
    def unsupported(self, spec: CrossAttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def follows_positions(self, spec: CrossAttentionSpec) -> bool:
        return True

    def plan(self, spec: CrossAttentionSpec, batch: ForwardBatch, into: CrossPlan | None = None) -> CrossPlan:
        encoder, runs = batch.images.encoder, []
        assert encoder
        for start, count in zip(*encoder.runs(), strict=True):
            pages = encoder.pages[encoder.first_host[start] :][: encoder.counts_host[start]]
            runs.append((range(start, start + count), slots_of(pages, spec)))
        new_slots = None if encoder.new_pages is None else slots_of(encoder.new_pages, spec)
        return CrossPlan(new_slots=new_slots, runs=runs).place(batch.device, into)

    def run(self, spec: CrossAttentionSpec, inputs: CrossAttentionInputs, state: LayerState, plan: CrossPlan) -> Tensor:
        store_tiles(inputs, state, plan.new_slots)
        q, dense = inputs.q, spec.dense
        size = 1 if spec.dense.invariant else QUERY_TILE
        out = q.new_zeros(len(q), dense.heads, dense.value_dim)
        for tokens, slots in plan.runs:
            keys, values = (gather(state[name], slots[None], q.dtype) for name in ("keys", "values"))
            visible = torch.ones(1, 1, len(slots), dtype=torch.bool, device=q.device)
            for rows in (slice(first, min(first + size, tokens.stop)) for first in tokens[::size]):
                out[rows] = attend(q[None, rows], keys, values, visible, dense.scale, dense.soft_cap)[0]
        return out
