"""Recurrent layers on the Triton kernels: Gated DeltaNet, KDA, Mamba-2 and the short convolution."""

from abc import abstractmethod
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, cumsum_from_zero, segment_indices
from modeling.attention import Backend, Capture, ForwardBatch, LayerState, Plan, copied, matched
from modeling.attention.backend import Commit
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.kernels.reference.delta_rule import BLOCK
from modeling.kernels.triton.recurrent import delta_rule, mamba2
from modeling.kernels.triton.recurrent.conv import ITEM_SIZE, Walk, advance_history, convolve

MAX_CONV_KERNEL = 16
MAX_KEY_DIM = 128
MAX_VALUE_DIM = 256
MAX_STATE_SIZE = 256
VERIFY_BLOCK = 8
"""The tokens of a convolution's work item in a step that verifies drafts."""


class ItemsPlan(Plan):
    linear_state_indices: Tensor = copied()
    items: Tensor = copied()
    sizes: tuple[int, int, int] = matched()
    verify: bool = matched()
    """Then all requests go token by token, and none counts among the one-token requests."""

    @property
    def block(self) -> int:
        return VERIFY_BLOCK if self.verify else BLOCK

    def lists(self) -> tuple[Tensor, ...]:
        """The work items of one-token requests, of the other requests, and of those cut into blocks."""
        return self.items.split_with_sizes(self.sizes)


class _RecurrentBackend(Backend):
    """The base of the backends for layers with a convolution and a recurrent state."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        length = spec.conv_kernel
        return [f"a convolution over {length} tokens exceeds {MAX_CONV_KERNEL}"] if length > MAX_CONV_KERNEL else []

    def capture(self, spec: Any) -> Capture:
        return Capture.ALWAYS

    def follows_positions(self, spec: Any) -> bool:
        return True

    def commits_later(self, spec: Any) -> bool:
        return True

    def plan(self, spec: Any, batch: ForwardBatch, into: ItemsPlan | None = None) -> ItemsPlan:
        q_lens, starts = batch.q_lens_host, cumsum_from_zero(batch.q_lens_host)
        has_initial_state = batch.kv_lens_host > q_lens

        def items(request: Array, offset: Array | int = 0, capacity: int = 0) -> Array:
            rows = np.zeros((max(len(request), capacity), ITEM_SIZE), np.int32)
            columns = request, starts[request], offset, q_lens[request], has_initial_state[request]
            for idx, column in enumerate(columns):
                rows[: len(request), idx] = column
            return rows

        single = (q_lens == 1) & (batch.decode or not (batch.static or batch.verify))
        block = VERIFY_BLOCK if batch.verify else BLOCK
        request, index = segment_indices(ceil_div(q_lens, block) * ~single)
        capacity = len(batch.positions) // block + len(q_lens) if batch.static and not batch.decode else 0
        lists = items(np.flatnonzero(single)), items(np.flatnonzero(~single)), items(request, index * block, capacity)
        return ItemsPlan(
            linear_state_indices=batch.rows,
            items=torch.from_numpy(np.concatenate(lists)),
            sizes=(len(lists[0]), len(lists[1]), len(lists[2])),
            verify=batch.verify,
        ).place(batch.device, into)

    def run(self, spec: Any, inputs: Any, state: LayerState, plan: ItemsPlan) -> Tensor:
        return self._run(spec, inputs, state, plan, advance=True)[0]

    def run_uncommitted(self, spec: Any, inputs: Any, state: LayerState, plan: ItemsPlan) -> tuple[Tensor, Commit]:
        return self._run(spec, inputs, state, plan, advance=False)

    @abstractmethod
    def _run(self, spec: Any, inputs: Any, state: LayerState, plan: ItemsPlan, advance: bool) -> tuple[Tensor, Commit]:
        """The output, and the `Commit` that is still to be made unless `advance`."""


class GatedDelta(_RecurrentBackend):
    def unsupported(self, spec: GatedDeltaSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        limits = (spec.key_dim, MAX_KEY_DIM), (spec.value_dim, MAX_VALUE_DIM)
        too_large = [f"recurrent heads of size {size} exceed {limit}" for size, limit in limits if size > limit]
        return too_large + super().unsupported(spec, device, dtype)

    def _run(
        self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, state: LayerState, plan: ItemsPlan, advance: bool
    ) -> tuple[Tensor, Commit]:
        conv_input, rows, memory = inputs.conv_input, plan.linear_state_indices, state["memory"]
        heads = delta_rule.Heads(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim)
        ranges = spec.max_beta, spec.min_log_decay
        gates = delta_rule.Gates(inputs.b, inputs.a, inputs.dt_bias, inputs.A_log, *ranges, isinstance(spec, KDASpec))
        qkv = conv_input.new_empty(conv_input.shape)
        out = conv_input.new_empty(len(conv_input), spec.value_heads, spec.value_dim)
        convolution = (conv_input, inputs.conv_weight, state["history"], qkv)
        singles, requests, blocks = plan.lists()
        if len(singles):
            delta_rule.causal_conv1d(*convolution, singles, rows, heads, 1)
            delta_rule.token_scan(qkv, gates, memory, out, Walk(singles, rows, one_token=True), heads)
        if len(requests):
            delta_rule.causal_conv1d(*convolution, blocks, rows, heads, plan.block, advance)
            if plan.verify:
                delta_rule.token_scan(qkv, gates, memory, out, Walk(requests, rows, advance=advance), heads)
            else:
                delta_rule.chunked_scan(qkv, gates, memory, out, blocks, requests, rows, heads)

        def commit(accepted: Tensor) -> None:
            advance_history(conv_input, state["history"], requests, rows, accepted)
            delta_rule.token_scan(qkv, gates, memory, None, Walk(requests, rows, accepted=accepted), heads)

        return out, commit


class Mamba2(_RecurrentBackend):
    def unsupported(self, spec: Mamba2Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        too_large = [f"a state of size {spec.state_size} exceeds {MAX_STATE_SIZE}"] * (spec.state_size > MAX_STATE_SIZE)
        return too_large + super().unsupported(spec, device, dtype)

    def _run(
        self, spec: Mamba2Spec, inputs: Mamba2Inputs, state: LayerState, plan: ItemsPlan, advance: bool
    ) -> tuple[Tensor, Commit]:
        singles, requests, blocks = plan.lists()
        conv_input, rows, memory = inputs.conv_input, plan.linear_state_indices, state["memory"]
        steps = mamba2.Steps(inputs.dt, inputs.dt_bias, inputs.A_log, inputs.skip, spec.dt_limit)
        xbc = conv_input.new_empty(conv_input.shape)
        out = conv_input.new_empty(len(conv_input), spec.heads, spec.head_dim)
        convolution = (conv_input, inputs.conv_weight, inputs.bias, state["history"], xbc)
        if len(singles):
            convolve(*convolution, singles, rows, 1)
            mamba2.token_scan(xbc, steps, memory, out, Walk(singles, rows, one_token=True), spec.groups)
        if len(requests):
            convolve(*convolution, blocks, rows, plan.block, advance=advance)
            if plan.verify:
                mamba2.token_scan(xbc, steps, memory, out, Walk(requests, rows, advance=advance), spec.groups)
            else:
                mamba2.chunked_scan(xbc, steps, memory, out, requests, rows, spec.groups)

        def commit(accepted: Tensor) -> None:
            advance_history(conv_input, state["history"], requests, rows, accepted)
            mamba2.token_scan(xbc, steps, memory, None, Walk(requests, rows, accepted=accepted), spec.groups)

        return out, commit


class Conv(_RecurrentBackend):
    def _run(
        self, spec: ConvSpec, inputs: ConvInputs, state: LayerState, plan: ItemsPlan, advance: bool
    ) -> tuple[Tensor, Commit]:
        (singles, requests, blocks), rows = plan.lists(), plan.linear_state_indices
        out = inputs.x.new_empty(inputs.x.shape)
        convolution = (inputs.x, inputs.conv_weight, inputs.bias, state["history"], out)
        for items, tokens in ((singles, 1), (blocks, plan.block)):
            if len(items):
                convolve(*convolution, items, rows, tokens, (inputs.input_gate, inputs.output_gate), advance)
        return out, partial(advance_history, inputs.x, state["history"], requests, rows, gate=inputs.input_gate)
