"""A processor's outputs, as keywords of `forward` and `generate`."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.api.images.reader import as_image, rename_pixel_values
from modeling.arrays import Array, cumsum_from_zero
from modeling.engine.engine import Engine
from modeling.engine.multimodal.encoder import usable
from modeling.engine.multimodal.inputs import image_encoder
from modeling.engine.multimodal.prompt import Image, digest_of, first_of_run
from modeling.errors import ModelingError

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_DERIVED = (*_TOKEN_TYPES, "cross_attention_mask")
"""Processor outputs that follow from the ids, and are only checked."""


def take_image_inputs(engine: Engine, options: dict[str, Any]) -> dict[str, Tensor]:
    """Remove the image processor's outputs from `options`, and return them."""
    encoder = image_encoder(engine)
    rename_pixel_values(options)
    if options.get("pixel_values") is not None:
        usable(encoder, "The batch")
    names = (*encoder.vision.inputs, *_DERIVED) if encoder else ("pixel_values",)
    given = {name: value for name in names if (value := options.pop(name, None)) is not None}
    for name, value in given.items():
        if not isinstance(value, Tensor):
            raise ModelingError(f'{name} must be a tensor. Call the processor with return_tensors="pt".')
    return {name: value.detach().cpu() for name, value in given.items()}


def images_by_row(engine: Engine, inputs: Mapping[str, Tensor], ids: Array, mask: Array) -> list[list[Image]]:
    """The images of each row. As in transformers, the batch's images go to its placeholders in order."""
    if (encoder := image_encoder(engine)) is None or encoder.vision.refusal:
        return [[] for _ in ids]
    placeholders = (ids == encoder.vision.token_id) & mask
    if "pixel_values" not in inputs:
        if (runs := (placeholders[:, 1:] & placeholders[:, :-1]).any(1)).any():  # A lone one may have been generated.
            raise ModelingError(
                f"row {runs.argmax()} of input_ids has image placeholders, but there are no pixel_values."
            )
        _check_token_types(inputs, np.zeros_like(mask), mask)
        return [[] for _ in ids]
    if not inputs["pixel_values"].is_floating_point():
        raise ModelingError(f"pixel_values must be the processor's floats, not {inputs['pixel_values'].dtype}.")
    try:
        pixels = encoder.vision.split_prompts(inputs, placeholders)
    except KeyError as error:
        raise ModelingError(f"pixel_values need {error.args[0]}, which the processor gives with them.") from error
    except (IndexError, RuntimeError, TypeError, ValueError) as error:
        raise ModelingError(f"pixel_values are not as this model's processor gives them: {error}") from error
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        digested = zip(pixels, threads.map(digest_of, pixels), strict=True)
        images = [as_image(encoder, part, digest, partial(dict, part.inputs)) for part, digest in digested]
    image_ends = cumsum_from_zero(np.array([image.tokens for image in images], np.int64))
    row_ends = cumsum_from_zero(placeholders.sum(1))
    if (wrong := ~np.isin(row_ends[1:], image_ends)).any() or row_ends[-1] != image_ends[-1]:
        row = int(wrong.argmax()) if wrong.any() else len(ids) - 1
        raise ModelingError(
            f"row {row} of input_ids has {placeholders[row].sum()} image placeholders, which do not match its images. "
            f"In all there are {row_ends[-1]}, and the pixel_values make {image_ends[-1]} tokens. "
            "Was the text truncated?"
        )
    bounds = image_ends.searchsorted(row_ends).tolist()
    rows = [images[first:end] for first, end in pairwise(bounds)]
    if encoder.vision.mrope or engine.layout.bidirectional:
        _check_token_types(inputs, placeholders, mask)
        _check_runs(rows, placeholders, mask)
    if "cross_attention_mask" in inputs:
        _check_cross_attention(inputs["cross_attention_mask"].numpy() != 0, rows, placeholders, mask)
    return rows


def _check_token_types(inputs: Mapping[str, Tensor], placeholders: Array, mask: Array) -> None:
    for name in inputs.keys() & _TOKEN_TYPES:
        if inputs[name].shape != mask.shape or ((inputs[name].numpy() != placeholders) & mask).any():
            raise ModelingError(f"{name} must be 1 at the tokens of images, and 0 at the other input_ids.")


def _check_runs(rows: Sequence[Sequence[Image]], placeholders: Array, mask: Array) -> None:
    for row, images in enumerate(rows):
        counts = np.unique(first_of_run(np.flatnonzero(placeholders[row][mask[row]])), return_counts=True)[1]
        if counts.tolist() != [image.tokens for image in images]:
            raise ModelingError(f"row {row} of input_ids must have one run of placeholders for each of its images.")


def _check_cross_attention(given: Array, rows: Sequence[Sequence[Image]], placeholders: Array, mask: Array) -> None:
    if given.ndim != 4 or given.shape[:2] != mask.shape or given.shape[2] < max(map(len, rows)):
        raise ModelingError(f"cross_attention_mask must be [batch, length, images, tiles], not {list(given.shape)}.")
    for row, images in enumerate(rows):
        row_mask = given[row][mask[row]]
        indices = np.flatnonzero(placeholders[row][mask[row]])
        expected = np.zeros_like(row_mask)
        runs = first_of_run(indices)
        for number, image in enumerate(images):
            end = indices[runs > runs[number]].min(initial=len(row_mask))
            expected[indices[number] : end, number, : image.tiles] = True
        if (row_mask != expected).any():
            raise ModelingError(
                f"row {row} of cross_attention_mask is not the processor's. Others are not implemented."
            )
