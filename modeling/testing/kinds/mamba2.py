"""The cases of Mamba-2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.testing.cases import Cases, Draw
from modeling.testing.definition import convolution

_NO_BIAS = Mamba2Spec(3, 32, 1, 16, conv_kernel=2)


class Mamba2Cases(Cases[Mamba2Spec]):
    features = {"Mamba-2": Mamba2Spec(4, 16, 2, 16, conv_kernel=4, dt_limit=(0.1, 2.0)), "Mamba-2, no bias": _NO_BIAS}

    def inputs(self, spec: Mamba2Spec, draw: Draw) -> Mamba2Inputs:
        channels = sum(spec.widths)
        mixed, filters = draw.tokens(channels), draw.weight(channels, spec.conv_kernel)
        bias = None if spec == _NO_BIAS else draw.weight(channels)
        dt_bias, log_rate, skip = (draw.weight(spec.heads, dtype=torch.float32) for _ in range(3))
        # Heads that remember for long, so that a lost state shows.
        return Mamba2Inputs(mixed, filters, bias, draw.tokens(spec.heads), dt_bias, log_rate - 4, skip)

    def define(self, spec: Mamba2Spec, inputs: Mamba2Inputs, at: Tensor) -> Tensor:
        x, b, c = F.silu(convolution(inputs.mixed, inputs.filters, inputs.bias)).split(spec.widths, 1)
        x, steps = x.unflatten(1, (spec.heads, -1, 1)), F.softplus(inputs.dt + inputs.dt_bias).clamp(*spec.dt_limit)
        b, c = (
            own.unflatten(1, (spec.groups, 1, -1)).repeat_interleave(spec.heads // spec.groups, 1) for own in (b, c)
        )
        memory, rates, outputs = x.new_zeros(()), inputs.log_rate.exp()[:, None, None], []
        for value, key, query, step in zip(x, b, c, steps[..., None, None], strict=True):
            memory = memory * (-rates * step).exp() + step * value * key
            outputs.append((memory * query).sum(-1) + inputs.skip[:, None] * value[..., 0])
        return torch.stack(outputs)[at]

    def slack(self, spec: Mamba2Spec) -> float:
        return 3.0  # Where dt * B.C nearly cancels `skip`, rounding the convolution's output alone costs that much.
