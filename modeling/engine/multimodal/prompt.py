"""Images in prompts. The prefix cache knows an image by its content, which a negative id stands for.

A keyed prompt is a prompt that has that id in place of each of the image's placeholders.
"""

import hashlib
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array
from modeling.cache.layout import MAX_CROSS_IMAGES, Layout
from modeling.errors import ModelingError
from modeling.layers.vision import Pixels

REMEMBERED_IMAGES = 1 << 16
"""An image that has not come up among so many others gets a new key, and so is computed again."""


@dataclass(frozen=True, eq=False)
class Image:
    """An image, known by its content. `load` returns its pixel tensors, which it may have to make anew."""

    key: int
    digest: bytes
    token_id: int
    tokens: int
    grid: tuple[int, int] | None
    tiles: int
    load: Callable[[], Mapping[str, Tensor]]


NO_KEYS: Mapping[int, Image] = MappingProxyType({})


def digest_of(pixels: Pixels) -> bytes:
    digest = hashlib.sha256()
    for name, tensor in sorted(pixels.inputs.items()):
        digest.update(f"{name} {tensor.dtype} {tensor.shape}".encode())
        digest.update(tensor.contiguous().view(torch.uint8).numpy().data)
    return digest.digest()


def new_keys() -> Callable[[bytes], int]:
    """A function that gives each digest a key, and never gives that key to another."""
    keys = itertools.count(-1, -1)
    return lru_cache(REMEMBERED_IMAGES)(lambda _: next(keys))


def token_ids(keyed: Array, images: Mapping[int, Image]) -> Array:
    """The prompt as the tokenizer knows it."""
    return np.where(keyed < 0, next(iter(images.values())).token_id, keyed).astype(np.int32) if images else keyed


class PromptImages:
    """Where the images of a keyed prompt are. A request may compute only the start of it."""

    def __init__(self, keyed: Array, images: Mapping[int, Image]) -> None:
        self.keys, self.placed = keyed, list[tuple[Image, Array]]()
        """Each image with the positions of its tokens, in order."""
        positions = np.flatnonzero(keyed < 0)
        while len(positions):
            image = images[int(keyed[positions[0]])]
            self.placed.append((image, positions[: image.tokens]))
            positions = positions[image.tokens :]
        self.token_ids = token_ids(keyed, images)
        self.salt = tuple(image.key for image, _ in self.placed if image.tiles)
        """Part of the request's cache salt: with cross-attention, even the tokens before an image depend on it."""

    @property
    def content(self) -> tuple[bytes, ...]:
        return tuple(image.digest for image, _ in self.placed)

    def check_fits(self, layout: Layout) -> None:
        if len(self.salt) > MAX_CROSS_IMAGES:
            raise ModelingError(f"A request has {len(self.salt)} images, but the limit is {MAX_CROSS_IMAGES}.")
        if (count := len(set(self.salt))) > layout.images:
            raise ModelingError(
                f"A request has {count} images, but the cache holds {layout.images}. Raise memory_fraction."
            )
        largest = max(image.tokens for image, _ in self.placed)
        tokens_left = layout.window_pages * layout.page_size - layout.window - 2 * layout.page_size
        if layout.bidirectional and 0 < layout.window_pages < layout.pages and largest > tokens_left:
            raise ModelingError(
                f"An image of {largest:,} tokens is computed in one step, but the sliding-window layers have room for "
                f"{tokens_left:,}. Raise max_cache_tokens or memory_fraction."
            )

    def within(self, first: int, end: int) -> list[tuple[Image, slice, Array]]:
        """The images with tokens in [first, end), each with its own tokens that are, and their positions."""
        found = []
        for image, positions in self.placed:
            if (tokens := slice(*positions.searchsorted([first, end]).tolist())).stop > tokens.start:
                found.append((image, tokens, positions[tokens]))
        return found

    def cut_at(self, length: int) -> tuple[int, int] | None:
        """The first and the end position of the image, if there is one, that a prefix of `length` tokens cuts."""
        return next(
            (
                (int(token_positions[0]), int(token_positions[-1]) + 1)
                for _, token_positions in self.placed
                if token_positions[0] < length <= token_positions[-1]
            ),
            None,
        )

    def rope_offsets(self, first: int, end: int) -> Array:
        """[3, end - first]: M-RoPE's positions less the cache's. An image moves them on by its longer side."""
        offsets, shift = np.zeros((3, end - first), np.int32), 0
        for image, positions in self.placed:
            assert image.grid
            start, (rows, columns) = int(positions[0]), image.grid
            tokens = np.arange(max(first - start, 0), min(end - start, image.tokens))
            offsets[:, tokens + start - first] = (
                np.stack([0 * tokens, tokens // columns, tokens % columns]) + shift - tokens
            )
            shift += max(rows, columns) - image.tokens
            offsets[:, max(start + image.tokens - first, 0) :] = shift
        return offsets


def find_images(keyed: Array, images: Mapping[int, Image]) -> PromptImages | None:
    return PromptImages(keyed, images) if images and keyed.min() < 0 else None


def first_of_run(indices: Array) -> Array:
    """For each of the rising `indices`, the index of the first in its run of adjacent ones."""
    return np.maximum.accumulate(np.arange(len(indices)) * (np.diff(indices, prepend=-2) > 1))
