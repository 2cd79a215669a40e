"""`load_model` on a process group that a host has made."""

import pytest
import torch
import torch.distributed as dist

import modeling
from modeling import ModelingError
from modeling.attention import ForwardBatch, attach_state, state_parts
from tests.support.tiny import tokens

IDS = tokens(12, 0)


def hosted_logits(rank, folder):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    model = modeling.load_model(folder, device="cpu", process_group=dist.new_group([0, 1], backend="gloo"))
    parts = state_parts(model)
    attach_state(
        model, [{part.name: torch.empty(1, 16, *part.shape) for part in layer_parts} for layer_parts in parts], 16
    )
    batch = ForwardBatch.from_block_table(torch.tensor([[0]]), [12], [12], 16)
    return model.logits(model(torch.tensor(IDS), batch)), parts[0][0].shape


@pytest.mark.parametrize(("name", "shape"), [("mixtral", (1, 16)), ("deepseek_v3", (40,))])
def test_each_rank_gets_its_shard_and_the_whole_result(name, shape, family, two):
    for logits, stored in two(hosted_logits, family(name).folder):
        torch.testing.assert_close(logits, family(name).logits(IDS), atol=1e-4, rtol=0)
        assert stored == shape


def test_a_group_is_needed(llama):
    with pytest.raises(ModelingError, match="the host's process_group"):
        modeling.load_model(llama.folder, tensor_parallel=2)
    with pytest.raises(ModelingError, match=r"must be a torch\.distributed group"):
        modeling.load_model(llama.folder, process_group=2)
