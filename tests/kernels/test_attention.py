"""Both backends against a float64 definition, on scattered pages of a pool that is full of NaN."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from modeling import registry
from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState, RotarySpec
from modeling.attention.batch import SharedPrefixes
from tests.support.setups import DEVICE, GPU, needs_triton


def rotary(width, **settings):
    return RotarySpec(tuple((100.0 ** -(torch.arange(0, width, 2) / width)).tolist()), **settings)


SPECS = {
    "grouped": AttentionSpec(8, 2, 128, rotary=rotary(128)),
    "size 64": AttentionSpec(9, 3, 64, rotary=rotary(64)),
    "odd sizes": AttentionSpec(6, 2, 24, value_dim=40, rotary=rotary(12, adjacent=True, offset=4, amplitude=1.2)),
    "size 256, window, cap": AttentionSpec(2, 1, 256, window=70, soft_cap=2.0, rotary=rotary(64)),
    "sinks, short window": AttentionSpec(4, 1, 64, window=5, sinks=True, scale=0.3),
    "sinks, many heads": AttentionSpec(40, 1, 32, sinks=True, rotary=rotary(32)),
    "alibi": AttentionSpec(3, 3, 80, alibi=(0.5, 0.1, 0.01)),
}
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
BACKENDS = ["torch", pytest.param("triton", marks=needs_triton)]


def definition(spec, q, k, v, sinks):
    """One whole sequence, head by head."""
    q, k, v, position = q.double(), k.double(), v.double(), torch.arange(len(q))
    if turn := spec.rotary:
        pair = torch.arange(turn.width // 2)
        a, b = (2 * pair, 2 * pair + 1) if turn.adjacent else (pair, pair + len(pair))
        phase = turn.amplitude * torch.exp(1j * (position[:, None, None] * torch.tensor(turn.frequencies)).double())
        for x in (q, k):
            turned = torch.complex(x[..., turn.offset + a], x[..., turn.offset + b]) * phase
            x[..., turn.offset + a], x[..., turn.offset + b] = turned.real, turned.imag
    distance, heads = position[:, None] - position, []
    for head in range(spec.heads):
        own = head // (spec.heads // spec.kv_heads)
        scores = q[:, head] @ k[:, own].T * spec.scale
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh() if spec.soft_cap else scores
        scores = scores - spec.alibi[head] * distance if spec.alibi else scores
        weights = torch.where((distance >= 0) & (distance < (spec.window or len(q))), scores.exp(), 0)
        heads.append(
            weights @ v[:, own] / (weights.sum(1, keepdim=True) + (sinks[head].double().exp() if spec.sinks else 0))
        )
    return torch.stack(heads, 1)


class Case:
    """Sequences that are fed to a backend step by step. The first `shared` tokens of all are the same pages."""

    def __init__(self, name, spec, dtype, lengths, page, shared=0, first_page=0, head_major=False):
        torch.manual_seed(0)
        self.spec, self.page, self.dtype, self.done = spec, page, dtype, np.zeros(len(lengths), int)
        self.backend = registry.backends[name]()
        assert not self.backend.unsupported(spec, DEVICE, dtype)
        self.backend.prepare([spec], DEVICE, dtype)
        shapes = [(spec.heads, spec.head_dim), (spec.kv_heads, spec.head_dim), (spec.kv_heads, spec.value_dim)]
        self.inputs = [torch.randn(len(lengths), max(lengths), *shape).to(dtype) for shape in shapes]
        self.sinks = (2 * torch.randn(spec.heads)).to(dtype) if spec.sinks else None
        width = -(-max(lengths) // page)
        self.table = first_page + torch.randperm(len(lengths) * width).view(-1, width)
        for x, count in [(self.table, shared // page), *((x, shared) for x in self.inputs)]:
            x[1:, :count] = x[0, :count]
        self.exact = [definition(spec, *(x[i, :n] for x in self.inputs), self.sinks) for i, n in enumerate(lengths)]

        def pool(heads, size):
            pages = first_page + self.table.numel()
            shape = (pages, heads, page, size) if head_major else (pages, page, heads, size)
            filled = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)
            return filled.transpose(1, 2) if head_major else filled

        self.state = LayerState(0, {part.name: pool(*part.shape) for part in spec.state()})

    def step(self, counts, into=None, **changes):
        live = np.flatnonzero(counts)
        first, self.done = self.done, self.done + counts
        batch = ForwardBatch.from_block_table(
            self.table[live].to(DEVICE), np.array(counts)[live], self.done[live], self.page
        )
        plan = self.backend.plan(self.spec, replace(batch, **changes), into)

        def new(x):
            return torch.cat([x[i][first[i] : self.done[i]] for i in live])

        inputs = AttentionInputs(
            *(new(x).to(DEVICE) for x in self.inputs), self.sinks.to(DEVICE) if self.spec.sinks else None
        )
        out, exact = self.backend.run(self.spec, inputs, self.state, plan).double().cpu(), new(self.exact)
        assert ((out - exact).norm(dim=(1, 2)) / exact.norm(dim=(1, 2))).max() < TOLERANCE[self.dtype]
        assert all(torch.equal(given.cpu(), new(x)) for given, x in zip(inputs, self.inputs, strict=False))
        return plan


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SPECS)
def test_prefill_mixed_and_decode(name, backend, dtype):
    long = 700 if GPU else 70 if name.endswith("many heads") else 140
    case = Case(backend, SPECS[name], dtype, [long + 3, 4, 38], page=1 if dtype == torch.float32 else 16)
    case.step([long - 50, 1, 17])
    case.step([50, 1, 0])
    case.step([1, 0, 20])
    case.step([1, 1, 1])
    case.step([1, 1, 0])


@pytest.mark.parametrize("backend", BACKENDS)
def test_head_major_storage(backend):
    case = Case(backend, SPECS["grouped"], torch.float16, [40, 9], page=16, head_major=True)
    case.step([39, 8])
    case.step([1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["grouped", "sinks, many heads"])
def test_shared_prefix_is_read_in_the_step_that_writes_it_and_once_in_decode(name, backend):
    shared = 1200 if GPU else 80
    case = Case(backend, SPECS[name], torch.float16, [shared + 9] * 5, page=16, shared=shared)
    case.done[1:] = shared
    case.step([shared + 3, 1, 2, 7, 4])
    groups = SharedPrefixes(np.array([0, 3]), np.array([2, 2]), np.array([shared, 48]))
    plan = case.step([1] * 5, shared=groups, static=True)
    if backend == "triton":
        assert plan.work.lists()[2][:, 1].sum() > 0
    groups = SharedPrefixes(np.array([1]), np.array([4]), np.array([shared]))
    assert case.step([1] * 5, into=plan, shared=groups, static=True) is plan


@needs_triton
def test_a_static_plan_is_refilled_for_other_lengths():
    case = Case("triton", SPECS["grouped"], torch.float16, [140, 140], page=16)
    plan = case.step([69, 1], static=True)
    assert case.step([35, 35], into=plan, static=True) is plan
    with pytest.raises(ValueError, match="when its graph was captured"):
        case.step([5, 5], into=plan, static=True)


@pytest.mark.gpu
def test_pool_past_two_to_the_31_elements():
    first_page = 2**31 // (16 * 2 * 128) + 5
    case = Case("triton", SPECS["grouped"], torch.bfloat16, [301, 41], page=16, first_page=first_page)
    assert case.state["keys"].numel() > 2**31
    case.step([300, 40])
    case.step([1, 1])


@needs_triton
@pytest.mark.parametrize("name", ["size 64", "size 256, window, cap"])
def test_a_decode_plan_serves_the_next_steps_until_it_is_made_anew(name):
    case = Case("triton", SPECS[name], torch.float16, [200, 100], page=16)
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
def test_the_hopper_kernel_passes_its_trial():
    from modeling.kernels.triton.prefill import trial

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("needs a Hopper card")
    assert trial(DEVICE) is None
