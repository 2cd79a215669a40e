"""Gated DeltaNet, KDA, Mamba-2 and the short convolution on the CPU's kernels."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import cumsum_from_zero
from modeling.attention import Backend, Capture, ForwardBatch, LayerState, Plan, copied, matched
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.errors import ModelingError
from modeling.kernels.cpu.compiler import threads_for, workspace
from modeling.kernels.cpu.language import LANES
from modeling.kernels.cpu.operands import with_unit_stride
from modeling.kernels.cpu.recurrent import convolve, delta_rule, selective_scan


class RequestsPlan(Plan):
    table: Tensor = copied()
    tokens: int = matched()

    @property
    def requests(self) -> tuple[int, int]:
        """The kernels' `Requests`."""
        return self.table.data_ptr(), len(self.table)


def _rows(x: Tensor) -> tuple[int, int]:
    return x.data_ptr(), x.stride(0)


class _RecurrentBackend(Backend):
    def sizes(self, spec: Any) -> tuple[int, ...]:
        """Those that the kernels go through in vectors."""
        raise NotImplementedError

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return [f"its sizes are multiples of {LANES}"] * any(size % LANES for size in self.sizes(spec))

    def capture(self, spec: Any) -> Capture:
        return Capture.DECODE

    def plan(self, spec: Any, batch: ForwardBatch, into: RequestsPlan | None = None) -> RequestsPlan:
        q_lens, bounds = batch.q_lens_host, cumsum_from_zero(batch.q_lens_host)
        table = np.stack([bounds[:-1], bounds[1:], batch.rows.numpy(), batch.kv_lens_host > q_lens], 1, dtype=np.int64)
        return RequestsPlan(torch.from_numpy(table), int(bounds[-1])).place(batch.device, into)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        history: Tensor,
        plan: RequestsPlan,
        out: int,
        gates: tuple[Tensor, ...] = (),
    ) -> None:
        """The convolution of x, written to the address `out`."""
        if x.shape[0] != plan.tokens:
            raise ModelingError(f"The batch has {plan.tokens} tokens, but the layer was given {len(x)}.")
        dtype, (channels, conv_kernel) = x.dtype, weight.shape
        x, *gates = (with_unit_stride(tensor, dtype) for tensor in (x, *gates))  # type: ignore[assignment]
        weight, bias = weight.to(dtype).contiguous(), None if bias is None else with_unit_stride(bias, dtype)
        convolve(dtype, history.dtype, conv_kernel, bool(gates))(
            threads_for(x.numel() * 16),
            *plan.requests,
            channels,
            *_rows(x),
            *((*_rows(gates[0]), *_rows(gates[1])) if gates else (0,) * 4),
            weight.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            *_rows(history),
            out,
        )


class GatedDelta(_RecurrentBackend):
    def sizes(self, spec: GatedDeltaSpec) -> tuple[int, ...]:
        return spec.key_dim, spec.value_dim

    def run(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, state: LayerState, plan: RequestsPlan) -> Tensor:
        x, convolved = inputs.conv_input, workspace(plan.tokens * spec.channels)
        self.convolve(x, inputs.conv_weight, None, state["history"], plan, convolved)
        b, a = with_unit_stride(inputs.b, x.dtype), with_unit_stride(inputs.a, x.dtype)
        dt_bias, a_log = with_unit_stride(inputs.dt_bias, torch.float32), with_unit_stride(inputs.A_log, torch.float32)
        out = x.new_empty((plan.tokens, spec.value_heads, spec.value_dim))
        delta_rule(x.dtype, spec.key_dim, spec.value_dim, isinstance(spec, KDASpec), spec.max_beta, spec.min_log_decay)(
            threads_for(out.numel() * spec.key_dim),
            *(*plan.requests, spec.key_heads, spec.value_heads, convolved, spec.channels, *_rows(b), *_rows(a)),
            *(dt_bias.data_ptr(), a_log.data_ptr(), *_rows(state["memory"]), out.data_ptr()),
        )
        return out


class Mamba2(_RecurrentBackend):
    def sizes(self, spec: Mamba2Spec) -> tuple[int, ...]:
        return spec.head_dim, spec.state_size

    def run(self, spec: Mamba2Spec, inputs: Mamba2Inputs, state: LayerState, plan: RequestsPlan) -> Tensor:
        x, channels = inputs.conv_input, sum(spec.widths)
        convolved = workspace(plan.tokens * channels)
        self.convolve(x, inputs.conv_weight, inputs.bias, state["history"], plan, convolved)
        dt = with_unit_stride(inputs.dt, x.dtype)
        dt_bias, a_log, skip = (with_unit_stride(t, torch.float32) for t in (inputs.dt_bias, inputs.A_log, inputs.skip))
        out = x.new_empty((plan.tokens, spec.heads, spec.head_dim))
        selective_scan(x.dtype)(
            threads_for(out.numel() * spec.state_size),
            *(*plan.requests, spec.heads, spec.head_dim, spec.groups, spec.state_size, convolved, channels),
            *(*_rows(dt), dt_bias.data_ptr(), *spec.dt_limit, a_log.data_ptr(), skip.data_ptr()),
            *(*_rows(state["memory"]), out.data_ptr()),
        )
        return out


class Conv(_RecurrentBackend):
    def sizes(self, spec: ConvSpec) -> tuple[int, ...]:
        return (spec.channels,)

    def run(self, spec: ConvSpec, inputs: ConvInputs, state: LayerState, plan: RequestsPlan) -> Tensor:
        out, gates = inputs.x.new_empty(inputs.x.shape), (inputs.input_gate, inputs.output_gate)
        self.convolve(inputs.x, inputs.conv_weight, inputs.bias, state["history"], plan, out.data_ptr(), gates)
        return out
