"""The loaded adapters, and how they get into the model: for the length of one pass, after which it is as it was."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor, nn

from modeling.arrays import Array
from modeling.attention.specs.cross import CrossAttentionSpec
from modeling.layers import CausalLM
from modeling.layers.dispatch import bind_kernels
from modeling.lora.adapter import Adapter
from modeling.lora.experts import AdaptedExperts
from modeling.lora.layers import Mixture, adapt
from modeling.parallel.all_reduce import wrap_before_all_reduce

BASE, MIXED = 0, -1
"""The active adapter of a forward pass is the slot that all its tokens use, or one of these two."""

_Swap: TypeAlias = tuple[dict[str, Any], str, Any]
"""A module's table of parameters or of children, a name in it, and what is to stand there."""


class Adapters:
    """The loaded adapters by slot. A slot is never used twice, so it also serves as the key of cached prefixes.

    The base and all adapters that only add LoRA updates can share a pass. One that replaces parameters or changes
    routed experts runs alone. So does any in a model whose results must not depend on the batch, or whose
    cross-attention projects other rows than the step's tokens.
    """

    def __init__(self, model: CausalLM, kernels: str) -> None:
        self._model, self._kernels = model, kernels
        self.loaded: dict[int, Adapter] = {}
        self._slots = itertools.count(1)
        self._sharing = [BASE]
        self._swaps: dict[int, list[_Swap]] = {BASE: []}
        self._displaced: list[_Swap] = []
        self._mixture = Mixture()

    def put(self, adapter: Adapter, slot: int | None = None) -> int:
        slot = slot or next(self._slots)
        self.loaded[slot] = adapter
        self._changed(slot)
        return slot

    def remove(self, slot: int) -> None:
        del self.loaded[slot]
        self._changed(slot)

    def passes(self, slots: Array) -> Array:
        """For requests with these slots, a number that is equal for those that can run together."""
        return np.where((slots[:, None] == self._sharing).any(1), BASE, slots)

    def active_adapter(self, slots: Array) -> int:
        """The active adapter of a pass over requests with these slots."""
        return BASE if not self.loaded else int(slots[0]) if (slots == slots[0]).all() else MIXED

    def adapter_indices(self, slots: Array) -> Array:
        """What `applied` takes for each token of a mixed pass."""
        return np.searchsorted(self._sharing, slots)

    @contextmanager
    def applied(self, active_adapter: int, indices: Tensor | None = None) -> Iterator[None]:
        if active_adapter not in self._swaps:
            self._swaps[active_adapter] = self._plan(active_adapter)
        if indices is not None:
            self._mixture.adapter_indices = indices
        self._displaced = displaced = [(table, name, table[name]) for table, name, _ in self._swaps[active_adapter]]
        try:
            _put(self._swaps[active_adapter])
            yield
        finally:
            if self._displaced is displaced:  # Else Ctrl-C skipped this block, and the collector runs it late.
                self.restore()

    def restore(self) -> None:
        """Put the model's own layers and parameters back."""
        _put(self._displaced)
        self._displaced = []

    def _changed(self, slot: int) -> None:
        alone = self._model.invariant or any(isinstance(spec, CrossAttentionSpec) for spec in self._model.specs)
        alone |= self._model.implementation == "transformers"  # Its layers may see the tokens in any order.
        sharing = (
            other_slot
            for other_slot, adapter in self.loaded.items()
            if not (adapter.parameters or adapter.experts or alone)
        )
        self._sharing = [BASE, *sorted(sharing)]
        self._swaps.pop(slot, None)
        self._swaps.pop(MIXED, None)

    def _plan(self, active_adapter: int) -> list[_Swap]:
        model, swaps = self._model, list[_Swap]()
        adapters = [self.loaded[slot] for slot in (self._sharing[1:] if active_adapter == MIXED else [active_adapter])]
        mixture = self._mixture if active_adapter == MIXED else None
        for name, parameter in adapters[0].parameters.items():
            swaps.append(_swap(model, name, parameter))
        for path, factors in adapters[0].experts.items():
            swaps.append(_swap(model, path, AdaptedExperts(model.get_submodule(path), factors, model.invariant)))
        for path in {path for adapter in adapters for path in adapter.changes}:
            changes = [adapter.changes.get(path) for adapter in adapters]
            wrap = partial(adapt, changes=changes, mixture=mixture, invariant=model.invariant, kernels=self._kernels)
            wrapper = wrap_before_all_reduce(model.get_submodule(path), wrap)
            bind_kernels(wrapper, self._kernels, model.invariant)
            swaps.append(_swap(model, path, wrapper))
        return swaps


def _swap(model: nn.Module, name: str, value: nn.Module | nn.Parameter) -> _Swap:
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    return owner._modules if isinstance(value, nn.Module) else owner._parameters, attribute, value


def _put(swaps: list[_Swap]) -> None:
    for table, name, value in swaps:
        table[name] = value
