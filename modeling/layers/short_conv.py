"""The gated short convolution of LFM2."""

from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.layers.linear import Linear
from modeling.layers.norm import Norm
from modeling.layers.weights import parameter


class ShortConv(nn.Module):
    """out_proj(C * convolution(B * x)), where B, C and x are projections of the input."""

    def __init__(self, hidden: int, conv_kernel: int, bias: bool) -> None:
        super().__init__()
        self.in_proj = Linear(hidden, dict.fromkeys(("B", "C", "x"), hidden), "column", bias)
        self.convolution = StatefulLayer(ConvSpec(hidden, conv_kernel))
        self.conv_weight = parameter(hidden, 1, conv_kernel)
        self.conv_bias = parameter(hidden) if bias else None
        self.out_proj = Linear(hidden, hidden, "row", bias)

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        b, c, x = self.in_proj.split(self.in_proj(x, norm))
        y = self.convolution.run(ConvInputs(x, b, c, self.conv_weight[:, 0], self.conv_bias), batch)
        return self.out_proj(y, residual=residual)
