"""The linear layer, with the operations around it that a device may fuse."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, TypeAlias

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.linear import linear, rounded_linear
from modeling.kernels.reference.narrow import NarrowWeight
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding
from modeling.layers.dispatch import KernelOp
from modeling.layers.norm import Norm
from modeling.layers.user_hooks import is_hooked
from modeling.layers.weights import Piece, parameter

Role: TypeAlias = Literal["column", "row", "replicated"]
"""How the layer could be split over devices: by its outputs, by its inputs, or not at all."""

Size: TypeAlias = int | tuple[int, int]
"""A number of channels, or (heads, channels of a head) where a head must stay whole."""


NEVER_CALLED = ("kv_b_proj",)
"""Linear layers whose weight is handed to attention. It stays unpacked, and an adapter on it is always merged."""


class Whole(int):
    """A number of outputs of a column layer that cannot be split, because all heads need them."""


def channels(size: Size) -> int:
    return size if isinstance(size, int) else math.prod(size)


def is_plain_linear(module: nn.Module) -> bool:
    """Whether a module of transformers' code computes just what `nn.Linear` does. Some subclasses are routers."""
    return type(module).forward is nn.Linear.forward or type(module).__name__ == "FalconLinear"


class Linear(nn.Module):
    """A weight of [outputs, inputs].

    `outputs` may be named segments, such as q_proj, k_proj and v_proj. They are packed into one product, and a
    checkpoint may store either the whole, or each segment as a sibling of this module.
    """

    linear = KernelOp(linear)
    rounded_linear = KernelOp(rounded_linear)
    activate = KernelOp(activate)
    roundings: tuple[tuple[slice, Rounding | None], ...] = ()
    """The rounding of the inputs that the checkpoint declares, for each run of outputs that share one."""

    def __init__(
        self, inputs: Size, outputs: Size | Mapping[str, Size], role: Role = "replicated", bias: bool = False
    ) -> None:
        super().__init__()
        self.inputs, self.role = inputs, role
        self.segments = dict(outputs) if isinstance(outputs, Mapping) else {"": outputs}
        self.widths = [channels(size) for size in self.segments.values()]
        """The output widths that this rank computes. `inputs`, `segments` and `pieces` describe the unsharded layer."""
        if min(*self.widths, channels(inputs)) < 1:
            raise ModelingError(f"A linear layer needs positive sizes, not {inputs} inputs and the outputs {outputs}.")
        self.weight = parameter(sum(self.widths), channels(inputs))
        self.bias = parameter(sum(self.widths)) if bias else None

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """residual + activation(linear(norm(x))). `residual` stays as it is on every device, unless it was donated."""
        operands = norm.operands() if norm else None
        if not self.roundings:
            return self.linear(x, self.weight, self.bias, operands, activation, residual)
        if len(self.roundings) == 1 and (rounding := self.roundings[0][1]):
            return self.rounded_linear(x, rounding, self.weight, self.bias, operands, activation, residual)
        products = []
        for rows, rounding in self.roundings:
            layer = (self.weight[rows], None if self.bias is None else self.bias[rows], operands)
            products.append(self.rounded_linear(x, rounding, *layer) if rounding else self.linear(x, *layer))
        y = self.activate(torch.cat(products, -1), activation) if activation else torch.cat(products, -1)
        return y if residual is None else y.add_(residual)

    def split(self, y: Tensor) -> tuple[Tensor, ...]:
        """Split an output of this layer into its segments."""
        return y.split_with_sizes(self.widths, -1)

    def pieces(self, path: str) -> Iterator[Piece]:
        parent = path[: path.rfind(".") + 1]
        start = 0
        for segment, size in self.segments.items():
            width = channels(size)
            for name in ("weight", "bias"):
                if segment and getattr(self, name) is not None:
                    yield Piece(f"{parent}{segment}.{name}", name, (slice(start, start + width),))
            start += width

    def extra_repr(self) -> str:
        return f"{channels(self.inputs)} -> {sum(self.widths)}, {self.role}"


def plain_weights(*layers: nn.Module) -> tuple[Tensor, ...] | None:
    """The layers' weights, if a kernel may multiply by them in place of calling the layers.

    It may not where one has a bias, an adapter, a hook or an all-reduce, or is quantised.
    """
    weights = tuple(
        layer.weight
        for layer in layers
        if type(layer) is Linear and layer.bias is None and not layer.roundings and "forward" not in vars(layer)
    )
    packed = any(isinstance(weight, PackedWeight | NarrowWeight) for weight in weights)
    return None if len(weights) < len(layers) or packed or is_hooked(*layers) else weights
