"""The dense kernels at the sizes and in the modes that `check-backend` leaves out."""

import numpy as np
import pytest
import torch

from modeling import registry
from modeling.attention import AttentionSpec, LayerState
from modeling.attention.batch import SharedPrefixes
from modeling.testing.cases import rotary
from modeling.testing.scenario import Scenario
from tests.support.setups import DEVICE, GPU, needs_hopper, needs_triton

SPECS = {
    "grouped": AttentionSpec(8, 2, 128, rotary=rotary(128)),
    "size 64": AttentionSpec(9, 3, 64, rotary=rotary(64)),
    "odd sizes": AttentionSpec(6, 2, 24, value_dim=40, rotary=rotary(12, adjacent=True, offset=4, mscale=1.2)),
    "size 256, window, cap": AttentionSpec(2, 1, 256, window=70, soft_cap=2.0, rotary=rotary(64)),
    "interleaved RoPE, window": AttentionSpec(4, 2, 32, window=90, rotary=rotary(32, adjacent=True, mscale=1.2)),
    "size 512": AttentionSpec(8, 1, 512, rotary=rotary(512)),
    "sinks, short window": AttentionSpec(4, 1, 64, window=5, sinks=True, scale=0.3),
    "sinks, many heads": AttentionSpec(40, 1, 32, sinks=True, rotary=rotary(32)),
    "alibi": AttentionSpec(3, 3, 80, alibi=(0.5, 0.1, 0.01)),
}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def start(backend, spec, dtype, lengths, page, **options):
    return Scenario(registry.backends[backend](), spec, DEVICE, dtype, lengths, page, **options)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SPECS)
def test_prefill_mixed_and_decode(name, backend, dtype):
    long = 700 if GPU else 70 if name.endswith("many heads") else 140
    case = start(backend, SPECS[name], dtype, [long + 3, 4, 38], page=1 if dtype == torch.float32 else 16)
    case.step([long - 50, 1, 17])
    case.step([50, 1, 0])
    case.step([1, 0, 20])
    case.step([1, 1, 1])
    case.step([1, 1, 0])


@pytest.mark.gpu
@pytest.mark.parametrize(("requests", "longest"), [(1, 9000), (8, 3000), (12, 700), (24, 700), (40, 700), (200, 700)])
def test_each_decode_tile_on_uneven_lengths(requests, longest):
    prompts = np.random.default_rng(0).integers(1, longest, requests)
    case = start("triton", SPECS["grouped"], torch.bfloat16, (prompts + 1).tolist(), page=1)
    case.step(prompts.tolist())
    case.step([1] * requests, static=True)


@pytest.mark.gpu
def test_rope_in_16_bits_has_exact_angles_at_any_position():
    from modeling.kernels.triton.attention.rotary import Rotary, apply_rope

    positions = torch.linspace(0, 10_000_000, 4096, device=DEVICE).int()
    frequencies = 500000.0 ** -torch.linspace(0, 1, 64, device=DEVICE)
    unit = (torch.arange(128, device=DEVICE) < 64).half().repeat(len(positions), 1, 1)
    angles = (positions[:, None] * frequencies).double()
    found = apply_rope(unit, positions, Rotary(frequencies, 1.0, False, 0))[:, 0]
    assert (found - torch.cat([angles.cos(), angles.sin()], 1)).abs().max() <= 2**-12 + 2e-6


@pytest.mark.parametrize("backend", BACKENDS)
def test_head_major_storage(backend):
    case = start(backend, SPECS["grouped"], torch.float16, [40, 9], page=16)
    head_major = {name: x.transpose(1, 2).contiguous().transpose(1, 2) for name, x in case.state.parts.items()}
    case.state = LayerState(0, head_major)
    case.step([39, 8])
    case.step([1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["grouped", "sinks, many heads"])
def test_shared_prefix_is_read_in_the_step_that_writes_it_and_once_in_decode(name, backend):
    shared = 1200 if GPU else 80
    case = start(backend, SPECS[name], torch.float16, [shared + 9] * 5, page=16, shared=shared)
    case.num_computed[1:] = shared
    case.step([shared + 3, 1, 2, 7, 4])
    groups = SharedPrefixes(np.array([0, 3]), np.array([2, 2]), np.array([shared, 48]))
    plan = case.step([1] * 5, shared=groups, static=True)
    if backend == "triton":
        assert plan.work.lists()[2][:, 1].sum() > 0
    groups = SharedPrefixes(np.array([1]), np.array([4]), np.array([shared]))
    assert case.step([1] * 5, into=plan, shared=groups, static=True) is plan


@needs_triton
def test_a_static_plan_is_refilled_for_other_lengths():
    case = start("triton", SPECS["grouped"], torch.float16, [140, 140], page=16)
    plan = case.step([69, 1], static=True)
    assert case.step([35, 35], into=plan, static=True) is plan
    with pytest.raises(ValueError, match="when its graph was captured"):
        case.step([5, 5], into=plan, static=True)


@pytest.mark.gpu
def test_pool_past_two_to_the_31_elements():
    first_page = 2**31 // (16 * 2 * 128) + 5
    case = start("triton", SPECS["grouped"], torch.bfloat16, [301, 41], page=16, first_page=first_page)
    assert case.state["keys"].numel() > 2**31
    case.step([300, 40])
    case.step([1, 1])


@needs_triton
@pytest.mark.parametrize("name", ["size 64", "size 256, window, cap"])
def test_a_decode_plan_serves_the_next_steps_until_it_is_made_anew(name):
    case = start("triton", SPECS[name], torch.float16, [200, 100], page=16)
    case.step([126, 20])
    plan = case.step([1, 1], static=True)
    planned = plan.work.planned
    for _ in range(31 if GPU else 3):
        case.step([1, 1], into=plan, static=True)
    assert plan.work.planned is planned
    case.step([30, 1])
    case.step([1, 1], into=plan, static=True)
    assert plan.work.planned is not planned


@pytest.mark.gpu
@needs_hopper
def test_the_hopper_kernel_passes_its_trial():
    from modeling.kernels.triton.attention.prefill import trial

    assert trial(DEVICE) is None
