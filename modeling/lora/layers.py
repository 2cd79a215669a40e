"""Layers that stand in for a model's own while an adapter runs. They call the layer that they wrap, whatever it is."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.arrays import upload
from modeling.errors import ModelingError
from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.lora import LoRAWeights, add_lora
from modeling.layers import Embedding, Linear, Norm, donate
from modeling.layers.dispatch import KernelOp


class Mixture:
    """Which of several stacked adapters each token of the running pass uses: 1 for the first, 0 for none."""

    def __init__(self) -> None:
        self.start(torch.empty(0))

    def start(self, indices: Tensor) -> None:
        self.adapter_indices = indices
        self._masks: dict[tuple[int, ...], Tensor] = {}

    def foreign(self, ranks: tuple[int, ...], owners: Tensor) -> Tensor:
        """[tokens, rank]: the columns of other adapters than the token's. Layers with equal ranks share it."""
        if ranks not in self._masks:
            self._masks[ranks] = self.adapter_indices[:, None] != owners
        return self._masks[ranks]


class Adapted(nn.Module):
    """`base` with one change for all tokens; or, with a `mixture`, each token's own among `changes`."""

    activate = KernelOp(activate)

    def __init__(self, base: nn.Module, changes: Sequence[LoRAWeights | None], mixture: Mixture | None = None) -> None:
        super().__init__()
        self.base, self._mixture = base, mixture
        present = [change for change in changes if change]
        self.change = present[0]
        if mixture:
            self.change = _stacked(changes, present)
            self._ranks = tuple(len(change.down) if change else 0 for change in changes)
            owners = torch.arange(1, len(changes) + 1).repeat_interleave(torch.tensor(self._ranks))
            self._owners = upload(owners.int(), self.change.up.device)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise ModelingError(
                "This model reads an adapted layer's weight directly. Load the adapter with merge=True."
            )
        base = super().__getattr__("base")
        return base if name == "base" else getattr(base, name)

    def _expand(self, shrunk: Tensor) -> Tensor:
        if self._mixture:
            shrunk = shrunk.masked_fill_(self._mixture.foreign(self._ranks, self._owners), 0)
        return F.linear(shrunk, self.change.up)

    def _epilogue(self, y: Tensor, activation: Activation | None, residual: Tensor | None) -> Tensor:
        y = y if activation is None else self.activate(y, activation)
        return y if residual is None else y.add_(residual)

    def _rescale(self, y: Tensor) -> Tensor:
        _, _, dora_scale, shift = self.change
        if dora_scale is None or shift is None:
            return y
        if self._mixture:
            dora_scale, shift = (table.index_select(0, self._mixture.adapter_indices) for table in (dora_scale, shift))
        return torch.addcmul(shift, y, dora_scale, out=y)


class AdaptedLinear(Adapted):
    add_lora = KernelOp(add_lora)

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if len(x) == 1 and not self._mixture:
            return self.add_lora(
                self.base(x, norm), x, self.change, norm.operands() if norm else None, activation, residual
            )
        x = norm(x) if norm else x
        # The base's product adds the change as it writes. Added to the residual stream, a small one would round away.
        y = self._rescale(self.base(x, residual=donate(self._expand(F.linear(x, self.change.down)))))
        return self._epilogue(y, activation, residual)


class AdaptedEmbedding(Adapted):
    def forward(self, ids: Tensor) -> Tensor:
        return self._rescale(self.base(ids) + self._expand(self.change.down.index_select(1, ids).T))


class Invariant(Adapted):
    """Either kind of layer with one change, by the same arithmetic for any number of tokens."""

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
        return self._epilogue(y, activation, residual)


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
            return self._rescale(y + F.linear(F.embedding(x, down.T), up) * getattr(self.base, "embed_scale", 1))
        return self._rescale(y + F.linear(F.linear(x, down), up))


def takes_unmerged(module: nn.Module) -> bool:
    """Whether `adapt` can wrap a module. transformers has subclasses that do more, such as routers."""
    if isinstance(module, nn.Embedding):
        return type(module).forward is nn.Embedding.forward or type(module).__name__.endswith("ScaledWordEmbedding")
    is_plain = type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"
    return is_plain or isinstance(module, Linear | Embedding)


def adapt(base: nn.Module, changes: Sequence[LoRAWeights | None], mixture: Mixture | None, invariant: bool) -> Adapted:
    if isinstance(base, nn.Linear | nn.Embedding):
        return AdaptedTorchLayer(base, changes)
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
