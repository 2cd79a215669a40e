"""Mamba-2 on the Triton kernels."""

import torch
from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.triton.items import InItems, ItemsPlan
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.conv import convolve
from modeling.kernels.triton.mamba2 import Steps, chunked_scan, state_update

MAX_STATE_SIZE = 256


class Mamba2(InItems):
    def unsupported(self, spec: Mamba2Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        own = [f"a state of size {spec.state_size} exceeds {MAX_STATE_SIZE}"] * (spec.state_size > MAX_STATE_SIZE)
        return own + super().unsupported(spec, device, dtype)

    def run(self, spec: Mamba2Spec, inputs: Mamba2Inputs, state: LayerState, plan: ItemsPlan) -> Tensor:
        (singles, requests, blocks), rows, mixed = plan.lists(), plan.linear_state_indices, inputs.mixed
        steps = Steps(inputs.dt, inputs.dt_bias, inputs.log_rate, inputs.skip, spec.dt_limit)
        xbc, out = mixed.new_empty(mixed.shape), mixed.new_empty(len(mixed), spec.heads, spec.head_dim)
        if len(singles):
            convolve(mixed, inputs.filters, inputs.bias, state["history"], xbc, singles, rows, 1)
            state_update(xbc, steps, state["memory"], out, singles, rows, spec.groups)
        if len(requests):
            convolve(mixed, inputs.filters, inputs.bias, state["history"], xbc, blocks, rows, BLOCK)
            chunked_scan(xbc, steps, state["memory"], out, requests, rows, spec.groups)
        return out
