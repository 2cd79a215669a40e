"""Both forms of latent attention, on both backends, against unpaged attention in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from modeling import registry
from modeling.attention import ForwardBatch, LayerState, RotarySpec
from modeling.attention.backends import mla
from modeling.attention.batch import SharedPrefixes
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from tests.support.setups import DEVICE, needs_triton

TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]
SMALL = LatentSpec(3, 40, 16, 24, RotarySpec((1.0, 0.3, 0.01), adjacent=True, mscale=1.1), 0.2)
FULL = LatentSpec(16, 512, 128, 128, RotarySpec(tuple(0.75**i for i in range(32)), adjacent=True), 0.1)


def turn(x, rotary):
    frequencies = torch.tensor(rotary.frequencies, device=DEVICE)
    angles = (torch.arange(len(x), device=DEVICE)[:, None, None] * frequencies).double()
    a, b = (x[..., ::2], x[..., 1::2]) if rotary.adjacent else x.chunk(2, -1)
    return torch.cat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1) * rotary.mscale


def definition(spec, q, latent, key, kv_b_weight, new):
    q, latent, key, kv_b_weight = q.double(), latent.double(), key.double(), kv_b_weight.double()
    keys, values = torch.einsum("kr,hdr->khd", latent, kv_b_weight).split([spec.nope_dim, spec.value_dim], -1)
    scores = torch.einsum("qhd,khd->hqk", q[-new:, :, : spec.nope_dim], keys)
    turned = turn(q[..., spec.nope_dim :], spec.rotary)[-new:], turn(key[:, None], spec.rotary)[:, 0]
    scores += torch.einsum("qhd,kd->hqk", *turned)
    future = torch.ones(new, len(q), dtype=torch.bool, device=DEVICE).triu(len(q) - new + 1)
    return torch.einsum("hqk,khd->qhd", (scores * spec.scale).masked_fill(future, -torch.inf).softmax(-1), values)


def check(name, spec, dtype, requests, page=1, shared=0):
    """`requests` are (new tokens, all tokens), and have their first `shared` in common. Returns the last plan."""
    torch.manual_seed(0)
    backend = registry.backends[name]()
    assert not backend.unsupported(spec, DEVICE, dtype)
    backend.prepare([spec], DEVICE, dtype)
    new, lengths = np.array(requests).T
    width = -(-lengths.max() // page)
    table = torch.randperm(len(new) * width, device=DEVICE).view(-1, width) + 1
    q, latent, key = (
        torch.randn(len(new), lengths.max(), *shape, device=DEVICE).to(dtype)
        for shape in ((spec.heads, spec.head_dim), (spec.rank,), (spec.rotary.width,))
    )
    latent[:, :shared], key[:, :shared], table[:, : shared // page] = (
        latent[0, :shared].clone(), key[0, :shared].clone(), table[0, : shared // page].clone(),
    )  # fmt: skip
    kv_b_weight = (torch.randn(spec.heads, spec.nope_dim + spec.value_dim, spec.rank) * spec.rank**-0.5).to(q)
    state = LayerState(0, {"latents": q.new_full((table.numel() + 1, page, *spec.state()[0].shape), torch.nan)})

    for starts, ends in ((0 * new, lengths - new), (lengths - new, lengths)):
        active = np.flatnonzero(ends > starts)
        batch = ForwardBatch.from_block_table(table[active], (ends - starts)[active], ends[active], page)
        if shared and batch.decode:
            batch = replace(batch, shared=SharedPrefixes(*np.array([[0], [len(new)], [shared]])), static=True)
        inputs = (torch.cat([x[i, starts[i] : ends[i]] for i in active]) for x in (q, latent, key))
        plan = backend.plan(spec, batch)
        found = backend.run(spec, LatentInputs(*inputs, kv_b_weight), state, plan)
    exact = torch.cat(
        [definition(spec, q[i, :n], latent[i, :n], key[i, :n], kv_b_weight, new[i]) for i, n in enumerate(lengths)]
    )
    assert ((found - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)).max() < TOLERANCE[dtype]
    return plan


@pytest.mark.parametrize("name", BACKENDS)
def test_a_step_that_takes_both_forms(name, monkeypatch):
    monkeypatch.setattr(mla, "EXPANDED_VALUES", 4000)
    plan = check(name, SMALL, torch.float32, [(1, 20), (40, 45), (7, 30), (1, 1)], page=4)
    assert len(plan.expanded.tokens) == 40 and len(plan.expanded.absorbed_tokens) == 9 and plan.expanded.spec.heads == 1


@pytest.mark.parametrize("name", BACKENDS)
def test_decoding_with_split_keys_and_a_shared_prefix(name):
    spec = replace(SMALL, heads=2, rotary=replace(SMALL.rotary, adjacent=False))
    assert check(name, spec, torch.float16, [(1, 170), (1, 35)], shared=32).expanded is None


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dtype"), [(16, torch.bfloat16), (128, torch.bfloat16), (16, torch.float32)])
def test_at_full_size(heads, dtype):
    spec = replace(FULL, heads=heads)
    check("triton", spec, dtype, [(1, 3000), (500, 700), (37, 1500), (1, 1), (1, 65)])
    check("triton", spec, dtype, [(1, 700 + 100 * i) for i in range(6)], shared=600)
