"""Images as a `EngineExtension`: from the images of a step's requests to its `ImageBatch`.

A step that only decodes does no work per request.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, ranges
from modeling.attention import ForwardBatch
from modeling.attention.images import EncoderBatch, ImageBatch, ImageFeatures
from modeling.cache.layout import MAX_CROSS_IMAGES, Layout
from modeling.engine.engine import Engine
from modeling.engine.extension import EngineExtension, ExtensionInputs, InputKind
from modeling.engine.multimodal.encoder import ImageEncoder, usable
from modeling.engine.multimodal.pool import ImagePool
from modeling.engine.multimodal.prompt import Image, PromptImages, first_of_run
from modeling.engine.request import Request
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.scheduling.scheduler import Stats
from modeling.engine.step import StepPlan
from modeling.loading.vision.tower import Tower

T = TypeVar("T", Array, Tensor)


class ImageInputs(NamedTuple, Generic[T]):
    """The tensors of an `ImageBatch` that are staged with the step."""

    token_indices: T | None = None
    rope_positions: T | None = None
    encoder_pages: T | None = None
    after_image: T | None = None
    new_pages: T | None = None


class ImageStep(NamedTuple):
    inputs: ImageInputs[Array]
    features: Tensor | None = None
    blocks: Array | None = None
    visible: Array | None = None
    """[2, T]: the first entry of the encoder's pages that each token sees, and their number."""

    def add_to(self, batch: ForwardBatch, staged: ImageInputs[Tensor]) -> ForwardBatch:
        if self.visible is not None:
            assert staged.encoder_pages is not None and staged.after_image is not None
            states = None if self.features is None else self.features[0]
            first, counts = self.visible
            encoder = EncoderBatch(staged.encoder_pages, first, counts, staged.after_image, states, staged.new_pages)
            return replace(batch, images=ImageBatch(encoder=encoder))
        features = None
        if staged.token_indices is not None and self.features is not None:
            features = ImageFeatures(staged.token_indices, self.features)
        return replace(batch, images=ImageBatch(features, staged.rope_positions, self.blocks))


class _Chunk(NamedTuple):
    """A request's part of a step. `start` is its place among the step's tokens."""

    row: int
    request: Request
    images: PromptImages
    first: int
    end: int
    start: int


class Images(EngineExtension):
    """Images whose features take the place of tokens' embeddings, as in LLaVA, Qwen-VL and Gemma."""

    def __init__(self, encoder: ImageEncoder, layout: Layout, stats: Stats) -> None:
        self.encoder, self._stats, rows = encoder, stats, layout.requests + 1
        self._mrope, self._bidirectional = encoder.vision.mrope, layout.bidirectional
        self._ends = np.zeros(rows, np.int64)
        """By row: the position after its last image token, or 0."""
        self._shifts = np.zeros(rows, np.int32)
        """By row: the M-RoPE positions from there on, less the positions in the KV cache."""

    def weights(self) -> Iterable[Tensor]:
        return self.encoder.tower.parameters()

    def prepare(self, requests: Sequence[Request]) -> None:
        if any(request.images for request in requests) and not usable(self.encoder, "A request").tower.loaded:
            self.encoder.tower.load()

    def reset(self) -> None:
        self.encoder.restore_tower()

    def forget(self, adapter: int | None) -> None:
        self.encoder.forget(adapter)

    def atomic_span(self, request: Request, length: int) -> tuple[int, int] | None:
        return request.images.cut_at(length) if request.images and self._bidirectional else None

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        self._ends[row] = self._shifts[row] = 0
        if images := request.images:
            self._ends[row] = end = int(images.placed[-1][1][-1]) + 1
            self._shifts[row] = images.rope_offsets(end, end + 1)[0, 0] if self._mrope else 0

    def input_kind(self, plan: StepPlan, running: RunningBatch) -> InputKind:
        if not self._ends[plan.rows].any():
            return InputKind.NONE
        if any(chunk.images.within(chunk.first, chunk.end) for chunk in self._chunks(plan, running)):
            return InputKind.DYNAMIC
        return InputKind.STATIC if self._mrope else InputKind.NONE

    def step_inputs(self, plan: StepPlan, running: RunningBatch) -> ExtensionInputs:
        step = self._step(plan, running)
        return ExtensionInputs(step.inputs, step.add_to)

    def _step(self, plan: StepPlan, running: RunningBatch) -> ImageStep:
        chunks, rope = self._chunks(plan, running), None
        if self._mrope:
            rope = np.tile(self._shifts[plan.rows].repeat(plan.query_lens), (3, 1))
            for _, _, images, first, end, start in chunks:
                rope[:, start : start + end - first] = images.rope_offsets(first, end)
            rope += ranges(plan.num_computed, plan.query_lens).astype(np.int32)
        parts = [(chunk, *part) for chunk in chunks for part in chunk.images.within(chunk.first, chunk.end)]
        if not parts:
            return ImageStep(ImageInputs(rope_positions=rope))
        whole = self._features([(chunk.request.adapter, image) for chunk, image, _, _ in parts])
        features = torch.cat([image[:, tokens] for image, (_, _, tokens, _) in zip(whole, parts, strict=True)], 1)
        indices = [positions + chunk.start - chunk.first for chunk, _, _, positions in parts]
        blocks = np.array([(span[0], span[-1] + 1) for span in indices]) if self._bidirectional else None
        return ImageStep(ImageInputs(np.concatenate(indices), rope), features, blocks)

    def _features(self, requested: Sequence[tuple[int, Image]]) -> list[Tensor]:
        features, computed = self.encoder.features(requested)
        self._stats.computed_images += computed
        return features

    def _chunks(self, plan: StepPlan, running: RunningBatch) -> list[_Chunk]:
        """The step's chunks that start before the end of their request's last image."""
        if not len(indices := np.flatnonzero(plan.num_computed < self._ends[plan.rows])):
            return []
        columns = (plan.rows, plan.num_computed, plan.num_computed + plan.query_lens, cumsum_from_zero(plan.query_lens))
        chunks = []
        for row, first, end, start in zip(*(column[indices].tolist() for column in columns), strict=True):
            request = running.requests[row]
            assert request.images
            chunks.append(_Chunk(row, request, request.images, first, end, start))
        return chunks


def image_encoder(engine: Engine) -> ImageEncoder | None:
    """None for a model that takes only text."""
    return images.encoder if (images := engine.extension(Images)) else None


def vision_tower(engine: Engine) -> Tower | None:
    return encoder.tower if (encoder := image_encoder(engine)) else None


class CrossAttentionImages(Images):
    """Images that the text cross-attends to, by Mllama's rule.

    A token sees the last run of adjacent images that it has reached. Those before the first image see every tile, even
    padding. A row lists its tiles with the padding last, so that each token sees one stretch of the list.
    """

    def __init__(self, encoder: ImageEncoder, layout: Layout, stats: Stats) -> None:
        super().__init__(encoder, layout, stats)
        rows, self._tiles = layout.requests + 1, layout.image_tiles
        """The tiles of each image, padding included."""
        self._pages = np.zeros((rows, MAX_CROSS_IMAGES * self._tiles), np.int32)
        self._last_seen = np.zeros((2, rows), np.int64)
        self._capacity = layout.images
        self.reset()

    def reset(self) -> None:
        super().reset()
        self._pool = ImagePool(self._capacity)

    def can_admit(self, request: Request) -> bool:
        return not request.images or self._pool.fits([(request.adapter, key) for key in request.images.salt])

    def release(self, row: int, request: Request) -> None:
        self._pool.release(row)

    def admit(self, row: int, request: Request, running: RunningBatch) -> None:
        super().admit(row, request, running)
        self._last_seen[:, row] = 0
        if images := request.images:
            self._pool.hold(row, [(request.adapter, key) for key in images.salt])
            pages = np.array(self._pool.slots[row])[:, None] * self._tiles + np.arange(self._tiles)
            not_padding = np.arange(self._tiles) < np.array([[image.tiles] for image, _ in images.placed])
            self._pages[row, : pages.size] = np.concatenate([pages[not_padding], pages[~not_padding]])
            self._last_seen[:, row] = self._seen(images, self._ends[[row]])[:, 0]

    def input_kind(self, plan: StepPlan, running: RunningBatch) -> InputKind:
        if self._unwritten(plan, running):
            return InputKind.DYNAMIC
        return InputKind.STATIC if self._ends[plan.rows].any() else InputKind.NONE

    def _step(self, plan: StepPlan, running: RunningBatch) -> ImageStep:
        visible = self._last_seen[:, plan.rows].repeat(plan.query_lens, 1)
        after_image = (visible[1] > 0).astype(np.int32)
        for _, _, images, first, end, start in self._chunks(plan, running):
            tokens = slice(start, start + end - first)
            positions = np.arange(first, end)
            visible[:, tokens], after_image[tokens] = self._seen(images, positions), positions >= images.placed[0][1][0]
        visible[0] += (np.arange(len(plan.rows)) * self._pages.shape[1]).repeat(plan.query_lens)
        inputs = ImageInputs(encoder_pages=self._pages[plan.rows].ravel(), after_image=after_image)
        if not (new := self._unwritten(plan, running)):
            return ImageStep(inputs, visible=visible)
        states = torch.cat(self._features(list(new.values())), 1)
        self._pool.unwritten -= new.keys()
        pages = np.array(list(new))[:, None] * self._tiles + np.arange(self._tiles)
        return ImageStep(inputs._replace(new_pages=pages.ravel()), states, visible=visible)

    def _seen(self, images: PromptImages, positions: Array) -> Array:
        """[2, positions]: the first entry and the length of each one's stretch."""
        tiles = [image.tiles for image, _ in images.placed]
        indices = np.concatenate([token_positions for _, token_positions in images.placed])
        before = cumsum_from_zero(np.array(tiles))
        reached = indices.searchsorted(positions, "right")
        first = before[first_of_run(indices)[reached - 1]]
        return np.where(reached > 0, [first, before[reached] - first], [[0], [len(indices) * self._tiles]])

    def _unwritten(self, plan: StepPlan, running: RunningBatch) -> dict[int, tuple[int, Image]]:
        """The step's images that are not in their slots yet, each with its adapter."""
        pool, found = self._pool, dict[int, tuple[int, Image]]()
        for row in plan.rows[plan.num_decodes :].tolist() if pool.unwritten else ():
            if row in pool.slots and (images := (request := running.requests[row]).images):
                slots = zip(pool.slots[row], images.placed, strict=True)
                found |= {slot: (request.adapter, image) for slot, (image, _) in slots if slot in pool.unwritten}
        return found
