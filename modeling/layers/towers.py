"""The kinds of vision tower, by what their processors make of an image."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from modeling.layers.vision import Pixels, Vision, flat


class Patches(Vision):
    """LLaVA and Mistral 3: a token for each patch. Pixtral takes any size, and its processor pads to the largest."""

    modules = ("vision_tower", "multi_modal_projector")
    inputs = ("pixel_values", "image_sizes")

    @property
    def batched(self) -> bool:
        return self.config.vision_config.model_type != "pixtral"  # It would mask one long sequence.

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        tower, images = self.config.vision_config, inputs["pixel_values"]
        side = tower.patch_size * getattr(self.config, "spatial_merge_size", 1)
        if tower.model_type == "pixtral":
            sizes = inputs["image_sizes"]
            return [
                Pixels({"pixel_values": image[None, :, :h, :w], "image_sizes": size[None]}, (h // side) * (w // side))
                for image, size, (h, w) in zip(images, sizes, sizes.tolist(), strict=True)
            ]
        class_token = "siglip" not in tower.model_type
        first_dropped = self.config.vision_feature_select_strategy == "default"
        tokens = (images.shape[2] // side) * (images.shape[3] // side) + class_token - first_dropped
        return [Pixels({"pixel_values": image[None]}, tokens) for image in images]


class Tiles(Vision):
    """Idefics3 and SmolVLM: an image is cut into tiles, and a row is padded with tiles of zeros."""

    modules = ("vision_model", "connector")
    inputs = ("pixel_values", "pixel_attention_mask")

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        tiles, side = inputs["pixel_values"].flatten(0, 1), self.config.vision_config.patch_size
        masks = inputs.get("pixel_attention_mask")
        masks = torch.ones_like(tiles[:, 0], dtype=torch.bool) if masks is None else masks.flatten(0, 1).bool()
        tokens = (tiles.shape[2] // side) * (tiles.shape[3] // side) // self.config.scale_factor**2
        return [
            Pixels({"pixel_values": tile[None, None], "pixel_attention_mask": mask[None, None]}, tokens)
            for tile, mask in zip(tiles, masks, strict=True)
            if tile.any()
        ]


class Grids(Vision):
    """Qwen: the patches of all images lie end to end. Qwen3-VL's DeepStack adds levels from within the tower."""

    modules: tuple[str, ...] = ("visual",)
    inputs = ("pixel_values", "image_grid_thw")
    mrope = packed = True

    @property
    def merge_size(self) -> int:
        """The side of the square of patches that becomes one token."""
        return self.config.vision_config.spatial_merge_size

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        grids, merged = inputs["image_grid_thw"], self.merge_size
        if (grids[:, 0] != 1).any() or (grids[:, 1:] % merged).any() or (grids < 1).any():
            raise ValueError(f"image_grid_thw must have one frame, and sides that are multiples of {merged}")
        images = zip(inputs["pixel_values"].split(grids.prod(1).tolist()), grids, grids[:, 1:] // merged, strict=True)
        return [
            Pixels(
                {"pixel_values": patches, "image_grid_thw": grid[None]},
                int(sides.prod()),
                tuple(sides.tolist()) if self.mrope else None,
            )
            for patches, grid, sides in images
        ]

    def features(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        output = network.get_image_features(**inputs, return_dict=True)
        return torch.stack([flat(level) for level in (output.pooler_output, *(output.get("deepstack_features") or ()))])


class PlainGrids(Grids):
    """GLM-5.3: Qwen's patches, whose tokens take their positions as text does."""

    mrope = False


class ConvGrids(PlainGrids):
    """LFM3-VL: convolutions over each image's grid of patches, between layers of attention."""

    modules = ("vision_tower", "multi_modal_projector")
    renames: ClassVar[Mapping[str, str]] = {
        "patchifier": "patch_embed",
        "q_layernorm": "q_norm",
        "k_layernorm": "k_norm",
    }

    def features(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """Unlike the others, this tower does not cast its pixels."""
        return super().features(network, {**inputs, "pixel_values": inputs["pixel_values"].to(network.dtype)})


class AdaptedGrids(PlainGrids):
    """Muse Glimmer: an adapter, a projection and a norm follow the tower."""

    modules = ("vision_tower", "vision_adapter", "vision_projection", "perception_emb_norm")

    @property
    def merge_size(self) -> int:
        return self.config.vision_config.merge_size


class Pooled(Vision):
    """Gemma 3: each image, or each crop of one, is pooled to the same number of tokens."""

    modules = ("vision_tower", "multi_modal_projector")

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        tokens = self.config.mm_tokens_per_image
        return [Pixels({"pixel_values": image[None]}, tokens) for image in inputs["pixel_values"]]


class PooledPatches(Vision):
    """Gemma 4: patches with their positions, padded to one number, and pooled in squares."""

    modules = ("vision_tower", "embed_vision")
    inputs = ("pixel_values", "image_position_ids")

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        positions, square = inputs["image_position_ids"], self.config.vision_config.pooling_kernel_size**2
        return [
            Pixels(
                {"pixel_values": patches[None], "image_position_ids": patch_positions[None]},
                int((patch_positions != -1).all(1).sum()) // square,
            )
            for patches, patch_positions in zip(inputs["pixel_values"], positions, strict=True)
        ]


class Encoder(Vision):
    """Mllama: an image has one placeholder, and its tiles are cross-attended to. Aspect ratio 0 is padding."""

    modules = ("vision_model", "multi_modal_projector")
    inputs = ("pixel_values", "aspect_ratio_ids", "aspect_ratio_mask")

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        images = zip(*(inputs[name].flatten(0, 1) for name in self.inputs), strict=True)
        return [
            Pixels({name: x[None, None] for name, x in image.items()}, 1, tiles=int(image["aspect_ratio_mask"].sum()))
            for image in (dict(zip(self.inputs, tensors, strict=True)) for tensors in images)
            if image["aspect_ratio_ids"]
        ]

    def features(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        return flat(network.multi_modal_projector(network.vision_model(**inputs).last_hidden_state))[None]
