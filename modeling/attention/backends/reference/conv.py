"""The gated short convolution in plain torch."""

from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.reference.groups import GroupsPlan, InGroups
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.kernels.reference.conv import causal_conv1d


class Conv(InGroups):
    def run(self, spec: ConvSpec, inputs: ConvInputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        gated, out = inputs.x * inputs.input_gate, inputs.x.new_empty(inputs.x.shape)
        for group in plan.groups:
            mixed = causal_conv1d(group.after_history(state["history"], gated), inputs.filters, inputs.bias)
            group.scatter(mixed * inputs.output_gate[group.tokens], out)
        return out
