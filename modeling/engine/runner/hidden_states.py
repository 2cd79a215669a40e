"""Passes a step's hidden states to the scoring or embedding call that asked for them, and collects each block's."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from modeling.arrays import Array, cumsum_from_zero, ranges, upload
from modeling.engine.request import Job
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.step import StepPlan
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.lora.manager import Adapters


def read_hidden_states(plan: StepPlan, running: RunningBatch, hidden: Tensor, adapters: Adapters) -> None:
    """Pass the hidden states at each request's `output_positions` to its `Job`, which is one API call."""
    if plan.num_decodes == len(plan.rows):
        return
    gathers = dict[tuple[Job, int], list[tuple[Array, int, int]]]()
    columns = (plan.rows, plan.num_computed, plan.query_lens, cumsum_from_zero(plan.query_lens)[:-1])
    for row, num_computed, count, start in zip(
        *(column[plan.num_decodes :].tolist() for column in columns), strict=True
    ):
        request = running.requests[row]
        if request.job and len(positions := request.output_positions):
            first, end = positions.searchsorted((num_computed, num_computed + count)).tolist()
            if (first := max(first, request.num_outputs_done)) < end:
                part = positions[first:end], start - num_computed, request.output_offset + first
                gathers.setdefault((request.job, request.adapter), []).append(part)
    for (job, slot), parts in gathers.items():
        wanted, shifts, offsets = zip(*parts, strict=True)
        counts = np.array(list(map(len, wanted)))
        tokens, output_indices = np.concatenate(wanted) + np.repeat(shifts, counts), ranges(np.array(offsets), counts)
        assert job.on_hidden_states
        states = hidden if hidden.dim() == 2 or job.all_hidden_states else hidden[:, -1]
        with adapters.applied(slot):
            job.on_hidden_states(states.index_select(0, upload(tokens, hidden.device)), output_indices)


def blocks_of(model: CausalLM) -> nn.ModuleList:
    count = getattr(model.config, "num_hidden_layers", None)
    for child in model.children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return child
    raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")


def with_block_inputs(
    model: CausalLM, forward: Callable[[], Tensor], aux_layer_ids: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """What `forward` returns, and the inputs of the blocks `aux_layer_ids`.

    One past the last block stands for its output.
    """
    blocks = blocks_of(model) if aux_layer_ids else nn.ModuleList()
    states = dict[int, Tensor]()

    def hook(layer_id: int) -> RemovableHandle:
        if layer_id == len(blocks):
            return blocks[-1].register_forward_hook(lambda _, __, output: states.update({layer_id: output.clone()}))
        return blocks[layer_id].register_forward_pre_hook(
            lambda _, inputs: states.update({layer_id: inputs[0].clone()})
        )

    hooks = [hook(layer_id) for layer_id in aux_layer_ids]
    try:
        return forward(), [states[layer_id] for layer_id in aux_layer_ids if layer_id in states]
    finally:
        for handle in hooks:
            handle.remove()


def with_all_hidden_states(model: CausalLM, forward: Callable[[], Tensor]) -> Tensor:
    """[tokens, layers + 1, hidden]: the input of each block, and then what `forward` returns."""
    final, states = with_block_inputs(model, forward, range(len(blocks_of(model))))
    if not states or any(state.shape != final.shape for state in states):
        raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")
    return torch.stack([*states, final], 1)
