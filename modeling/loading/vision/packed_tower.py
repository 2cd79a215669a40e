"""Faster attention for vision towers such as Qwen's, which lay all images and their windows end to end.

Without FlashAttention, transformers attends to each window in a call of its own: thousands for a batch of images.
"""

from functools import lru_cache
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from modeling.arrays import upload

NAME = "modeling_flash_packed"
"""transformers hands the cumulative lengths only to an attention function that has "flash" in its name."""
_NOT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""cuDNN builds a kernel for each new shape, and every batch of images has new ones."""


def speed_up(network: Any) -> None:
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    network.config.vision_config._attn_implementation = NAME


@lru_cache(2)  # The layers of a call share two tensors of lengths: those of the images and those of the windows.
def _equal_lengths(cumulative: Tensor) -> list[Tensor]:
    """For each length, the tokens of the sequences that have it: [sequences, length]."""
    bounds = cumulative.cpu().numpy()
    starts = bounds[:-1]
    lengths = np.diff(bounds)
    return [upload(starts[lengths == n, None] + np.arange(n), cumulative.device) for n in np.unique(lengths) if n]


def _attend(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *, scaling: float, cu_seq_lens_q: Tensor, **_: Any
) -> tuple[Tensor, None]:
    """q, k and v are [1, heads, tokens, size]. Returns [1, tokens, heads, size]."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if (group := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
    out = q.new_empty(q.shape)
    with sdpa_kernel(_NOT_CUDNN):
        for tokens in _equal_lengths(cu_seq_lens_q):
            queries, keys, values = (x[tokens].transpose(1, 2) for x in (q, k, v))
            out[tokens] = F.scaled_dot_product_attention(queries, keys, values, scale=scaling).transpose(1, 2)
    return out[None], None
