"""Activation quantisation as a module, for the layers that do not fuse it as `Linear` and `Experts` do."""

from torch import Tensor, nn

from modeling.kernels.reference.rounding import Rounding, fake_quantise
from modeling.layers.dispatch import KernelOp


class Quantiser(nn.Module):
    fake_quantise = KernelOp(fake_quantise)

    def __init__(self, rounding: Rounding) -> None:
        super().__init__()
        self.rounding = rounding

    def forward(self, x: Tensor, ids: Tensor | None = None) -> Tensor:
        """x rounded along its last axis. `ids` picks each row's calibrated scale, if there are several."""
        return self.fake_quantise(x.flatten(0, -2), self.rounding, None, ids).reshape(x.shape)

    def extra_repr(self) -> str:
        return str(self.rounding)
