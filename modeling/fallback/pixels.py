"""Cuts the outputs of any processor into images, and finds from the prompts how many tokens each one has.

A wrong count cannot pass: the wrapper compares it with the tower's features.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array
from modeling.layers.towers import Patches
from modeling.layers.vision import Pixels, Vision

PLACEHOLDERS = "input_ids"
"""Among an image's inputs: its placeholder tokens."""
Inputs: TypeAlias = Mapping[str, Tensor]


def cut_into_images(
    vision: Vision, inputs: Inputs, placeholders: Array, count_tokens: Callable[[Inputs], int]
) -> list[Pixels]:
    """`placeholders` marks their tokens in [rows, length]. `count_tokens` is slow, and asked if those do not tell.

    The images of a single prompt stay one if their layout is not a known one.
    """
    if not (total := int(placeholders.sum())):
        raise ValueError("the text has no placeholder for them")
    if getattr(getattr(vision.config, "vision_config", None), "model_type", None) == "pixtral":
        pixels = Patches(vision.raw, vision.origin).split(inputs)
        return [_image(vision, image.inputs, image.tokens) for image in pixels]
    if inputs.keys() == {"pixel_values"} and inputs["pixel_values"].dim() == 2:  # Fuyu: a token for each patch.
        rows = inputs["pixel_values"].split(placeholders.sum(1).tolist())
        return [_image(vision, {"pixel_values": patches}, len(patches)) for patches in rows if len(patches)]
    images = _units(inputs)
    if counts := _counts(images, placeholders) or _asked(count_tokens, images):
        return [_image(vision, image, count) for image, count in zip(images, counts, strict=True)]
    if vision.mrope or placeholders.any(1).sum() > 1:
        raise ValueError("they cannot be divided among the prompts. Pass one prompt a call")
    return [_image(vision, inputs, total)]


def _image(vision: Vision, inputs: Inputs, tokens: int) -> Pixels:
    grid = None
    if vision.mrope:
        frames, *sides = inputs["image_grid_thw"][0].tolist()
        rows, columns = (side // vision.config.vision_config.spatial_merge_size for side in sides)
        if frames != 1 or rows * columns != tokens:
            raise ValueError(f"an image with the image_grid_thw {[frames, *sides]} has {tokens} placeholders")
        grid = rows, columns
    return Pixels({**inputs, PLACEHOLDERS: torch.full((tokens,), vision.token_id)}, tokens, grid)


def _units(inputs: Inputs) -> list[Inputs]:
    """The images or tiles that the tower encodes each by itself, or none if the layout is not a known one."""
    pixels = inputs["pixel_values"]
    if pixels.dim() == 5 and inputs.keys() <= {"pixel_values", "pixel_attention_mask"}:
        return _tiles(inputs)
    rows: dict[str, Sequence[int]] = {}
    if "image_grid_thw" in inputs:
        rows["pixel_values"] = inputs["image_grid_thw"].prod(1).tolist()
    if "num_local_patches" in inputs:
        rows["pixel_values_local"] = inputs["num_local_patches"].tolist()
    if "batch_num_images" in inputs:  # LLaVA-OneVision treats an image in another way if its prompt has more.
        company = inputs["batch_num_images"]
        inputs = {**inputs, "batch_num_images": company.repeat_interleave(company)}
    count = len(rows.get("pixel_values", pixels))
    if any(x.dim() == 0 or len(x) != sum(rows.get(name, [count])) for name, x in inputs.items()):
        return []
    parts = {name: x.split(rows.get(name, 1)) for name, x in inputs.items()}
    return [{name: own[i] for name, own in parts.items() if len(own[i])} for i in range(count)]


def _tiles(inputs: Inputs) -> list[Inputs]:
    """[prompts, tiles, ...], in which a prompt is padded with tiles that are masked or all zeros."""
    tiles = {name: x.flatten(0, 1) for name, x in inputs.items()}
    mask = tiles.get("pixel_attention_mask")
    real = mask if mask is not None and mask.dim() == 1 else tiles["pixel_values"].flatten(1).any(1)
    return [{name: x[i][None, None] for name, x in tiles.items()} for i in real.nonzero()[:, 0].tolist()]


def _counts(images: Sequence[Inputs], placeholders: Array) -> list[int] | None:
    if not images:
        return None
    total = int(placeholders.sum())
    if len({_geometry(image) for image in images}) == 1:
        return None if total % len(images) else [total // len(images)] * len(images)
    edges = np.flatnonzero(np.diff(np.pad(placeholders, ((0, 0), (1, 1))).ravel()))
    by_run, by_row = edges[1::2] - edges[::2], placeholders.sum(1)[placeholders.any(1)]
    if len(by_row) == len(images):
        return by_row.tolist()
    crops = [1 + int(image.get("num_local_patches", 0)) for image in images]
    for runs in ([1] * len(images), crops):  # Step 3.7 has a run for each crop.
        if sum(runs) == len(by_run):
            return np.add.reduceat(by_run, np.cumsum(runs) - runs).tolist()
    if "image_grid_thw" in images[0]:
        patches = np.array([len(image["pixel_values"]) for image in images])
        return None if (patches * total % patches.sum()).any() else (patches * total // patches.sum()).tolist()
    return None


def _asked(count_tokens: Callable[[Inputs], int], images: Sequence[Inputs]) -> list[int] | None:
    try:
        return [*map(count_tokens, images)]
    except (RuntimeError, TypeError):  # This tower needs values to run.
        return None


def _geometry(image: Inputs) -> tuple[object, ...]:
    """What the number of an image's tokens may depend on."""
    return tuple(
        (name, x.shape, None if x.is_floating_point() or "mask" in name else x.numpy().tobytes())
        for name, x in image.items()
    )
