"""Random inputs for any image-text type's tiny config, laid out as its processor lays them out."""

import inspect
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from tests.support.agreement import FLOAT32_BOUND, assert_close
from tests.support.setups import assert_idle, load
from tests.support.tiny import tokens

GRIDS = [(2, 3), (4, 1), (1, 2)]
"""For the types that take any size: the rows and columns of an image's tokens."""


def _first(size):
    return size[0] if isinstance(size, list | tuple) else size


def _patch_shape(config):
    tower = config.vision_config
    if config.model_type in ("kimi_k25", "paddleocr_vl"):
        return 3, tower.patch_size, tower.patch_size
    frames = getattr(tower, "temporal_patch_size", getattr(tower, "patch_temporal", 1))
    return (3 * frames * tower.patch_size**2,)


def _image(model, number):
    """The inputs for one image, which depend on `number` alone."""
    config, takes = model.config, inspect.signature(model.forward).parameters
    tower, (rows, columns) = getattr(config, "vision_config", None) or config, GRIDS[number % len(GRIDS)]
    generator = torch.Generator().manual_seed(number)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    if "image_grid_thw" in takes:
        inputs = {"pixel_values": draw(4 * rows * columns, *_patch_shape(config))}
        inputs["image_grid_thw"] = torch.tensor([[1, 2 * rows, 2 * columns]])
        return inputs | ({"image_merge_sizes": torch.tensor([2])} if "image_merge_sizes" in takes else {})
    if tower.model_type == "pixtral":
        size = (8 * min(rows, 2), 8 * min(columns, 2))
        return {
            "pixel_values": F.pad(draw(1, 3, *size), (0, 16 - size[1], 0, 16 - size[0])),
            "image_sizes": torch.tensor([size]),
        }
    if config.model_type in ("apertus1p5", "emu3"):
        return {"pixel_values": draw(1, 3, 32, 32), "image_sizes": torch.tensor([[32, 32]])}
    if config.model_type == "fuyu":
        return {"pixel_values": draw(1, 5, 3 * config.patch_size**2)}
    side = _first(getattr(tower, "sam_config", tower).image_size)
    if hasattr(config, "image_grid_pinpoints"):
        return {
            "pixel_values": draw(1, 3, 3, side, side),
            "image_sizes": torch.tensor([[[16, 30], [32, 12]][number % 2]]),
        }
    if "pixel_attention_mask" in takes:
        return {"pixel_values": draw(1, 1, 3, side, side)}
    inputs = {"pixel_values": draw(1, 3, side, side)}
    if "pixel_values_local" in takes:
        inputs |= {
            "pixel_values_local": draw(number % 2 + 1, 3, side, side),
            "num_local_patches": torch.tensor([number % 2 + 1]),
        }
    return inputs | ({"high_res_pixel_values": draw(1, 3, side, side)} if "high_res_pixel_values" in takes else {})


def _joined(model, rows):
    """The images of a batch's rows."""
    images = [image for row in rows for image in row]
    if not images:
        return {}
    if "pixel_attention_mask" not in inspect.signature(model.forward).parameters:
        return {name: torch.cat([image[name] for image in images]) for name in images[0]}
    most, blank = max(map(len, rows)), 0 * images[0]["pixel_values"]
    padded = [[image["pixel_values"] for image in row] + [blank] * (most - len(row)) for row in rows]
    inputs = {"pixel_values": torch.cat([torch.cat(row, 1) for row in padded])}
    if model.config.model_type == "granite_docling":
        inputs["pixel_attention_mask"] = inputs["pixel_values"].flatten(2).any(2)
    return inputs


@torch.no_grad()
def _token_count(model, image):
    owner = model.base_model if hasattr(model.base_model, "get_image_features") else model
    inputs = _joined(model, [[image]])
    if model.config.model_type == "aria":
        inputs["vision_feature_layer"] = model.config.vision_feature_layer
    output = owner.get_image_features(**inputs, return_dict=True)
    features = output.get("pooler_output", output.get("last_hidden_state"))
    if model.config.model_type == "granite4_vision":
        features = output.deepstack_features[0][1]
    width = model.get_input_embeddings().weight.shape[1]
    return sum(part.numel() for part in features) // width


@dataclass
class Prompts:
    """Makes batches for a transformers model. A row is a list of parts: an image's number, or a list of ids."""

    model: torch.nn.Module

    def __call__(self, *rows):
        config, ids, images = self.model.config, [], []
        opening = [token for token in [getattr(config, "vision_start_token_id", None)] if token]
        for row in rows:
            ids.append([])
            images.append([_image(self.model, part) for part in row if isinstance(part, int)])
            counts = iter([_token_count(self.model, image) for image in images[-1]])
            for part in row:
                ids[-1] += [*opening, *[config.image_token_id] * next(counts)] if isinstance(part, int) else part
        longest = max(map(len, ids))
        inputs = {"input_ids": torch.tensor([[0] * (longest - len(row)) + row for row in ids])}
        inputs["attention_mask"] = (inputs["input_ids"] != 0).long()
        for name in inspect.signature(self.model.forward).parameters.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (inputs["input_ids"] == config.image_token_id).long()
        return inputs | _joined(self.model, images)


ROWS = [
    [tokens(3, 0), 0, tokens(2, 1), 1, tokens(4, 2)],
    [tokens(7, 3)],
    [tokens(3, 0), 0, tokens(5, 4)],
    [tokens(3, 0), 6, tokens(5, 4)],
]
"""Two images of unequal size, no image, a shared start, and the same text around another image of that size."""


@torch.no_grad()
def assert_takes_images(lm, oracle, steps=10):
    """A batch of `ROWS` against each row alone: logits, and then `generate`, which finds the images in the cache."""
    prompts = Prompts(oracle)
    batch = {name: value.to(lm.device) for name, value in prompts(*ROWS).items()}
    logits, computed = lm(**batch).logits, lm.stats.computed_images
    options = {"max_new_tokens": steps, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    options |= {"return_dict_in_generate": True, "output_logits": True}
    options["suppress_tokens"] = list(range(240, 260))  # transformers takes a generated placeholder for an image.
    reused, found = lm.stats.reused_tokens, lm.generate(**batch, **options)
    assert lm.stats.computed_images == computed >= 3
    assert lm.stats.reused_tokens - reused >= batch["attention_mask"].sum() - 2 * len(ROWS)
    for index, row in enumerate(ROWS):
        expected = oracle(**prompts(row), use_cache=False).logits[0]
        assert_close(logits[index, -len(expected) :], expected)
        generated = oracle.generate(**prompts(row), **options)
        assert found.sequences[index, -steps:].tolist() == generated.sequences[0, -steps:].tolist()
        assert_close(torch.stack(found.logits)[:, index], torch.cat(generated.logits))
    assert (logits[2, -1] - logits[3, -1]).abs().max() > 100 * FLOAT32_BOUND, "The image has no effect on the text."
    assert_idle(lm)


@torch.no_grad()
def assert_takes_images_in_bfloat16(tiny):
    inputs = Prompts(tiny.oracle)(ROWS[0])
    rival = type(tiny.oracle).from_pretrained(tiny.folder, dtype=torch.bfloat16)
    with load(tiny.folder, dtype=torch.bfloat16) as lm:
        found = lm(**inputs).logits
    exact = tiny.oracle(**inputs, use_cache=False).logits
    # Not every tower casts its pixels, and some stay in float32.
    dtype = next((layer.weight.dtype for layer in rival.modules() if isinstance(layer, torch.nn.Conv2d)), rival.dtype)
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    assert_close(found, exact, rival(**inputs, use_cache=False).logits.float())
