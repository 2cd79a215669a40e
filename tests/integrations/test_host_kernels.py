"""The Triton kernels that run inside host engines, on tensors that are laid out as the hosts' are."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from modeling import registry
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState, RotarySpec
from modeling.attention.specs.dense import UnnormedInputs
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.integrations.hosted_attention import HostAttention, RecurrentPlanner, rotated_dense, rotated_latent
from modeling.kernels.reference.qkv_norm import QKNorm
from tests.support.setups import DEVICE, needs_triton

pytestmark = needs_triton
HEADS, KV_HEADS, SIZE, BLOCK = 4, 2, 16, 16
ROTARY = RotarySpec(tuple(500.0 ** (-pair / 8) for pair in range(8)))
SPEC = AttentionSpec(HEADS, KV_HEADS, SIZE, rotary=ROTARY)


class Unused(HostAttention):
    run = None


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random(*shape):
    return torch.randn(shape).to(DEVICE)


def plan_rope(spec, positions, triton=True):
    backend = Unused()
    backend.triton = triton
    return backend.plan(spec, ForwardBatch.from_positions(positions))


def new_tokens(count):
    """Views of one projection's output."""
    return random(count, HEADS + 2 * KV_HEADS, SIZE).split([HEADS, KV_HEADS, KV_HEADS], 1)


def rotated_by_transformers(q, k, positions):
    angles = (positions[:, None] * torch.tensor(ROTARY.frequencies, device=DEVICE)).repeat(1, 2)
    return apply_rotary_pos_emb(q, k, angles.cos(), angles.sin())


def test_qk_norm_and_rope_in_one_kernel():
    (q, k, v), positions = new_tokens(3), torch.tensor([0, 7, 90], device=DEVICE)
    norm = QKNorm(random(SIZE), random(SIZE), 1e-6)
    found = rotated_dense(UnnormedInputs(q, k, v, None, norm), plan_rope(SPEC, positions))
    normed = (torch.rms_norm(x, [SIZE], weight, 1e-6) for x, weight in zip((q, k), norm, strict=False))
    torch.testing.assert_close(found, (*rotated_by_transformers(*normed, positions), v), atol=1e-4, rtol=0)


@pytest.mark.parametrize("triton", [False, True])
def test_rope_of_latent_attention(triton):
    spec, positions = LatentSpec(HEADS, 32, 8, 8, ROTARY, 1.0), torch.tensor([3, 50], device=DEVICE)
    inputs = SimpleNamespace(q=random(2, HEADS, 8 + SIZE), rotary_key=random(2, 32 + SIZE)[:, 32:])
    q, key = rotated_by_transformers(inputs.q[..., 8:], inputs.rotary_key[:, None], positions)
    found = rotated_latent(spec, inputs, plan_rope(spec, positions, triton))
    torch.testing.assert_close(found, (torch.cat([inputs.q[..., :8], q], -1), key), atol=1e-4, rtol=0)


@pytest.mark.parametrize("features", [{}, {"window": 100, "soft_cap": 2.0, "sinks": True}], ids=["plain", "features"])
def test_decode_on_the_cache_of_flash_attention(features, monkeypatch):
    """The last request is a CUDA graph's padding. The longest one is split."""
    from modeling.integrations.vllm import flash_cache

    if features:
        monkeypatch.setattr("modeling.kernels.triton.attention.decode_work.UNSORTED_REQUESTS", 1)
    spec, lengths = replace(SPEC, **features), torch.tensor([300, 1, 70, 0], dtype=torch.int32, device=DEVICE)
    table, positions = torch.randperm(80).view(4, 20).int().to(DEVICE), (lengths.long() - 1).clamp(min=0)
    slots = table[range(4), positions // BLOCK] * BLOCK + positions % BLOCK
    slots[-1] = -1
    memory = random(81, BLOCK, KV_HEADS, 2 * SIZE)
    expected_memory, sinks = memory.clone(), random(HEADS) if spec.sinks else None
    layer = SimpleNamespace(kv_cache=memory[1:].transpose(1, 2), layer_name="layer")
    metadata = SimpleNamespace(seq_lens=lengths, block_table=table, max_query_len=1)
    context = SimpleNamespace(attn_metadata={"layer": metadata}, slot_mapping={"layer": slots})
    inputs, decode = AttentionInputs(*new_tokens(4), sinks), flash_cache.plan(spec, metadata, 4, torch.float32)
    out = flash_cache.attend(spec, inputs, layer, context, plan_rope(spec, positions), decode)
    assert decode.spans[0, 1] > 1

    q, k = rotated_by_transformers(inputs.q, inputs.k, positions)
    expected_memory[1:].flatten(0, 1)[slots[:-1]] = torch.cat([k, inputs.v], -1)[:-1]
    torch.testing.assert_close(memory, expected_memory, atol=2e-4, rtol=0)
    for request, length in enumerate(lengths[:-1].tolist()):
        seen = expected_memory[1:][table[request]].flatten(0, 1)[:length][-(spec.window or length) :]
        keys, values = seen.repeat_interleave(HEADS // KV_HEADS, 1).split(SIZE, -1)
        scores = torch.einsum("hd,thd->ht", q[request], keys) * spec.scale
        if features:
            scores = torch.cat([2 * (scores / 2).tanh(), sinks[:, None]], 1)
        expected = torch.einsum("ht,thd->hd", scores.softmax(-1)[:, : len(seen)], values)
        torch.testing.assert_close(out[request], expected, atol=2e-4, rtol=0)


def test_recurrent_states_whose_rows_lie_apart():
    """A prefill and two decode steps, the second of which refills the first one's plan."""
    spec = GatedDeltaSpec(1, 2, 16, 16, 4)
    (memory, history), pages = spec.state(), torch.full((4, 1024), torch.nan, device=DEVICE)
    apart = {"memory": pages[:, :512].view(4, *memory.shape), "history": pages[:, 512:704].view(4, *history.shape)}
    packed = {name: tensor.contiguous() for name, tensor in apart.items()}
    ours, reference = (registry.backends[name]() for name in ("triton", "torch"))
    planner, weights = RecurrentPlanner(spec, ours), (random(spec.channels, 4), random(2), random(2) - 2)
    for rows, *lengths in (([3, 1], [70, 1], [70, 1]), ([3, 1], [1, 1], [71, 2]), ([1, 3], [1, 1], [3, 72])):
        step, tokens = (torch.tensor(rows, device=DEVICE), *map(np.array, lengths)), sum(lengths[0])
        b, a = random(2, tokens, 2)
        inputs = GatedDeltaInputs(random(tokens, spec.channels), weights[0], b, a, *weights[1:])
        found = ours.run(spec, inputs, LayerState(0, apart), planner.plan(*step))
        expected = reference.run(spec, inputs, LayerState(0, packed), RecurrentPlanner(spec, reference).plan(*step))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert pages[:, 704:].isnan().all() and pages[[0, 2]].isnan().all()
