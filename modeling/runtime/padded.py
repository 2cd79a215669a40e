"""Padded [batch, length] tensors, as transformers takes them, to and from our flat requests."""

from typing import Any, NamedTuple

import numpy as np
import torch

from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.runtime.prompts import Prompts


class Padded(NamedTuple):
    ids: torch.Tensor
    mask: Array
    rows: list[Array]
    """The tokens of each row that the mask keeps. Positions count these alone, wherever the padding is."""


def integer_matrix(name: str, value: Any, shape: torch.Size | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.dim() != 2 or value.is_floating_point() or not value.numel():
        found = (
            f"{value.dtype} of shape {list(value.shape)}"
            if isinstance(value, torch.Tensor)
            else f"a {type(value).__name__}"
        )
        raise ModelingError(f"{name} must be a non-empty integer tensor of shape [batch, length], not {found}.")
    if shape is not None and value.shape != shape:
        raise ModelingError(f"{name} has shape {list(value.shape)}, but input_ids has {list(shape)}.")
    return value


def unpad(prompts: Prompts, input_ids: Any, attention_mask: Any) -> Padded:
    ids = integer_matrix("input_ids", input_ids)
    mask = np.ones(ids.shape, bool)
    if attention_mask is not None:
        if isinstance(attention_mask, torch.Tensor) and not ((attention_mask == 0) | (attention_mask == 1)).all():
            raise ModelingError("attention_mask may hold only 0 and 1.")
        kept = attention_mask != 0 if isinstance(attention_mask, torch.Tensor) else attention_mask
        mask = integer_matrix("attention_mask", kept, ids.shape).cpu().numpy()
    rows = [
        prompts.fitting(prompts.ids(row[kept], f"row {index} of input_ids"), f"row {index} of input_ids")
        for index, (row, kept) in enumerate(zip(ids.cpu().numpy(), mask, strict=True))
    ]
    return Padded(ids, mask, rows)
