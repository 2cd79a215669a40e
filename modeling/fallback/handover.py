"""The seam between an image-text wrapper and its decoder.

To compute an image's features, the wrapper runs on that image's placeholders until it calls the decoder, and what it
hands over is kept. In a step, the wrapper runs as for text, and the kept values are put into the decoder's arguments.
So transformers' own code decides what the features are, and nothing here knows a family.

The tower has no embedding table. Where it turns an image into tokens, as Emu3's does, its features spell their ids.
"""

from collections.abc import Callable, Mapping
from contextvars import ContextVar, copy_context
from functools import partial
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import TreeSpec, tree_flatten

from modeling.attention.images import ImageFeatures
from modeling.fallback.errors import Refusal

T = TypeVar("T")
Arguments: TypeAlias = dict[str, Any]
_BASE, _DIGITS = 256, 3
_OF_ANY_CALL = ("input_ids", "inputs_embeds", "attention_mask", "position_ids")
_change: ContextVar[Callable[[Any, Arguments], Arguments] | None] = ContextVar("change at the decoder", default=None)


class _Reached(Exception):
    pass


def intercept(decoder: nn.Module) -> None:
    """Open `decoder` to the functions below."""
    forward = decoder.forward

    def run(*arguments: Any, **keywords: Any) -> Any:
        change = _change.get()
        return forward(*arguments, **(change(decoder, keywords) if change else keywords))

    decoder.forward = run


def spell_ids(ids: Tensor, width: int, dtype: torch.dtype) -> Tensor:
    """Stands in for the embeddings of `ids`: their digits, which any dtype holds exactly, a one, and zeros."""
    digits = [ids // _BASE**place % _BASE for place in range(_DIGITS)]
    return F.pad(torch.stack([*digits, torch.ones_like(ids)], -1), (0, width - _DIGITS - 1)).to(dtype)


def _spelled_ids(features: Tensor) -> Tensor:
    return sum((features[:, place].long() * _BASE**place for place in range(1, _DIGITS)), features[:, 0].long())


def _with_change(change: Callable[[Any, Arguments], Arguments], call: Callable[[], T]) -> T:
    context = copy_context()
    context.run(_change.set, change)
    return context.run(call)


def decoder_arguments(network: nn.Module, **inputs: Any) -> Arguments:
    """The keywords with which `network` calls its decoder, which does not run."""

    def stop(_: Any, keywords: Arguments) -> Arguments:
        raise _Reached(keywords)

    try:
        _with_change(stop, partial(network, **inputs, use_cache=False))
    except _Reached as reached:
        return {name: value for name, value in reached.args[0].items() if value is not None}
    raise Refusal("it does not hand its images to its language model")


def only_with_images(with_images: Arguments, for_text: Arguments) -> Arguments:
    return {name: value for name, value in with_images.items() if name not in (*_OF_ANY_CALL, *for_text)}


class Handover(NamedTuple):
    """The form of the decoder's further arguments for images, such as DeepStack's features and their mask."""

    tree: TreeSpec
    masks: tuple[tuple[int, ...] | None, ...]
    """For each leaf that marks the image tokens, its shape after [1, tokens]. Any other is a level of the features."""
    spelled: bool
    """Whether the features spell ids."""

    def run(self, features: ImageFeatures, call: Callable[[], T]) -> T:
        """`call`, in which the decoder gets `features`."""
        return _with_change(partial(self._with_features, features), call)

    def _with_features(self, features: ImageFeatures, decoder: Any, keywords: Arguments) -> Arguments:
        if (embeddings := keywords.get("inputs_embeds")) is None:
            embeddings = decoder.get_input_embeddings()(keywords["input_ids"])
        indices, levels = features.token_indices, iter(features.levels.to(embeddings.dtype))
        first = next(levels)
        first = decoder.get_input_embeddings()(_spelled_ids(first)) if self.spelled else first
        embeddings = embeddings.index_copy(1, indices, first[None])
        marked = embeddings.new_zeros(embeddings.shape[:2], dtype=torch.bool).index_fill_(1, indices, True)
        leaves = [
            next(levels) if shape is None else marked.view(1, -1, *[1] * len(shape)).expand(1, -1, *shape)
            for shape in self.masks
        ]
        return keywords | {"input_ids": None, "inputs_embeds": embeddings} | self.tree.unflatten(leaves)


def take_features(network: nn.Module, placeholders: Tensor, inputs: Mapping[str, Any]) -> tuple[Tensor, Handover]:
    """[levels, tokens, hidden] for the images in `inputs`, which have the ids `placeholders`."""
    text = {"input_ids": placeholders[None], "position_ids": torch.zeros_like(placeholders)[None]}
    arguments = decoder_arguments(network, **text, **inputs)
    further = only_with_images(arguments, decoder_arguments(network, **text))
    levels, masks = [arguments["inputs_embeds"][0]], list[tuple[int, ...] | None]()
    leaves, tree = tree_flatten(further)
    for leaf in leaves:
        if isinstance(leaf, Tensor) and leaf.dtype == torch.bool and leaf.shape[:2] == (1, len(placeholders)):
            masks.append(tuple(leaf.shape[2:]))
        elif isinstance(leaf, Tensor) and leaf.is_floating_point() and leaf.shape == levels[0].shape:
            masks.append(None)
            levels.append(leaf.to(levels[0].dtype))
        else:
            raise Refusal(f"its language model takes {' and '.join(further)} with images, which ours does not")
    spelled = bool((levels[0][:, _DIGITS] == 1).all() and not levels[0][:, _DIGITS + 1 :].any())
    return torch.stack(levels), Handover(tree, tuple(masks), spelled)
