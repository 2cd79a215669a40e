"""The `Vision` of any image-text type: its tower is transformers' wrapper without the language model's weights."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from modeling.arrays import Array
from modeling.fallback import handover, network, sides
from modeling.fallback.image_probes import ImageFindings
from modeling.fallback.interface import RUN, select
from modeling.fallback.pixels import PLACEHOLDERS, cut_into_images
from modeling.fallback.weights import Names
from modeling.layers.vision import Pixels, Vision


class AnyVision(Vision):
    reads_prompt = True

    def __init__(self, config: Any, findings: ImageFindings, tower: tuple[str, ...], names: Names) -> None:
        super().__init__(config.to_dict(), f"this {config.model_type} model")
        self.config, self._names, self.float32 = deepcopy(config), names, names.float32
        self.modules, self.inputs, self.mrope = tower, findings.inputs or self.inputs, findings.mrope
        if findings.refusal:
            self.refusal = f"transformers' code for {config.model_type} runs only its text here, as {findings.refusal}"
        self.handover: handover.Handover | None = None
        """How the decoder takes the features. It is known once the tower has run."""

    @property
    def batched(self) -> bool:
        """Other inputs may describe the batch rather than each image, or make one long sequence of it."""
        return set(self.inputs) <= {"pixel_values", "image_grid_thw"}

    def build(self) -> nn.Module:
        wrapper = network.model_class(self.config).from_config(deepcopy(self.config), trust_remote_code=False)
        sides.remove_language_weights(wrapper)
        select(wrapper.get_decoder(), RUN)
        handover.intercept(wrapper.get_decoder())
        return wrapper

    def name_of(self, stored: str) -> str | None:
        return self._names.within(stored, self.modules)

    def tensors(self, stored: str, tensor: Tensor) -> Mapping[str, Tensor]:
        return self._names.convert(stored, tensor) if self.name_of(stored) else {}

    def split_prompts(self, inputs: Mapping[str, Tensor], placeholders: Array) -> list[Pixels]:
        own = {name: inputs[name] for name in self.inputs if name in inputs}
        return cut_into_images(self, own, placeholders, self._count_tokens)

    @cached_property
    def _without_storage(self) -> Any:
        return network.build(self.config, torch.float32)

    def _count_tokens(self, image: Mapping[str, Tensor]) -> int:
        """The number of an image's tokens, from a pass of the tower on the meta device."""
        wrapper = self._without_storage
        inputs = {name: x.to("meta", torch.float32) if x.is_floating_point() else x for name, x in image.items()}
        with torch.no_grad():
            features = sides.tower_owners(wrapper)[-1].get_image_features(**inputs, return_dict=True).pooler_output
        return sum(part.numel() for part in features) // wrapper.get_input_embeddings().weight.shape[1]

    def features(self, network: Any, inputs: Mapping[str, Tensor]) -> Tensor:
        pixels = {name: x.to(network.dtype) if x.is_floating_point() else x for name, x in inputs.items()}
        with torch.no_grad():
            features, self.handover = handover.take_features(network, pixels.pop(PLACEHOLDERS), pixels)
        return features
