"""Judges whether an image-text model's images can run in our steps, where a prompt may be cut anywhere.

That holds if an image is nothing but features at its placeholders, perhaps with M-RoPE's positions and with attention
both ways among its own tokens. The tower does not run here: random features stand in for those of two images.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from modeling.attention import AttentionSpec
from modeling.attention.images import ImageFeatures
from modeling.fallback import handover, sides
from modeling.fallback.errors import Refusal
from modeling.fallback.interface import RUN, WITH_MASKS, Call, Handler, attending, select
from modeling.fallback.network import Halves
from modeling.fallback.probe_attention import by_specs, close, visible, within_tokens

GRIDS = ((2, 3), (2, 1))
"""The rows and columns of tokens of the two images."""
_WINDOW = 3
_IMAGE_INPUT = re.compile(r"pixel|image|patch|^spatial_shapes$|^target_sizes$")
_REFUSED_BY_KEY = {
    **dict.fromkeys(
        ("num_visual_indicator_tokens", "vocab_offset"),
        "the tokens around an image take their embeddings from its tower too",
    ),
    "image_low_res_id": "its images have several kinds of placeholder",
    "im_newline_id": "it gives their tokens other positions than M-RoPE's",
}
"""Keys of configs whose wrappers reject the stand-ins, so that no probe could name the cause."""


class ImageFindings(NamedTuple):
    inputs: tuple[str, ...] = ()
    """The processor's outputs that the wrapper takes for images."""
    mrope: bool = False
    refusal: Refusal | None = None


def takes_images(network: Any) -> bool:
    """Whether `network` is an image-text wrapper, or a classifier on one."""
    parts = (network, network.base_model)
    known = network.config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return known and any(_IMAGE_INPUT.search(name) for part in parts for name in _arguments_of(part.forward))


def _arguments_of(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function).parameters)


class ImageProbe:
    def __init__(self, halves: Halves, specs: Sequence[AttentionSpec], tower: Sequence[str], text: Tensor) -> None:
        self.halves, self.specs, self.network = halves, specs, halves.network
        network, config = self.network, self.network.config
        self.names = _arguments_of(network.base_model.forward) | _arguments_of(network.forward)
        if any(re.search("cross_attention|image_attention", name) for name in self.names):
            raise Refusal("its text cross-attends to them")
        owners = sides.tower_owners(network)
        self.token_id: Any = getattr(config, "image_token_id", None)
        if not owners or "pixel_values" not in self.names or self.token_id is None:
            raise Refusal("it does not turn pixel_values into features for placeholder tokens")
        keys = {*vars(config), *vars(getattr(config, "vision_config", None) or config)}
        if known := sorted(keys & _REFUSED_BY_KEY.keys()):
            raise Refusal(_REFUSED_BY_KEY[known[0]])
        if not tower:
            raise Refusal("its tower lies inside its language model")
        self.owner = owners[-1]
        self.ids, self.blocks = self._row(text.tolist())
        self.indices = torch.cat([torch.arange(len(self.ids))[block] for block in self.blocks])
        self.pixels = self._pixels()

    def _row(self, text: list[int]) -> tuple[Tensor, list[slice]]:
        """Two images among text, and the tokens that the config names, which a wrapper might treat apart."""
        config, rows = self.network.config, len(self.network.get_input_embeddings().weight)
        settings = {name: value for name, value in vars(config).items() if re.search("token_(ids?|index)$", name)}
        named = {
            token
            for name, value in settings.items()
            for token in (value if isinstance(value, list | tuple) else [value])
            if isinstance(token, int) and 0 <= token < rows and not re.search("video|audio|vision_start", name)
        }
        words = [token for token in text if token != self.token_id]
        opening = [token for token in [getattr(config, "vision_start_token_id", None)] if token is not None]
        ids, blocks = words[:2], []
        for (height, width), after in zip(
            GRIDS, (words[2:4], [*sorted(named - {self.token_id}), *words[4:6]]), strict=True
        ):
            ids += [token for token in opening if token < rows]
            blocks.append(slice(len(ids), len(ids) + height * width))
            ids += [self.token_id] * (height * width) + after
        return torch.tensor(ids), blocks

    def _pixels(self) -> dict[str, Tensor]:
        needed = [name for name, p in _arguments_of(self.owner.get_image_features).items() if p.default is p.empty]
        pixels = {name: torch.zeros(2, 3, 4, 4) for name in ("pixel_values", *needed) if "pixel_values" in name}
        if "image_grid_thw" in self.names:
            merged = getattr(self.network.config.vision_config, "spatial_merge_size", 1)
            pixels["image_grid_thw"] = torch.tensor([(1, merged * rows, merged * columns) for rows, columns in GRIDS])
        return pixels

    def run(self, holds: Callable[[Callable[[], bool]], bool]) -> tuple[ImageFindings, list[AttentionSpec]]:
        """`holds` judges a comparison of logits."""
        network, marks = self.network, (self.ids == self.token_id).long()[None]
        handover.intercept(network.get_decoder())
        text = {"input_ids": self.ids[None], "attention_mask": torch.ones_like(marks)}
        prompt = text | self.pixels | {name: marks for name in self.names if "token_type_ids" in name}
        select(network, "eager")
        features, form = self._features()
        handed = handover.decoder_arguments(network, **prompt)
        further = handover.only_with_images(handed, handover.decoder_arguments(network, **text))
        lost = sorted(further.keys() - form.tree.unflatten(form.masks).keys())
        specs, positions = self._with_blocks(prompt), self._positions(handed.get("position_ids"))

        def flat(handler: Handler, tokens: Tensor) -> Tensor:
            """The logits of some of the row's tokens, run as a step."""
            places = torch.isin(tokens, self.indices).nonzero()[:, 0]
            own = ImageFeatures(places, features[:, torch.searchsorted(self.indices, tokens[places])])
            select(network, RUN)
            with attending(handler):
                hidden = form.run(own, partial(self.halves.hidden, self.ids[tokens], positions[..., tokens]))
                return self.halves.logits(hidden)

        def equals_eager() -> bool:
            select(network, "eager")
            hidden = self.halves.last_hidden_state(**prompt)
            return close(flat(by_specs(specs, self.blocks), row), self.halves.logits(hidden))

        row = torch.arange(len(self.ids))
        shuffled = torch.cat([row[self.blocks[1].start + 1 :], row[: self.blocks[0].stop - 2]])
        if not holds(equals_eager):
            if lost:
                raise Refusal(f"its language model takes {lost[0]} with images, which ours does not")
            raise Refusal("with them it does more than put features in place of their tokens")
        if not holds(lambda: close(flat(within_tokens, shuffled), flat(within_tokens, row)[shuffled])):
            raise Refusal("it mixes their tokens outside attention")
        inputs = tuple(name for name in self.names if _IMAGE_INPUT.search(name) and "video" not in name)
        return ImageFindings(inputs, mrope=positions.dim() > 1), specs

    def _features(self) -> tuple[Tensor, handover.Handover]:
        """Stub the tower in the form that the wrapper takes, and leave the stub in place."""
        width = self.network.get_input_embeddings().weight.shape[1]
        levels = torch.randn(2, len(self.indices), width, generator=torch.Generator().manual_seed(0))
        errors = list[Exception]()
        # The tower has no embedding table.
        with self.network.get_input_embeddings().register_forward_hook(lambda _, __, output: torch.zeros_like(output)):
            for output in _tower_outputs(levels, [rows * columns for rows, columns in GRIDS]):
                self.owner.get_image_features = partial(_constant, output)
                try:
                    return handover.take_features(self.network, self.ids[self.indices], self.pixels)
                except (Refusal, TypeError, ValueError, RuntimeError, AttributeError) as error:
                    errors.append(error)
        raise errors[0]

    def _positions(self, handed: Tensor | None) -> Tensor:
        """[tokens], or M-RoPE's [3, tokens], if that is what the wrapper gave its decoder."""
        plain = torch.arange(len(self.ids))
        if handed is None or (handed == plain).all():
            return plain
        positions = plain.repeat(3, 1)
        for block, (rows, columns) in zip(self.blocks, GRIDS, strict=True):
            tokens = torch.arange(rows * columns)
            positions[:, block] = positions[0, block.start] + torch.stack(
                [0 * tokens, tokens // columns, tokens % columns]
            )
            positions[:, block.stop :] += max(rows, columns) - rows * columns
        if "image_grid_thw" not in self.names or handed.dim() != 3 or not torch.equal(handed[-3:, 0].long(), positions):
            raise Refusal("it gives their tokens other positions than M-RoPE's")
        return positions

    def _with_blocks(self, prompt: dict[str, Tensor]) -> list[AttentionSpec]:
        """The specs, with those marked whose masks let an image's tokens attend both ways."""
        masks = list[Tensor]()

        def record(call: Call) -> Tensor:
            masks.append(call.mask[0, 0] == 0)
            return within_tokens(call)

        select(self.network, WITH_MASKS)
        with _short_window(self.network.config.get_text_config()) as usual, attending(record):
            self.network(**prompt, use_cache=False)
        specs = []
        for spec, mask in zip(self.specs, masks, strict=True):
            window = _WINDOW if spec.window and spec.window == usual else spec.window
            causal, two_way = (torch.equal(mask, visible(len(mask), window, blocks)) for blocks in ((), self.blocks))
            if not (causal or two_way):
                raise Refusal("with them, attention goes both ways beyond each image's own tokens")
            specs.append(replace(spec, bidirectional=two_way))
        return specs


@contextmanager
def _short_window(config: Any) -> Iterator[int | None]:
    """Make the sliding window shorter than an image, to show how the two masks combine. Yields the usual one."""
    if usual := getattr(config, "sliding_window", None):
        config.sliding_window = _WINDOW
    try:
        yield usual
    finally:
        if usual:
            config.sliding_window = usual


def _constant(value: Any, *_: Any, **__: Any) -> Any:
    return value


@dataclass
class _TowerOutput(BaseModelOutputWithPooling):
    deepstack_features: Any = None

    def __getattr__(self, name: str) -> None:
        """A wrapper may pass further outputs of its tower on to its caller."""
        if name.startswith("_"):
            raise AttributeError(name)


def _tower_outputs(levels: Tensor, counts: list[int]) -> Iterator[Any]:
    """The forms in which `get_image_features` returns features, and a further level for the first layer."""
    first, further = levels
    for pooled in (first.split(counts), first[None], first):
        for deepstack in (further.split(counts), further, (0, further.split(counts))):
            yield _TowerOutput(last_hidden_state=first[None], pooler_output=pooled, deepstack_features=[deepstack])
