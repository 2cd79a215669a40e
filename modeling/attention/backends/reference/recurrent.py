"""The gated delta rule in plain torch."""

import torch.nn.functional as F
from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.reference.groups import GroupsPlan, InGroups
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec
from modeling.kernels.reference.conv import causal_conv1d
from modeling.kernels.reference.delta_rule import channel_delta_rule, delta_rule, l2_norm


class Recurrent(InGroups):
    rule = staticmethod(delta_rule)

    def run(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        beta, steps = inputs.b.float().sigmoid()[..., None], F.softplus(inputs.a.float() + inputs.a_bias)
        log_decay = -inputs.log_rate.float().exp()[:, None] * steps.unflatten(1, (spec.value_heads, -1))
        key_channels, repeats = spec.key_heads * spec.key_dim, spec.value_heads // spec.key_heads
        out = inputs.mixed.new_empty(len(inputs.mixed), spec.value_heads, spec.value_dim)
        for group in plan.groups:
            mixed = F.silu(causal_conv1d(group.after_history(state["history"], inputs.mixed), inputs.filters))
            q, k, v = mixed.tensor_split([key_channels, 2 * key_channels], -1)
            q, k = (l2_norm(x.unflatten(-1, (-1, spec.key_dim))).repeat_interleave(repeats, 2) for x in (q, k))
            gates = (x[group.tokens].where(group.real[..., None], 0) for x in (beta, log_decay))
            q, k, v, b, g = (x.transpose(1, 2) for x in (q, k, v.unflatten(-1, (-1, spec.value_dim)), *gates))
            outputs, memory = self.rule(q * spec.key_dim**-0.5, k, v, b, g, group.memory(state["memory"]))
            state["memory"][group.linear_state_indices] = memory
            group.scatter(outputs.transpose(1, 2), out)
        return out


class KDA(Recurrent):
    rule = staticmethod(channel_delta_rule)
