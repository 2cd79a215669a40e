"""QLoRA's double quantisation (Dettmers et al. 2023, section 3): the scales of NF4 are themselves rounded to 8 bits."""

from functools import cache

import torch
from torch import Tensor

from modeling.kernels.reference.quantisation import grouped
from modeling.loading.quantised.declared import NF4

_SCALES_PER_BLOCK = 256


@cache
def _dynamic_levels() -> Tensor:
    """bitsandbytes' 8-bit dynamic type. Each decade below 1 has half as many evenly spaced values as the one above."""
    edges = (torch.linspace(0.1, 1, 2 ** (6 - decade) + 1, device="cpu") / 10**decade for decade in range(7))
    positive = torch.cat([(edge[1:] + edge[:-1]) / 2 for edge in edges])
    return torch.cat([-positive, positive, positive.new_tensor([0, 1])]).sort().values


def with_rounded_scales(weight: Tensor) -> Tensor:
    """An [out, in] weight in float32, with each group stretched so that its NF4 scale is the doubly quantised one."""
    groups = grouped(weight.float().flatten(), NF4.group)
    scales = groups.abs().amax(-1)
    blocks = grouped(scales - scales.mean(), _SCALES_PER_BLOCK)
    peaks, levels = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30), _dynamic_levels().to(weight.device)
    rounded = levels[torch.bucketize(blocks / peaks, (levels[1:] + levels[:-1]) / 2)] * peaks
    stretch = (rounded.flatten()[: len(scales)] + scales.mean()) / scales.clamp(min=1e-30)
    return (groups * stretch[:, None]).flatten()[: weight.numel()].view(weight.shape)
