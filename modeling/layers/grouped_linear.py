"""A block-diagonal linear layer."""

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.layers.weights import parameter


class GroupedLinear(nn.Module):
    """Each of `groups` equal parts of the input has `outputs` outputs of its own. Their weights lie end to end."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        if groups < 1 or inputs % groups:
            raise ModelingError(f"{inputs} channels cannot form {groups} equal groups.")
        self.groups = groups
        self.weight = parameter(groups * outputs, inputs // groups)

    def forward(self, x: Tensor) -> Tensor:
        parts = x.unflatten(1, (self.groups, -1)).transpose(0, 1)
        weights = self.weight.unflatten(0, (self.groups, -1))
        return torch.bmm(parts, weights.mT).transpose(0, 1).flatten(1)
