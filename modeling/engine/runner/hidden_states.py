"""Hidden states for scoring and embedding: their way to a job's reader, and those between a model's blocks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from modeling.arrays import Array, running_total, upload
from modeling.engine.request import Job
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.step import StepPlan
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.lora.manager import Adapters


def read_hidden_states(plan: StepPlan, running: RunningBatch, hidden: Tensor, adapters: Adapters) -> None:
    """Hand the wanted ones among a step's `hidden` states to their readers."""
    if plan.decoding == len(plan.rows):
        return
    starts = running_total(plan.counts)
    reads = dict[tuple[Job, int], list[tuple[Array, Array]]]()
    for place in range(plan.decoding, len(plan.rows)):
        request, first = running.requests[int(plan.rows[place])], plan.first[place]
        start, end = request.wanted.searchsorted([first, first + plan.counts[place]])
        if request.job and len(numbers := np.arange(max(start, request.read), end)):
            tokens = starts[place] - first + request.wanted[numbers]
            reads.setdefault((request.job, request.adapter), []).append((tokens, request.first_read + numbers))
    for (job, slot), parts in reads.items():
        tokens, numbers = (np.concatenate(column) for column in zip(*parts, strict=True))
        assert job.reader
        states = hidden if hidden.dim() == 2 or job.every_layer else hidden[:, -1]
        with adapters.applied(slot):
            job.reader(states.index_select(0, upload(tokens, hidden.device)), numbers)


def blocks_of(model: CausalLM) -> nn.ModuleList:
    count = getattr(model.config, "num_hidden_layers", None)
    for child in model.children():
        if isinstance(child, nn.ModuleList) and len(child) == count:
            return child
    raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")


def with_block_inputs(
    model: CausalLM, forward: Callable[[], Tensor], taps: Sequence[int]
) -> tuple[Tensor, list[Tensor]]:
    """What `forward` returns, and the inputs of the blocks `taps`. One past the last block stands for its output."""
    blocks = blocks_of(model) if taps else nn.ModuleList()
    states = dict[int, Tensor]()

    def hook(tap: int) -> RemovableHandle:
        if tap == len(blocks):
            return blocks[-1].register_forward_hook(lambda _, __, output: states.update({tap: output.clone()}))
        return blocks[tap].register_forward_pre_hook(lambda _, inputs: states.update({tap: inputs[0].clone()}))

    hooks = [hook(tap) for tap in taps]
    try:
        return forward(), [states[tap] for tap in taps if tap in states]
    finally:
        for handle in hooks:
            handle.remove()


def with_every_layer(model: CausalLM, forward: Callable[[], Tensor]) -> Tensor:
    """[tokens, layers + 1, hidden]: the input of each block, and then what `forward` returns."""
    final, states = with_block_inputs(model, forward, range(len(blocks_of(model))))
    if not states or any(state.shape != final.shape for state in states):
        raise ModelingError(f"output_hidden_states is not implemented for {model.config.model_type} models.")
    return torch.stack([*states, final], 1)
