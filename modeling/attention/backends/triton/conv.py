"""The gated short convolution on its Triton kernel."""

from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.triton.items import InItems, ItemsPlan
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.conv import convolve


class Conv(InItems):
    def run(self, spec: ConvSpec, inputs: ConvInputs, state: LayerState, plan: ItemsPlan) -> Tensor:
        (singles, _, blocks), rows = plan.lists(), plan.linear_state_indices
        out, gates = inputs.x.new_empty(inputs.x.shape), (inputs.input_gate, inputs.output_gate)
        for items, tokens in ((singles, 1), (blocks, BLOCK)):
            if len(items):
                convolve(inputs.x, inputs.filters, inputs.bias, state["history"], out, items, rows, tokens, gates)
        return out
