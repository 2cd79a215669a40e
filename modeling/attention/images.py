"""The part of a `ForwardBatch` that describes its images: features, M-RoPE positions, and cross-attention tiles."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from modeling.arrays import Array


@dataclass(frozen=True)
class ImageFeatures:
    """The vision tower's outputs for the step's tokens at `token_indices`."""

    token_indices: Tensor
    """[N], int64"""
    levels: Tensor
    """[levels, N, hidden]. The first replaces the tokens' embeddings. Any others are the model's to use."""


@dataclass(frozen=True)
class EncoderBatch:
    """The image tiles that a step's tokens cross-attend to. A tile is a page of `PerImage` state."""

    pages: Tensor
    """int32: the requests' lists of tiles, end to end."""
    first_host: Array
    """[T]: each token sees `counts_host` tiles, from this entry of `pages` on."""
    counts_host: Array
    """[T]: 0 for the tokens of a request without images."""
    after_image: Tensor
    """[T], int32: 1 from a request's first image on."""
    states: Tensor | None = None
    """[tiles * tokens of a tile, hidden]: the tower's outputs for the tiles that are not in the cache yet."""
    new_pages: Tensor | None = None
    """[tiles], int64: where their keys and values go."""

    def runs(self) -> tuple[Array, Array]:
        """The first token and the length of each run of tokens that see the same tiles, and at least one."""
        changes = np.diff(self.first_host, prepend=-1) | np.diff(self.counts_host, prepend=-1)
        starts = np.flatnonzero(changes)
        seeing = self.counts_host[starts] > 0
        return starts[seeing], np.diff(starts, append=len(changes))[seeing]


@dataclass(frozen=True)
class ImageBatch:
    features: ImageFeatures | None = None
    rope_positions: Tensor | None = None
    """[3, T], int32: the M-RoPE positions. None where all three are `ForwardBatch.positions`."""
    blocks_host: Array | None = None
    """[blocks, 2]: rising ranges of the step's tokens that attend both ways. No block is cut by the step."""
    encoder: EncoderBatch | None = None


NO_IMAGES = ImageBatch()
