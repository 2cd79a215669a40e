"""Padded [batch, length] tensors, as transformers takes them, to and from our flat requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from modeling.api.hf.images import images_by_row
from modeling.api.text.prompts import PromptEncoder
from modeling.arrays import Array
from modeling.engine.engine import Engine
from modeling.engine.multimodal.prompt import PromptImages, find_images
from modeling.errors import ModelingError

_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class Padded(NamedTuple):
    """A padded batch, with the tokens, adapter slot and images of each row."""

    ids: torch.Tensor
    mask: Array
    rows: list[Array]
    """The tokens of each row that the mask keeps. Positions count these alone, wherever the padding is."""
    adapters: list[int]
    vocabulary: int
    images: list[PromptImages | None]

    def repeated(self, copies: int) -> Self:
        return self._replace(
            ids=self.ids.repeat_interleave(copies, 0),
            mask=self.mask.repeat(copies, 0),
            rows=[row for row in self.rows for _ in range(copies)],
            adapters=[adapter for adapter in self.adapters for _ in range(copies)],
            images=[images for images in self.images for _ in range(copies)],
        )


def integer_matrix(name: str, value: Any, shape: torch.Size | None = None) -> torch.Tensor:
    """`value` as int64, if it is a [batch, length] tensor of integers."""
    is_tensor = isinstance(value, torch.Tensor)
    if not is_tensor or value.dim() != 2 or value.dtype not in _INTEGERS or not value.numel():
        found = f"{value.dtype} of shape {list(value.shape)}" if is_tensor else f"a {type(value).__name__}"
        raise ModelingError(f"{name} must be a non-empty integer tensor of shape [batch, length], not {found}.")
    if shape is not None and value.shape != shape:
        raise ModelingError(f"{name} has shape {list(value.shape)}, but input_ids has {list(shape)}.")
    return value.long()


def unpad(
    engine: Engine,
    encoders: Sequence[PromptEncoder],
    ids: torch.Tensor,
    attention_mask: Any,
    image_inputs: Mapping[str, torch.Tensor],
) -> Padded:
    if len(sizes := sorted({encoder.vocabulary for encoder in encoders})) > 1:
        raise ModelingError(f"Adapters with vocabularies of {sizes} cannot share one tensor. Call score or complete.")
    mask = np.ones(ids.shape, bool)
    if attention_mask is not None:
        if isinstance(attention_mask, torch.Tensor) and not ((attention_mask == 0) | (attention_mask == 1)).all():
            raise ModelingError("attention_mask may hold only 0 and 1.")
        kept = attention_mask.long() if isinstance(attention_mask, torch.Tensor) else attention_mask
        mask = integer_matrix("attention_mask", kept, ids.shape).cpu().numpy() != 0
    host_ids, rows = ids.cpu().numpy(), []
    for index, images in enumerate(images_by_row(engine, image_inputs, host_ids, mask)):
        encoder = encoders[index]
        row = host_ids[index][mask[index]]
        what = f"row {index} of input_ids"
        rows.append(encoder.fitting(encoder.keyed(row, images, what) if images else encoder.ids(row, what), what))
    row_images = [find_images(row, encoder.images) for encoder, row in zip(encoders, rows, strict=True)]
    return Padded(ids, mask, rows, [encoder.adapter for encoder in encoders], sizes[0], row_images)
