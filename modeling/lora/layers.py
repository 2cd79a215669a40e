"""Layers that stand in for a model's own while an adapter runs. They call the layer that they wrap, whatever it is."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.arrays import cumsum_from_zero, upload
from modeling.errors import ModelingError
from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.lora import (
    LoRAWeights,
    TokenAdapters,
    adapted_linear,
    add_lora,
    keep_own_ranks,
    lora_linear,
    rank_spans,
    rescale,
)
from modeling.layers import Embedding, Linear, Norm, donate
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import is_plain_linear
from modeling.layers.user_hooks import is_hooked


class Mixture:
    """Which of several stacked adapters each token of the running pass uses: 1 for the first, 0 for none."""

    adapter_indices = torch.empty(0)


class Adapted(nn.Module):
    """`base` with one change for all tokens; or, with a `mixture`, each token's own among `changes`."""

    def __init__(self, base: nn.Module, changes: Sequence[LoRAWeights | None], mixture: Mixture | None = None) -> None:
        super().__init__()
        self.base, self._mixture = base, mixture
        present = [change for change in changes if change]
        self.change = present[0]
        if mixture:
            self.change = _stacked(changes, present)
            ranks = np.array([0, *(len(change.down) if change else 0 for change in changes)])
            self._max_rank = int(ranks.max())
            starts = cumsum_from_zero(ranks)
            self._starts = upload(starts.astype(np.int32), self.change.up.device)
            self._spans = rank_spans(self.change.up, starts.tolist())

    @property
    def _adapters(self) -> TokenAdapters | None:
        mixture = self._mixture
        return TokenAdapters(mixture.adapter_indices, self._starts, self._max_rank, self._spans) if mixture else None

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise ModelingError(
                "This model reads an adapted layer's weight directly. Load the adapter with merge=True."
            )
        base = super().__getattr__("base")
        return base if name == "base" else getattr(base, name)


class AdaptedLinear(Adapted):
    add_lora = KernelOp(add_lora)
    lora_linear = KernelOp(lora_linear)

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if len(x) == 1 and not self._mixture:
            return self.add_lora(
                self.base(x, norm), x, self.change, norm.operands() if norm else None, activation, residual
            )
        return self.lora_linear(self.base, norm(x) if norm else x, self.change, self._adapters, activation, residual)


class FusedLinear(AdaptedLinear):
    """The layer and its change in one kernel, which reads the layer's weight in place of calling it."""

    adapted_linear = KernelOp(adapted_linear)

    def __init__(self, base: nn.Module, changes: Sequence[LoRAWeights | None], mixture: Mixture | None = None) -> None:
        super().__init__(base, changes, mixture)
        if not mixture:
            self._spans = rank_spans(self.change.up, [0, len(self.change.down)])

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        base: Any = self._modules["base"]
        if is_hooked(base):
            return super().forward(x, norm, activation, residual)
        held, operands = base._parameters, norm.operands() if norm else None
        return self.adapted_linear(
            x,
            held["weight"],
            held.get("bias"),
            operands,
            activation,
            residual,
            self.change,
            self._adapters,
            self._spans,
        )


class AdaptedEmbedding(Adapted):
    def forward(self, ids: Tensor) -> Tensor:
        shrunk = keep_own_ranks(self.change.down.index_select(1, ids).T, self._adapters)
        return rescale(self.base(ids) + F.linear(shrunk, self.change.up), self.change, self._adapters)


class Invariant(Adapted):
    """Either kind of layer with one change, by the same arithmetic for any number of tokens."""

    activate = KernelOp(activate)
    linear = KernelOp(linear)

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        (down, up, dora_scale, shift), x = self.change, norm(x) if norm else x
        if isinstance(self.base, Embedding):
            y = self.linear(down.T.index_select(0, x), up, residual=donate(self.base(x)))
        else:
            y = self.base(x, residual=donate(self.linear(self.linear(x, down), up)))
        if dora_scale is not None and shift is not None:
            y = (y * dora_scale + shift).to(y.dtype)
        y = y if activation is None else self.activate(y, activation)
        return y if residual is None else y.add_(residual)


class AdaptedTorchLayer(Adapted):
    """A linear layer or an embedding in transformers' code, whose inputs have any shape."""

    def __getattr__(self, name: str) -> Any:
        """Some families multiply with a layer's weight themselves. They get it merged."""
        if name not in ("weight", "bias"):
            return super().__getattr__(name)
        (down, up, dora_scale, shift), held = self.change, getattr(self.base, name)
        if name == "bias":
            return held if shift is None else (shift if held is None else held * dora_scale + shift).to(up.dtype)
        transposed = isinstance(self.base, nn.Embedding)
        merged = torch.addmm(held.T if transposed else held, up, down)
        merged = merged if dora_scale is None else (merged * dora_scale[:, None]).to(held.dtype)
        return merged.T if transposed else merged

    def forward(self, x: Tensor) -> Tensor:
        y, (down, up, _, _) = self.base(x), self.change
        if isinstance(self.base, nn.Embedding):
            return rescale(y + F.linear(F.embedding(x, down.T), up) * getattr(self.base, "embed_scale", 1), self.change)
        return rescale(y + F.linear(F.linear(x, down), up), self.change)


def is_normed_embedding(module: nn.Module) -> bool:
    """Here or in transformers. peft adds its update after the norm, so no merged weight gives the same."""
    return type(module).__name__.endswith("NormedEmbedding")


def takes_unmerged(module: nn.Module) -> bool:
    """Whether `adapt` can wrap a module. transformers has subclasses that do more, such as routers."""
    if isinstance(module, nn.Embedding):
        is_scaled = type(module).__name__.endswith("ScaledWordEmbedding")
        return type(module).forward is nn.Embedding.forward or is_scaled or is_normed_embedding(module)
    return is_plain_linear(module) or isinstance(module, Linear | Embedding)


def adapt(
    base: nn.Module, changes: Sequence[LoRAWeights | None], mixture: Mixture | None, invariant: bool, kernels: str
) -> Adapted:
    if isinstance(base, nn.Linear | nn.Embedding):
        return AdaptedTorchLayer(base, changes)
    unchanged = getattr(base.forward, "__func__", None) is Linear.forward and not base.roundings
    if kernels == "cpu" and unchanged and not invariant:
        return FusedLinear(base, changes, mixture)
    kind = Invariant if invariant else AdaptedEmbedding if isinstance(base, Embedding) else AdaptedLinear
    return kind(base, changes, mixture)


def _stacked(changes: Sequence[LoRAWeights | None], present: list[LoRAWeights]) -> LoRAWeights:
    """Factors side by side, so that the number of kernels does not grow with the number of adapters."""
    stack = LoRAWeights(torch.cat([change.down for change in present]), torch.cat([change.up for change in present], 1))
    if all(change.dora_scale is None for change in present):
        return stack
    dora_scale = stack.up.new_ones(len(changes) + 1, len(stack.up), dtype=torch.float32)
    shift = torch.zeros_like(dora_scale)
    for idx, change in enumerate(changes, 1):
        if change and change.dora_scale is not None and change.shift is not None:
            dora_scale[idx], shift[idx] = change.dora_scale, change.shift
    return stack._replace(dora_scale=dora_scale, shift=shift)
