"""Runs the vision tower, and keeps its latest outputs: a chunk of prefill may end inside an image."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeAlias

import torch
from torch import Tensor

from modeling.arrays import upload
from modeling.engine.extension import RequestsFailed
from modeling.engine.multimodal.prompt import Image, new_keys
from modeling.engine.request import Request
from modeling.errors import ModelingError
from modeling.loading.vision.tower import Tower
from modeling.lora.manager import Adapters

CACHED_BYTES = 512 << 20
VALUES_A_CALL = 1 << 25
"""The most pixel values in one call of the tower. On the CPU, or if deterministic, each image has its own call."""

_Loaded: TypeAlias = tuple[Image, Mapping[str, Tensor]]


def _failed(images: Sequence[Image], problem: object) -> RequestsFailed:
    def has_one(request: Request) -> bool:
        return bool(request.images and any(image in images for image, _ in request.images.placed))

    return RequestsFailed(f"The vision tower cannot compute an image: {problem}", has_one)


class ImageEncoder:
    """The vision tower with its cache. `refusals` say why the backends cannot take images, if they cannot."""

    def __init__(self, tower: Tower, adapters: Adapters, invariant: bool, refusals: Sequence[str]) -> None:
        self.tower = tower
        self.vision = tower.vision
        self.refusals = [self.vision.refusal] if self.vision.refusal else refusals
        self.key_for = new_keys()
        self._adapters = adapters
        self._batched = not invariant and tower.device.asynchronous
        self._cached: OrderedDict[tuple[int, int], Tensor] = OrderedDict()
        """Image features by adapter slot and image key, least recently used first."""
        self._undo: list[Callable[[], object]] = []

    def forget(self, slot: int | None = None) -> None:
        """Drop the features of one adapter, or all."""
        for key in [key for key in self._cached if slot in (None, key[0])]:
            del self._cached[key]

    def restore_tower(self) -> None:
        """Take an adapter off the tower. After a fault, the engine calls this before all else."""
        for undo in reversed(self._undo):
            undo()
        self._undo.clear()

    def features(self, requested: Sequence[tuple[int, Image]]) -> tuple[list[Tensor], int]:
        """[levels, tokens, hidden] for each (adapter slot, image), and how many the tower had to compute."""
        loaded = self._adapters.loaded
        keys = [(slot if slot and loaded[slot].tensors.tower else 0, image.key) for slot, image in requested]
        missing = {key: image for key, (_, image) in zip(keys, requested, strict=True) if key not in self._cached}
        for slot in sorted({slot for slot, _ in missing}):
            if slot and (adapter := loaded[slot].tensors.tower):
                adapter.apply(self.tower.network, self._undo)
            for call in self._calls([image for key, image in missing.items() if key[0] == slot]):
                for (image, _), features in zip(call, self._run(call), strict=True):
                    self._cached[slot, image.key] = features
            self.restore_tower()
        for key in keys:
            self._cached.move_to_end(key)
        size = sum(cached.nbytes for cached in self._cached.values())
        in_use = len(set(keys))
        while size > CACHED_BYTES and len(self._cached) > in_use:
            size -= self._cached.popitem(last=False)[1].nbytes
        return [self._cached[key] for key in keys], len(missing)

    def _calls(self, images: Sequence[Image]) -> Iterator[list[_Loaded]]:
        """Group the images into calls of the tower."""
        call, size, call_shapes = list[_Loaded](), 0, None
        with ThreadPoolExecutor(min(len(images), torch.get_num_threads())) as threads:
            for image, inputs in zip(images, threads.map(_load, images), strict=True):
                values = inputs["pixel_values"].numel()
                shapes = {n: (t.shape[1:], t.dtype) for n, t in inputs.items()}
                if call and not (
                    self._batched and self.vision.batched and shapes == call_shapes and size + values <= VALUES_A_CALL
                ):
                    yield call
                    call, size = [], 0
                call.append((image, inputs))
                size, call_shapes = size + values, shapes
        yield call

    def _run(self, call: Sequence[_Loaded]) -> list[Tensor]:
        tower, images = self.tower, [image for image, _ in call]
        inputs = {n: torch.cat([upload(pixels[n], tower.device.torch) for _, pixels in call]) for n in call[0][1]}
        try:
            features = self.vision.features(tower.network, inputs).to(tower.dtype)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError, IndexError) as error:
            raise _failed(images, error) from error
        if images[0].tiles:
            return [part.clone() for part in features.chunk(len(images), 1)]
        if features.shape[1] != sum(counts := [image.tokens for image in images]):
            raise _failed(images, f"it gives {features.shape[1]} tokens for {sum(counts)} placeholders.")
        return [part.clone() for part in features.split(counts, 1)]


def _load(image: Image) -> Mapping[str, Tensor]:
    try:
        return image.load()
    except ModelingError as error:
        raise _failed([image], error) from error


def usable(encoder: ImageEncoder | None, what: str) -> ImageEncoder:
    if encoder is None:
        raise ModelingError(f"{what} has an image, but this model takes only text.")
    if encoder.refusals:
        raise ModelingError(f"{what} has an image, but {'; '.join(encoder.refusals)}.")
    return encoder
