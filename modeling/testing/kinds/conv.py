"""The cases of the gated short convolution."""

from torch import Tensor

from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.testing.cases import Cases, Draw
from modeling.testing.definition import convolution

_NO_BIAS = ConvSpec(40, conv_kernel=4)


class ConvCases(Cases[ConvSpec]):
    features = {"short convolution": ConvSpec(96, conv_kernel=3), "short convolution, no bias": _NO_BIAS}

    def inputs(self, spec: ConvSpec, draw: Draw) -> ConvInputs:
        x, input_gate, output_gate = (draw.tokens(spec.channels) for _ in range(3))
        filters, bias = draw.weight(spec.channels, spec.conv_kernel), draw.weight(spec.channels)
        return ConvInputs(x, input_gate, output_gate, filters, None if spec == _NO_BIAS else bias)

    def define(self, spec: ConvSpec, inputs: ConvInputs, at: Tensor) -> Tensor:
        return (inputs.output_gate * convolution(inputs.input_gate * inputs.x, inputs.filters, inputs.bias))[at]
