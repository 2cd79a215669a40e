"""Mamba-2 in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.reference.groups import GroupsPlan, InGroups
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.kernels.reference.conv import causal_conv1d
from modeling.kernels.reference.mamba2 import scan


class Mamba2(InGroups):
    def run(self, spec: Mamba2Spec, inputs: Mamba2Inputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        steps, rates = F.softplus(inputs.dt.float() + inputs.dt_bias).clamp(*spec.dt_limit), inputs.log_rate.exp()
        out = inputs.mixed.new_empty(len(inputs.mixed), spec.heads, spec.head_dim)
        for group in plan.groups:
            seen = group.after_history(state["history"], inputs.mixed)
            x, b, c = F.silu(causal_conv1d(seen, inputs.filters, inputs.bias)).split(spec.widths, -1)
            x, dt = x.unflatten(-1, (spec.heads, -1)), steps[group.tokens].where(group.real, 0)
            b, c = (own.unflatten(-1, (spec.groups, -1)) for own in (b, c))
            outputs, memory = scan(x * dt[..., None], b, c, -rates * dt, group.memory(state["memory"]))
            state["memory"][group.linear_state_indices] = memory
            group.scatter(outputs + inputs.skip[:, None] * x, out)
        return out
