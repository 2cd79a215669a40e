"""Cross-attention on the dense attention kernel. An image tile is a page, and queries lie past all their keys."""

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import ceil_div, segment_indices
from modeling.attention import Backend, Capture, ForwardBatch, LayerState, Plan, copied, matched
from modeling.attention.backends.reference.cross import slots_of, store_tiles
from modeling.attention.backends.triton.dense import Dense
from modeling.attention.backends.triton.work import SPLIT_ALIGNMENT, work_items
from modeling.attention.specs.cross import CrossAttentionInputs, CrossAttentionSpec
from modeling.kernels.triton.attention import paged

SPLITS = 16
"""In decode, a token's keys are cut into at most this many splits."""


class CrossPlan(Plan):
    pages: Tensor = copied()
    new_slots: Tensor | None = copied()
    items: Tensor = copied()
    spans: Tensor = copied()
    splits: int = matched()
    tile: paged.Tile = matched()


class Cross(Backend[CrossAttentionSpec]):
    def __init__(self) -> None:
        self._dtype = torch.float32

    def unsupported(self, spec: CrossAttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return Dense().unsupported(spec.dense, device, dtype)

    def capture(self, spec: CrossAttentionSpec) -> Capture:
        return Capture.ALWAYS

    def follows_positions(self, spec: CrossAttentionSpec) -> bool:
        return True

    def prepare(self, specs: object, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def plan(self, spec: CrossAttentionSpec, batch: ForwardBatch, into: CrossPlan | None = None) -> CrossPlan:
        encoder, dense, tokens = batch.images.encoder, spec.dense, len(batch.positions)
        assert encoder
        shape = (dense.heads // dense.kv_heads, max(dense.head_dim, dense.value_dim), self._dtype, batch.device)
        keys = encoder.counts_host * spec.tile_tokens
        split_up = (batch.decode or batch.verify) and not spec.dense.invariant
        tile = paged.invariant_tile(*shape) if spec.dense.invariant else paged.choose_tile(*shape, one_token=split_up)
        spans = np.zeros((tokens, 2), np.int32)
        if split_up:
            step = ceil_div(keys.clip(min=1), SPLITS * SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
            spans[:, 0], spans[:, 1] = np.arange(tokens) * SPLITS, ceil_div(keys, step)
            token, split = segment_indices(spans[:, 1])
            start, end = split * step[token], np.minimum((split + 1) * step[token], keys[token])
            count = np.ones_like(token)
        else:
            starts, lengths = encoder.runs()
            size = tile.rows // shape[0]
            run, index = segment_indices(ceil_div(lengths, size))
            token, count = starts[run] + index * size, np.minimum(lengths[run] - index * size, size)
            start, end, split = 0 * token, keys[token], 0 * token - 1
        splits = SPLITS if split_up else 0
        items = work_items(
            tokens * max(splits, 1) if batch.static else None,
            token=token,
            count=count,
            position=end,
            page_start=encoder.first_host[token],
            key_start=start,
            key_end=end,
            split=split,
        )
        return CrossPlan(
            pages=encoder.pages,
            new_slots=None if encoder.new_pages is None else slots_of(encoder.new_pages, spec),
            items=torch.from_numpy(items),
            spans=torch.from_numpy(spans),
            splits=splits,
            tile=tile,
        ).place(batch.device, into)

    def run(self, spec: CrossAttentionSpec, inputs: CrossAttentionInputs, state: LayerState, plan: CrossPlan) -> Tensor:
        store_tiles(inputs, state, plan.new_slots)
        q, dense = inputs.q, spec.dense
        out = q.new_zeros(len(q), dense.heads, dense.value_dim)
        partials = paged.new_partials(plan.spans, len(q) * plan.splits, dense.heads, dense.value_dim)
        if len(plan.items):
            scoring = paged.Scoring(dense.scale, soft_cap=dense.soft_cap)
            paged.attend(q, state["keys"], state["values"], out, plan.items, plan.pages, scoring, plan.tile, partials)
        if plan.splits:
            paged.merge(out, partials)
        return out
