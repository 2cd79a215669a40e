"""Normalisation layers."""

from torch import Tensor, nn

from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.layers.dispatch import KernelOp
from modeling.layers.weights import parameter


class Norm(nn.Module):
    """Normalises the last axis. `size` may be (heads, size), for a weight per head. The gain is `offset` + weight."""

    normalise = KernelOp(normalise)

    def __init__(
        self, size: int | tuple[int, int], eps: float, *, centred: bool, bias: bool, offset: float = 0.0
    ) -> None:
        super().__init__()
        shape = (size,) if isinstance(size, int) else size
        self.weight = parameter(*shape)
        self.bias = parameter(*shape) if bias else None
        self.eps, self.centred, self.offset = float(eps), centred, offset

    def operands(self) -> Normalisation:
        return Normalisation(self.weight, self.eps, self.bias, self.centred, self.offset)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """residual + norm(x)"""
        return self.normalise(x, self.operands(), residual)


class RMSNorm(Norm):
    def __init__(self, size: int | tuple[int, int], eps: float, offset: float = 0.0) -> None:
        super().__init__(size, eps, centred=False, bias=False, offset=offset)


class WeightlessRMSNorm(nn.Module):
    normalise = KernelOp(normalise)

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = float(eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.normalise(x, Normalisation(None, self.eps), None)


class LayerNorm(Norm):
    def __init__(self, size: int | tuple[int, int], eps: float, bias: bool = True) -> None:
        super().__init__(size, eps, centred=True, bias=bias)
