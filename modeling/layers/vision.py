"""How a vision-language family's images reach its language model. The tower itself is transformers' own."""

import re
from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.layers.weights import Drop


class Pixels(NamedTuple):
    """The unit that the vision tower encodes independently of the prompt: an image, or one tile or crop of it."""

    inputs: Mapping[str, Tensor]
    """The processor's outputs for this image. Those of several images join along their first axis."""
    tokens: int
    """How many placeholder tokens stand for the image."""
    grid: tuple[int, int] | None = None
    """For M-RoPE: its rows and columns of tokens."""
    tiles: int = 0
    """For cross-attention: how many of its tiles are not padding."""


class Vision:
    """Describes a family's vision tower, from the whole config.json. The config is parsed only when an image comes."""

    modules: tuple[str, ...]
    """The tower and the projector, as transformers' model calls them."""
    renames: ClassVar[Mapping[str, str]] = {}
    """Parts of the checkpoint's names that transformers' modules call otherwise."""
    inputs: tuple[str, ...] = ("pixel_values",)
    """The processor's outputs that `split` reads."""
    mrope: bool = False
    """Whether an image's tokens take their rotary positions from its `grid`."""
    packed: ClassVar[bool] = False
    """Whether the tower's attention takes its images and windows end to end, with their cumulative lengths."""
    reads_prompt: ClassVar[bool] = False
    """Whether the processor must see a whole prompt, as its result for an image may depend on what is around it."""
    float32: tuple[str, ...] = ()
    """Patterns for the names of the tower's weights that stay in float32, whatever the model's dtype."""
    refusal: str | None = None
    """Why the model takes no images, though it has a tower."""

    def __init__(self, raw: Mapping[str, Any], origin: str) -> None:
        self.raw, self.origin = raw, origin

    @classmethod
    def not_text(cls) -> Drop:
        """The weight rule that keeps the tower out of the language model."""
        return Drop(rf"^(model\.)?({'|'.join(cls.modules)})\.")

    @cached_property
    def config(self) -> Any:
        from transformers import CONFIG_MAPPING

        try:
            return CONFIG_MAPPING[self.raw["model_type"]].from_dict(deepcopy(dict(self.raw)))
        except Exception as error:  # transformers validates fields with errors of many kinds
            raise ModelingError(f"{self.origin} does not describe a vision tower: {error}") from error

    @cached_property
    def token_id(self) -> int:
        """The id of the image placeholder token."""
        token_id = self.raw.get("image_token_id", self.raw.get("image_token_index"))
        return self.config.image_token_id if token_id is None else token_id

    @property
    def batched(self) -> bool:
        """Whether several images are faster in one call of the tower than in one each."""
        return True

    def build(self) -> nn.Module:
        """transformers' model without its language side."""
        from transformers import AutoModel

        network = AutoModel.from_config(deepcopy(self.config))
        for name, _ in list(network.named_children()):
            if name not in self.modules:
                setattr(network, name, None)
        return network

    def name_of(self, stored: str) -> str | None:
        """What `build`'s network calls a checkpoint's tensor or module, or None if it is not the tower's."""
        name = re.sub(r"^(model\.)+", "", stored).replace("vision_tower.vision_model.", "vision_tower.")
        name = ".".join(self.renames.get(part, part) for part in name.split("."))
        return name if name.partition(".")[0] in self.modules else None

    def tensors(self, stored: str, tensor: Tensor) -> Mapping[str, Tensor]:
        """The tower's weights that a checkpoint's tensor gives."""
        return {name: tensor} if (name := self.name_of(stored)) else {}

    def split_prompts(self, inputs: Mapping[str, Tensor], placeholders: Array) -> list[Pixels]:
        """As `split`, where the prompts are at hand: `placeholders` marks those tokens in [rows, length]."""
        return self.split(inputs)

    def split(self, inputs: Mapping[str, Tensor]) -> list[Pixels]:
        """Cut a processor's outputs into images, in the order of their placeholders."""
        raise NotImplementedError

    def features(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        """[levels, tokens, hidden], from `network`: transformers' model without its language side."""
        return flat(network.get_image_features(**inputs, return_dict=True).pooler_output)[None]


def flat(features: Any) -> Tensor:
    """[tokens, hidden], from a batch or a sequence of images' features."""
    return torch.cat([image.flatten(0, -2) for image in ([features] if isinstance(features, Tensor) else features)])
