"""The cases of `check-backend` for requests with images: M-RoPE, bidirectional blocks and cross-attention."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero
from modeling.attention import AttentionInputs, AttentionSpec, Backend, Capture, ForwardBatch, Spec
from modeling.attention.images import EncoderBatch, ImageBatch
from modeling.attention.specs.cross import CrossAttentionInputs, CrossAttentionSpec
from modeling.testing import definition
from modeling.testing.cases import rotary
from modeling.testing.lone_layer import LENGTH, LoneLayer, attended

_DENSE = AttentionSpec(4, 2, 64, rotary=rotary(64))
FEATURES: dict[str, Spec] = {
    "M-RoPE in sections": replace(_DENSE, rotary=rotary(64, axes=(0,) * 8 + (1,) * 12 + (2,) * 12)),
    "M-RoPE, interleaved and partial": replace(_DENSE, rotary=rotary(24, axes=(0, 1, 2) * 4)),
    "bidirectional blocks": replace(_DENSE, bidirectional=True),
    "bidirectional blocks in a window": replace(_DENSE, bidirectional=True, window=21),
    "cross-attention": CrossAttentionSpec(AttentionSpec(4, 2, 64), tiles=2, tile_tokens=37),
}
BLOCKS: Sequence[Sequence[tuple[int, int]]] = ([(3, 12), (13, 83), (95, 130)], [], [(0, 40)])
"""The token ranges of the images in three sequences."""
STEPS = ([90, 5, 40], [40, 1, 3], [2, 9, 1], [1, 1, 1], [1, 1, 1], [1, 1, 1])
"""Each step's new tokens by sequence. None cuts an image. The last two replay one graph, if the backend can."""


class _Step(NamedTuple):
    first: Array
    counts: Array

    def take(self, sequences: Tensor) -> Tensor:
        """[3, LENGTH, ...] to [tokens, ...]"""
        return torch.cat([x[first : first + count] for x, first, count in zip(sequences, *self, strict=True)])


def _tensors(batch: ForwardBatch) -> list[Tensor]:
    images, encoder = batch.images, batch.images.encoder
    tensors = [batch.positions, batch.kv_lens, batch.table.slots, images.rope_positions, encoder and encoder.pages]
    return [tensor for tensor in tensors if isinstance(tensor, Tensor)]


class _ImageSteps(LoneLayer):
    def play(self, step_of: Callable[[_Step], tuple[ImageBatch, Any]], exact: Tensor) -> float:
        num_computed, worst, captured, plan = np.zeros(3, np.int64), 0.0, None, None
        for number, counts in enumerate(map(np.array, STEPS)):
            images, inputs = step_of(step := _Step(num_computed, counts))
            batch, num_computed = self.batch(*step), num_computed + counts
            static = number >= len(STEPS) - 2 and self.backend.capture(self.spec) >= Capture.DECODE
            batch = replace(batch, images=images, static=static)
            if captured:
                addresses = _tensors(captured)
                plan = self.backend.plan(self.spec, batch, into=plan)
                for old, new in zip(addresses, _tensors(batch), strict=True):
                    old.copy_(new)
            else:
                plan, captured = self.backend.plan(self.spec, batch), batch if static else None
            out = self.backend.run(self.spec, inputs, self.state, plan)
            worst = max(worst, self.compare(out, step.take(exact), *step))
        return worst


def _mrope_positions(blocks: Sequence[tuple[int, int]]) -> Tensor:
    """[LENGTH, 3]. Each image has rows of five tokens."""
    positions = torch.arange(LENGTH)[:, None].repeat(1, 3)
    for first, end in blocks:
        token = torch.arange(end - first)
        positions[first:end] = positions[first, 0] + torch.stack([0 * token, token // 5, token % 5], 1)
        positions[end:] += positions[first:end].max() + 1 - positions[end, 0]
    return positions


def _dense(steps: _ImageSteps, spec: AttentionSpec) -> float:
    assert spec.rotary
    q, k, v = (steps.draw(3, LENGTH, heads, spec.head_dim) for heads in (spec.heads, spec.kv_heads, spec.kv_heads))
    positions = torch.stack([*map(_mrope_positions, BLOCKS)])
    order, exact = torch.arange(LENGTH), []
    for i, blocks in enumerate(BLOCKS):
        visible, query_positions = order <= order[:, None], positions[i].T if spec.rotary.axes else None
        for first, end in blocks if spec.bidirectional else ():
            visible[first:end, first:end] = True
        visible &= order > order[:, None] - (spec.window or LENGTH)
        queries, keys = (definition.rotated(x[i].double(), spec.rotary, query_positions) for x in (q, k))
        exact.append(attended(spec, queries, keys, v[i], visible))

    def step_of(step: _Step) -> tuple[ImageBatch, AttentionInputs]:
        by_sequence = zip(BLOCKS, step.first, step.counts, cumsum_from_zero(step.counts)[:-1], strict=True)
        blocks = [
            np.add(b, query_positions - first)
            for spans, first, n, query_positions in by_sequence
            for b in spans
            if 0 <= b[0] - first < n
        ]
        rope = step.take(positions).T.contiguous().int().to(steps.device) if spec.rotary and spec.rotary.axes else None
        bidirectional = np.array(blocks) if blocks and spec.bidirectional else None
        images = ImageBatch(rope_positions=rope, blocks_host=bidirectional)
        queries, keys, values = (step.take(x).to(steps.device) for x in (q, k, v))
        return images, AttentionInputs(queries, keys, values)

    return steps.play(step_of, torch.stack(exact))


def _cross(steps: _ImageSteps, spec: CrossAttentionSpec) -> float:
    """The first sequence has two images, of which the third shares one. The second has none."""
    dense, device = spec.dense, steps.device
    lists = torch.tensor([[6, 7, 2, 3], [0, 0, 0, 0], [2, 3, 0, 0]])
    q = steps.draw(3, LENGTH, dense.heads, dense.head_dim)
    k, v = (steps.draw(8, spec.tile_tokens, dense.kv_heads, dense.head_dim) for _ in "kv")
    first, counts = torch.zeros(2, 3, LENGTH, dtype=torch.int64)
    counts[0, :3], counts[0, 3:50], first[0, 50:], counts[0, 50:], counts[2, :43], counts[2, 43:] = 4, 2, 2, 1, 2, 1
    first[2, 44:] = 1
    tile = torch.arange(4).repeat_interleave(spec.tile_tokens)
    visible = (tile >= first[..., None]) & (tile < (first + counts)[..., None])
    exact = [attended(dense, q[i], k[t].flatten(0, 1), v[t].flatten(0, 1), visible[i]) for i, t in enumerate(lists)]

    def step_of(step: _Step) -> tuple[ImageBatch, CrossAttentionInputs]:
        entries, seen = step.take(first + 4 * torch.arange(3)[:, None]).numpy(), step.take(counts)
        encoder = EncoderBatch(lists.flatten().int().to(device), entries, seen.numpy(), (seen > 0).int().to(device))
        if step.first.any():
            return ImageBatch(encoder=encoder), CrossAttentionInputs(step.take(q).to(device), None, None)
        keys, values = (x[lists[0]].flatten(0, 1).to(device) for x in (k, v))
        images = ImageBatch(encoder=replace(encoder, new_pages=lists[0].to(device)))
        return images, CrossAttentionInputs(step.take(q).to(device), keys, values)

    return steps.play(step_of, torch.stack(exact))


@torch.inference_mode()
def check_images(backend: Backend, spec: Spec, device: torch.device, dtype: torch.dtype) -> float:
    """Check `backend` on one of FEATURES. Returns the largest error."""
    steps = _ImageSteps(backend, spec, device, dtype)
    if isinstance(spec, CrossAttentionSpec):
        return _cross(steps, spec)
    assert isinstance(spec, AttentionSpec)
    return _dense(steps, spec)
