"""Recurrent layers in plain torch: Gated DeltaNet, KDA, Mamba-2 and the short convolution.

A ragged batch is cut into padded groups of requests of like length.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.arrays import Array, cumsum_from_zero, upload
from modeling.attention import Backend, ForwardBatch, LayerState, Plan, rebound
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.kernels.reference.conv import causal_conv1d
from modeling.kernels.reference.delta_rule import channel_delta_rule, delta_rule, l2_norm
from modeling.kernels.reference.mamba2 import scan


class Group(NamedTuple):
    """N requests of like length, padded to L tokens by repeating their last."""

    linear_state_indices: Tensor
    """[N]: each request's row in the recurrent state."""
    has_initial_state: Tensor
    """[N, 1, 1]: false for a request that starts here, whose row may hold anything."""
    tokens: Tensor
    """[N, L]: indices into the step's tokens."""
    real: Tensor
    """[N, L, 1]: false for padding."""
    kept: Tensor
    """[N, conv_kernel - 1, 1]: the places, among the old history and the new tokens, of the next history."""
    unpadded: Tensor
    """The flat places in [N, L] that are not padding."""

    def after_history(self, history: Tensor, new: Tensor) -> Tensor:
        """[N, conv_kernel - 1 + L, C] in float32: the history, then the tokens of `new`. It advances `history`."""
        rows = self.linear_state_indices
        seen = torch.cat([history[rows].where(self.has_initial_state, 0), new[self.tokens]], 1)
        history[rows] = seen.take_along_dim(self.kept, 1)
        return seen.float()

    def initial_state(self, states: Tensor) -> Tensor:
        return states[self.linear_state_indices].where(self.has_initial_state[..., None], 0)

    def scatter(self, outputs: Tensor, out: Tensor) -> None:
        """Write `outputs` [N, L, ...] to their tokens in `out`."""
        out[self.tokens.flatten()[self.unpadded]] = outputs.flatten(0, 1)[self.unpadded].to(out.dtype)


class GroupsPlan(Plan):
    groups: list[Group] = rebound()


class _RecurrentBackend(Backend):
    """The base of the backends for layers with a convolution and a recurrent state."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def plan(self, spec: Any, batch: ForwardBatch, into: GroupsPlan | None = None) -> GroupsPlan:
        q_lens, starts = batch.q_lens_host, cumsum_from_zero(batch.q_lens_host)

        def group(requests: Array) -> Group:
            lengths = q_lens[requests, None]
            offset = np.arange(lengths.max())
            fields = (
                (batch.kv_lens_host > q_lens)[requests, None, None],
                starts[requests, None] + np.minimum(offset, lengths - 1),
                (offset < lengths)[..., None],
                (lengths + np.arange(spec.conv_kernel - 1))[..., None],
                np.flatnonzero(offset < lengths),
            )
            rows = batch.rows[upload(requests, batch.device)].long()
            return Group(rows, *(upload(field, batch.device) for field in fields))

        sizes = np.ceil(2 * np.log2(q_lens))
        groups = [group(np.flatnonzero(sizes == size)) for size in np.unique(sizes)]
        return GroupsPlan(groups=groups).place(batch.device, into)


class GatedDelta(_RecurrentBackend):
    def run(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        rule = channel_delta_rule if isinstance(spec, KDASpec) else delta_rule
        beta = spec.max_beta * inputs.b.float().sigmoid()[..., None]
        a = (inputs.a.float() + inputs.dt_bias).unflatten(1, (spec.value_heads, -1))
        rates, bound = inputs.A_log.float().exp()[:, None], spec.min_log_decay
        log_decay = -rates * F.softplus(a) if bound is None else bound * (rates * a).sigmoid()
        key_channels, repeats = spec.key_heads * spec.key_dim, spec.value_heads // spec.key_heads
        out = inputs.conv_input.new_empty(len(inputs.conv_input), spec.value_heads, spec.value_dim)
        for group in plan.groups:
            conv_input = F.silu(
                causal_conv1d(group.after_history(state["history"], inputs.conv_input), inputs.conv_weight)
            )
            q, k, v = conv_input.tensor_split([key_channels, 2 * key_channels], -1)
            q, k = (l2_norm(x.unflatten(-1, (-1, spec.key_dim))).repeat_interleave(repeats, 2) for x in (q, k))
            gates = (x[group.tokens].where(group.real[..., None], 0) for x in (beta, log_decay))
            q, k, v, b, g = (x.transpose(1, 2) for x in (q, k, v.unflatten(-1, (-1, spec.value_dim)), *gates))
            outputs, final_state = rule(q * spec.key_dim**-0.5, k, v, b, g, group.initial_state(state["memory"]))
            state["memory"][group.linear_state_indices] = final_state
            group.scatter(outputs.transpose(1, 2), out)
        return out


class Mamba2(_RecurrentBackend):
    def run(self, spec: Mamba2Spec, inputs: Mamba2Inputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        steps = F.softplus(inputs.dt.float() + inputs.dt_bias).clamp(*spec.dt_limit)
        rates = inputs.A_log.exp()
        out = inputs.conv_input.new_empty(len(inputs.conv_input), spec.heads, spec.head_dim)
        for group in plan.groups:
            seen = group.after_history(state["history"], inputs.conv_input)
            x, b, c = F.silu(causal_conv1d(seen, inputs.conv_weight, inputs.bias)).split(spec.widths, -1)
            x, dt = x.unflatten(-1, (spec.heads, -1)), steps[group.tokens].where(group.real, 0)
            b, c = (tensor.unflatten(-1, (spec.groups, -1)) for tensor in (b, c))
            outputs, final_state = scan(x * dt[..., None], b, c, -rates * dt, group.initial_state(state["memory"]))
            state["memory"][group.linear_state_indices] = final_state
            group.scatter(outputs + inputs.skip[:, None] * x, out)
        return out


class Conv(_RecurrentBackend):
    def run(self, spec: ConvSpec, inputs: ConvInputs, state: LayerState, plan: GroupsPlan) -> Tensor:
        gated = inputs.x * inputs.input_gate
        out = inputs.x.new_empty(inputs.x.shape)
        for group in plan.groups:
            conv_input = causal_conv1d(group.after_history(state["history"], gated), inputs.conv_weight, inputs.bias)
            group.scatter(conv_input * inputs.output_gate[group.tokens], out)
        return out
