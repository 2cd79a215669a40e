"""DeepSeek-V4's compressed attention (CSA and HCA) in plain torch."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, ranges, segment_indices, upload
from modeling.attention import ForwardBatch, LayerState, Plan, RotarySpec, copied, matched, rebound
from modeling.attention.backends.indexer import IndexerBackend, VisiblePlan, int32, plan_visible
from modeling.attention.specs.compressed import CompressedInputs, CompressedSpec, Pooling
from modeling.kernels.reference import compressor
from modeling.kernels.reference.norm_rope import Scatter
from modeling.kernels.reference.sparse_attention import Window


class WindowCopy(NamedTuple):
    """A prefill's copy of the sliding windows. A chunk would overwrite the ring buffer before its queries read it.

    The copy has `length` rows: each request's old window, and then its new tokens.
    """

    length: int
    old_slots: Tensor
    old_offsets: Tensor
    kept_slots: Tensor
    kept_offsets: Tensor


class WindowPlan(Plan):
    """For each token: its row in the ring buffers or the `WindowCopy`, and the first row of its window."""

    positions: Tensor = copied()
    slots: Tensor = copied()
    starts: Tensor = copied()
    window_copy: WindowCopy | None = rebound()


class Groups(Plan):
    """The work list of `softmax_pool`. For each item: its entry's position, and its slot, or -1 while open."""

    rows: Tensor = copied()
    items: Tensor = copied()
    positions: Tensor = copied()
    slots: Tensor = copied()
    longest: int = matched()


class CompressedPlan(Plan):
    window: WindowPlan = copied()
    groups: Groups | None = copied()
    visible: VisiblePlan | None = copied()


def _plan_window(batch: ForwardBatch, size: int) -> WindowPlan:
    rings, positions = batch.rows * size, batch.positions
    if batch.decode:
        return WindowPlan(positions=positions, slots=rings + positions % size, starts=rings, window_copy=None)
    new, end = batch.q_lens_host, batch.kv_lens_host
    first = end - new
    old, kept = np.minimum(first, size - 1), np.minimum(new, size)
    bounds = cumsum_from_zero(old + new)
    shift = bounds[1:] - end

    def ring_and_copy_offsets(starts: Array, counts: Array) -> tuple[Tensor, Tensor]:
        request, position = segment_indices(counts)[0], ranges(starts, counts)
        owner, ring_offset, offset = upload(
            np.stack([request, position % size, position + shift[request]]), batch.device
        )
        return rings[owner] + ring_offset, offset

    position = ranges(first, new)
    token_shift = np.repeat(shift, new)
    return WindowPlan(
        positions=positions,
        slots=int32(position + token_shift),
        starts=int32(np.maximum(position - size + 1, 0) + token_shift),
        window_copy=WindowCopy(
            int(bounds[-1]), *ring_and_copy_offsets(first - old, old), *ring_and_copy_offsets(end - kept, kept)
        ),
    )


def _plan_groups(batch: ForwardBatch, ratio: int, span: int) -> Groups:
    new, ends = batch.q_lens_host, batch.kv_lens_host
    firsts = ends - new
    request, index = segment_indices((ends - 1) // ratio - firsts // ratio + span)
    first, end = firsts[request], ends[request]
    entry = first // ratio + index
    opens_at, closes_at = np.maximum(entry + 1 - span, 0) * ratio, (entry + 1) * ratio
    position, closes = np.maximum(opens_at, first), closes_at <= end
    columns = {
        "request": request,
        "token": cumsum_from_zero(new)[request] + position - first,
        "count": np.minimum(closes_at, end) - position,
        "position": position,
        "entry": entry,
        "resumes": opens_at < first,
        "closes": closes,
        "unused": np.zeros_like(entry),
    }
    last_slots = batch.table.slots_host(request, np.minimum(closes_at, end) - 1)
    return Groups(
        rows=batch.rows,
        items=int32(np.stack([columns[name] for name in compressor.ITEM_FIELDS], 1)),
        positions=int32(entry * ratio),
        slots=int32(np.where(closes, last_slots // ratio, -1)),
        longest=int(new.max()),
    )


class Compressed(IndexerBackend[CompressedSpec]):
    softmax_pool = staticmethod(compressor.softmax_pool)

    def plan(self, spec: CompressedSpec, batch: ForwardBatch, into: CompressedPlan | None = None) -> CompressedPlan:
        return CompressedPlan(
            window=_plan_window(batch, spec.window),
            groups=_plan_groups(batch, spec.ratio, spec.span) if spec.ratio else None,
            visible=plan_visible(batch, spec.ratio, spec.indexer) if spec.ratio else None,
        ).place(batch.device, into)

    def run(self, spec: CompressedSpec, inputs: CompressedInputs, state: LayerState, plan: CompressedPlan) -> Tensor:
        positions, device = plan.window.positions, inputs.q.device
        entries = None
        window = self._advance_window(spec, inputs, state["window"].flatten(0, 1), plan.window)
        if plan.groups and plan.visible and inputs.entries:
            cache = self._compress("entries", inputs.entries, spec.rotary, spec.eps, state, plan.groups)
            keys = None
            if spec.indexer and inputs.index_keys:
                rotary = spec.indexer.rotary
                keys = self._compress("index_keys", inputs.index_keys, rotary, spec.eps, state, plan.groups)
            entries = self.entries(cache, plan.visible, spec.indexer, inputs.index_queries, keys)
        q = self.norm_rope(inputs.q, positions, self.rope_params(spec.rotary, device), spec.eps)
        out = self.attend(q, None, window, entries, spec.size**-0.5, inputs.sinks)
        return self.norm_rope(out, positions, self.rope_params(spec.rotary, device, inverse=True))

    def _advance_window(
        self, spec: CompressedSpec, inputs: CompressedInputs, rings: Tensor, plan: WindowPlan
    ) -> Window:
        window_copy, rope = plan.window_copy, self.rope_params(spec.rotary, rings.device)
        vectors = rings.new_empty(window_copy.length, spec.size) if window_copy else rings
        self.norm_rope(inputs.kv[:, None], plan.positions, rope, spec.eps, inputs.kv_norm, Scatter(vectors, plan.slots))
        if window_copy:
            vectors.index_copy_(0, window_copy.old_offsets, rings.index_select(0, window_copy.old_slots))
            rings.index_copy_(0, window_copy.kept_slots, vectors.index_select(0, window_copy.kept_offsets))
        return Window(vectors, plan.starts, plan.positions, spec.window)

    def _compress(
        self, name: str, new: Pooling, rotary: RotarySpec, eps: float, state: LayerState, groups: Groups
    ) -> Tensor:
        """Add the step's tokens to the open entries of the part `name`, and store those that close."""
        pooled = self.softmax_pool(*new[:3], state[f"open_{name}"], groups.rows, groups.items, groups.longest)
        to = Scatter(state[name].flatten(0, 1), groups.slots)
        self.norm_rope(pooled[:, None], groups.positions, self.rope_params(rotary, pooled.device), eps, new.norm, to)
        return state[name]
