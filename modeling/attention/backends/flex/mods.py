"""The user's `mask_mod` and `score_mod`: which layer has which, and their evaluation outside a FlexAttention kernel."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from modeling.errors import ModelingError
from modeling.plugins import imported

Mod: TypeAlias = Callable[..., Tensor]
SIGNATURES = {"mask_mod": "(b, h, q_idx, kv_idx)", "score_mod": "(score, b, h, q_idx, kv_idx)"}


class Mods(NamedTuple):
    """The functions of one layer."""

    mask: Mod | None = None
    score: Mod | None = None
    mask_heads: int = 1
    """The number of query heads if the mask depends on the head, and otherwise 1."""


class ModsByLayer:
    """The option `name`: one function for all layers, a list with an entry for each, or a dict by layer index."""

    def __init__(self, name: str, option: object) -> None:
        self._name = name
        self._num_listed = len(option) if isinstance(option, list | tuple) else None
        by_layer = dict(enumerate(option)) if isinstance(option, list | tuple) else option
        self._for_all = None if isinstance(by_layer, Mapping) else self._function(option)
        self._by_layer: dict[int, Mod | None] = {}
        for layer, mod in by_layer.items() if isinstance(by_layer, Mapping) else ():
            if not str(layer).isdecimal():  # JSON has its keys as text.
                raise ModelingError(f"The keys of {name} must be layer indices from 0 on, not {layer!r}.")
            self._by_layer[int(layer)] = self._function(mod)

    def _function(self, entry: object) -> Mod | None:
        mod = imported(entry, self._name)
        if mod is not None and not callable(mod):
            raise ModelingError(f"{self._name} must be a function of {SIGNATURES[self._name]}, not {entry!r}.")
        return partial(mod) if mod and type(mod).__hash__ is None else mod  # Mods are keys of caches.

    def __bool__(self) -> bool:
        return bool(self._for_all or any(self._by_layer.values()))

    def __getitem__(self, layer: int) -> Mod | None:
        return self._by_layer.get(layer, self._for_all)

    def check_layers(self, attends: list[bool]) -> None:
        """`attends` says of each layer of the model whether it is an attention layer."""
        if self._num_listed not in (None, len(attends)):
            raise ModelingError(f"{self._name} lists {self._num_listed} layers, but the model has {len(attends)}.")
        for layer, mod in self._by_layer.items():
            if layer >= len(attends):
                raise ModelingError(f"{self._name} names layer {layer}, but the model has {len(attends)} layers.")
            if mod and not attends[layer]:
                raise ModelingError(f"{self._name} names layer {layer}, which is not an attention layer.")
        if self and not any(attends):
            raise ModelingError(f"{self._name} was given, but the model has no attention layer.")


def evaluate(mod: Mod, heads: int, q_positions: Tensor, k_positions: Tensor, scores: Tensor | None = None) -> Tensor:
    """`mod`, a function of scalars, for N tiles of queries [N, Q] and keys [N, K]. Returns [N, heads, Q, K].

    A `score_mod` also gets `scores` of that shape. The batch index is 0, so that no result depends on the batch.
    """
    leading: tuple[Any, ...] = () if scores is None else (scores,)
    for axes in ((None, None, 0), (None, 0, None), (0, None, None), (None, 0, 0)):
        mod = torch.vmap(mod, (*(0 for _ in leading), None, *axes))
    head = torch.arange(heads, dtype=q_positions.dtype, device=q_positions.device)
    with TransformGetItemToIndex():  # As in FlexAttention, it lets `mod` index a tensor with its arguments.
        return mod(*leading, head.new_zeros(()), head, q_positions, k_positions)


def checked_mods(mask: Mod | None, score: Mod | None, heads: int, device: torch.device) -> Mods:
    """Try both functions, so that a mistake is reported at load and not from inside a compiler."""
    positions = torch.zeros(1, 2, dtype=torch.int32, device=device)
    scores = torch.zeros(1, heads, 2, 2, dtype=torch.float32, device=device)

    def trial(name: str, mod: Mod, *leading: Tensor) -> Tensor:
        try:
            result = evaluate(mod, heads, positions, positions, *leading)
        except Exception as error:  # The user's function may raise anything.
            raise ModelingError(
                f"{name} failed on a trial. It must take {SIGNATURES[name]}, which are scalar tensors on {device}, and "
                f"return a tensor. Write &, | and torch.where in place of and, or and if. The error was: {error!r}"
            ) from error
        if result.shape != scores.shape or not (result.is_floating_point() if leading else result.dtype == torch.bool):
            found = f"{result.dtype} of shape {list(result.shape[4:])}"
            raise ModelingError(f"{name} must return one {'float' if leading else 'bool'}, not {found}.")
        return result

    if score:
        trial("score_mod", score, scores)
    depends_on_head = mask and trial("mask_mod", mask).stride(1)  # vmap only expands an axis that was not read.
    return Mods(mask, score, heads if depends_on_head else 1)
