"""A linear layer and its unmerged adapters in one kernel."""

from functools import partial

import torch
from torch import Tensor

from modeling.kernels.cpu.linear import linear, try_linear
from modeling.kernels.cpu.norm import normalise
from modeling.kernels.cpu.operands import fits
from modeling.kernels.reference import lora as reference
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.lora import LoRAWeights, RankSpans, TokenAdapters
from modeling.kernels.reference.norm import Normalisation


def adapted_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    norm: Normalisation | None,
    activation: Activation | None,
    residual: Tensor | None,
    change: LoRAWeights,
    adapters: TokenAdapters | None,
    spans: RankSpans,
) -> Tensor:
    (down, up, dora_scale, *_), shape, dtype = change, x.shape, x.dtype
    outputs, rank = up.shape
    fit = (
        dora_scale is None
        and rank % 2 == 0
        and fits(down, (rank, shape[-1]), dtype)
        and fits(up, (outputs, rank), dtype)
    )
    if fit and (adapters is None or fits(adapters.indices, shape[:1], torch.int32)):
        own = (adapters.indices.data_ptr(), adapters.starts.data_ptr()) if adapters else (0, 0)
        lora = down.data_ptr(), up.data_ptr(), rank, *own, spans.bounds.data_ptr()
        out = try_linear(x, weight, bias, norm, activation, residual, lora)
        if out is not None:
            return out
    base = partial(linear, weight=weight, bias=bias)
    return reference.lora_linear(
        base, x if norm is None else normalise(x, norm), change, adapters, activation, residual
    )
