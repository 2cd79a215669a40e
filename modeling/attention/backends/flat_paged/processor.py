"""Builds a step's padded shapes, biases and block mapping on the CPU, from lengths and page numbers alone.

B requests, S queries, C context columns, N blocks, P tokens in a page. A bias is 0 or -inf.
"""

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, segment_indices
from modeling.attention import Plan, copied, matched
from modeling.attention.backends.flat_paged.config import FlatPagedConfig


class PromptMetadata(Plan):
    """Requests of one bucket. Their keys are [C context columns | S new columns]."""

    tokens: Tensor = copied()
    """[B, S]: indices into the step's tokens. Padding repeats a real one."""
    targets: Tensor = copied()
    """[B, S]: the same, with padding sent to one row past the step's tokens."""
    block_list: Tensor = copied()
    """[B, C / P]"""
    context_lens: Tensor = copied()
    """[B]: the context columns that hold a token."""
    attn_bias: Tensor | None = copied()
    """[B, 1, S, C + S], with the window if there is one. None where the kernel's own flags say it all."""
    kernel_window: int | None = matched()


class DecodeMetadata(Plan):
    """The blocks of all one-token requests in one flat list."""

    tokens: Tensor = copied()
    targets: Tensor = copied()
    block_list: Tensor = copied()
    """[N]: padding is page 0."""
    block_groups: Tensor = copied()
    """[N]: the request of each block, or -1."""
    block_usage: Tensor = copied()
    """[N]: the columns that hold a token, or 1 for padding, which keeps its row finite."""
    block_mapping: Tensor = copied()
    """[N, B]: the one-hot form of `block_groups`."""
    block_distances: Tensor = copied()
    """[N]: the position of a block's first key, less that of its query."""
    attn_bias: Tensor = copied()
    """[N, P]"""


def _bias(visible: Array) -> Tensor:
    return torch.from_numpy(np.where(visible, np.float32(0), np.float32(-np.inf)))


def _padded(values: Array, size: int, fill: int) -> Array:
    return np.pad(values, (0, size - len(values)), constant_values=fill)


class MetadataProcessor:
    """Builds a step's metadata. It needs no model, runner or device, so it can run ahead of the step.

    Token p of request i lies in `pages[starts[i] + p // page_size]`. With a window, only the pages that it touches are
    listed, and the first of them is masked where it reaches further back.
    """

    def __init__(self, config: FlatPagedConfig) -> None:
        self.config = config

    def process(
        self, q_lens: Array, kv_lens: Array, pages: Array, starts: Array, page_size: int, window: int | None
    ) -> tuple[list[PromptMetadata], DecodeMetadata | None]:
        offsets = cumsum_from_zero(q_lens)
        cached = kv_lens - q_lens
        first = np.maximum(cached - window + 1, 0) // page_size if window else np.zeros_like(cached)
        # From here on, a request begins with the first page that it can see.
        columns = (offsets[:-1], q_lens, cached - first * page_size, starts + first)
        buckets: dict[tuple[int, ...], list[int]] = {}
        for index in np.flatnonzero(q_lens > 1).tolist():
            bucket = self.config.prompt_bucket(1, q_lens[index], ceil_div(columns[2][index], page_size))
            buckets.setdefault(bucket, []).append(index)
        shared = (pages, page_size, window, int(offsets[-1]))
        prompts = [self._prompts(np.stack(columns)[:, chosen], *shared) for chosen in buckets.values()]
        return prompts, self._decode(np.stack(columns)[:, q_lens == 1], *shared) if (q_lens == 1).any() else None

    def _prompts(self, columns: Array, pages: Array, page_size: int, window: int | None, spare: int) -> PromptMetadata:
        requests = columns.shape[1]
        count, height, blocks = self.config.prompt_bucket(
            requests, int(columns[1].max()), int(ceil_div(columns[2].max(), page_size))
        )
        offsets, q_lens, cached, starts = columns[:, np.minimum(np.arange(count), requests - 1), None]
        query, block = np.arange(height), np.minimum(np.arange(blocks), ceil_div(cached, page_size) - 1)
        not_padding = (query < q_lens) & (np.arange(count) < requests)[:, None]

        kernel_window = window if window and self.config.kernel_applies_window(height, blocks) else None
        bias = None
        if blocks or not self.config.fused_sdpa or window != kernel_window:
            column = np.arange(blocks * page_size)
            keys = np.concatenate([np.where(column < cached, column, np.iinfo(np.int32).max), cached + query], 1)
            distance = (cached + query).astype(np.int32)[:, :, None] - keys.astype(np.int32)[:, None]
            bias = _bias((distance >= 0) & (distance < window) if window else distance >= 0)[:, None]
        tokens = offsets + np.minimum(query, q_lens - 1)
        return PromptMetadata(
            tokens=torch.from_numpy(tokens),
            targets=torch.from_numpy(np.where(not_padding, tokens, spare)),
            block_list=torch.from_numpy(pages[starts + block].astype(np.int64)),
            context_lens=torch.from_numpy(cached[:, 0].copy()),
            attn_bias=bias,
            kernel_window=kernel_window,
        )

    def _decode(self, columns: Array, pages: Array, page_size: int, window: int | None, spare: int) -> DecodeMetadata:
        offsets, _, position, starts = columns
        group, block = segment_indices(position // page_size + 1)
        count, _, blocks = self.config.decode_bucket(len(offsets), len(group))
        groups = _padded(group, blocks, -1)
        distances = _padded(block * page_size - position[group], blocks, 0)
        usage = np.minimum(1 - distances, page_size)
        column = np.arange(page_size)
        visible = column < usage[:, None]
        return DecodeMetadata(
            tokens=torch.from_numpy(_padded(offsets, count, 0)),
            targets=torch.from_numpy(_padded(offsets, count, spare)),
            block_list=torch.from_numpy(_padded(pages[starts[group] + block].astype(np.int64), blocks, 0)),
            block_groups=torch.from_numpy(groups),
            block_usage=torch.from_numpy(usage),
            block_mapping=torch.from_numpy(groups[:, None] == np.arange(count)).float(),
            block_distances=torch.from_numpy(distances),
            attn_bias=_bias(visible & (distances[:, None] + column > -window) if window else visible),
        )
