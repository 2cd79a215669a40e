"""The gated delta rule on the Triton kernels."""

import torch
from torch import Tensor

from modeling.attention import LayerState
from modeling.attention.backends.triton.items import InItems, ItemsPlan
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec
from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.channel_decay import token_scan
from modeling.kernels.triton.delta_rule import Gates, Heads, causal_conv1d, chunked_scan, recurrent_step

MAX_HEAD_DIM = 128


class Recurrent(InItems):
    step, scan = staticmethod(recurrent_step), staticmethod(chunked_scan)

    def unsupported(self, spec: GatedDeltaSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        size = max(spec.key_dim, spec.value_dim)
        own = [f"recurrent heads of size {size} exceed {MAX_HEAD_DIM}"] if size > MAX_HEAD_DIM else []
        return own + super().unsupported(spec, device, dtype)

    def run(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, state: LayerState, plan: ItemsPlan) -> Tensor:
        mixed, rows = inputs.mixed, plan.linear_state_indices
        heads = Heads(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
        gates = Gates(inputs.b, inputs.a, inputs.a_bias, inputs.log_rate)
        qkv, out = mixed.new_empty(mixed.shape), mixed.new_empty(len(mixed), spec.value_heads, spec.value_dim)
        singles, requests, blocks = plan.lists()
        if len(singles):
            causal_conv1d(mixed, inputs.filters, state["history"], qkv, singles, rows, heads, 1)
            self.step(qkv, gates, state["memory"], out, singles, rows, heads)
        if len(requests):
            causal_conv1d(mixed, inputs.filters, state["history"], qkv, blocks, rows, heads, BLOCK)
            self.scan(qkv, gates, state["memory"], out, blocks, requests, rows, heads)
        return out


class KDA(Recurrent):
    step = staticmethod(token_scan)

    @staticmethod
    def scan(
        qkv: Tensor,
        gates: Gates,
        memory: Tensor,
        out: Tensor,
        blocks: Tensor,
        requests: Tensor,
        rows: Tensor,
        heads: Heads,
    ) -> None:
        token_scan(qkv, gates, memory, out, requests, rows, heads)
