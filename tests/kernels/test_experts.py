"""Routing and experts: the torch definitions against a float64 sum, and the Triton kernels against those."""

import pytest
import torch

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.experts import Shared, Stacked, mix_experts, mix_with_shared
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.routing import Routes, Routing, route
from modeling.layers.dispatch import KernelOp
from tests.support.setups import DEVICE, needs_triton

TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
ROUTINGS = {
    "softmax": Routing(3),
    "2-norm": Routing(2, norm_order=2.0),
    "best of groups": Routing(3, scale=1.5, groups=3, top_groups=2),
    "best two of groups": Routing(5, "sigmoid", 1, 2.5, groups=6, top_groups=3, top_k_per_group=2),
    "softplus": Routing(4, "sqrt_softplus", 1),
}


def random(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(shape) * scale).to(DEVICE, dtype)


def spread(routes, experts):
    return routes.weights.new_zeros(len(routes.ids), experts).scatter_add(1, routes.ids.long(), routes.weights)


@needs_triton
@pytest.mark.parametrize("tokens", [1, 9, pytest.param(200, marks=pytest.mark.gpu)])
@pytest.mark.parametrize("routing", ROUTINGS.values(), ids=ROUTINGS)
def test_routing_twin(routing, tokens):
    torch.manual_seed(0)
    kernel, x = KernelOp(route).implementation("triton"), random(tokens, 136, dtype=torch.float16)
    arguments = x, random(36, 136, dtype=x.dtype, scale=0.2), random(36, dtype=x.dtype), routing, random(36, scale=0.1)
    given = torch.randint(36, (tokens, routing.top_k), device=DEVICE)
    for ids in (None, given):
        torch.testing.assert_close(spread(kernel(*arguments, ids)[1], 36), spread(route(*arguments, ids)[1], 36))


@needs_triton
@pytest.mark.parametrize(("tokens", "centred"), [(1, False), (1, True), (9, False)])
def test_routing_twin_with_a_norm(tokens, centred):
    norm = Normalisation(random(72), 0.1, centred=centred, offset=1.0)
    arguments = random(tokens, 72), random(6, 72, scale=0.2), None, Routing(2), None, None, norm
    (normed, routes), (exact, exact_routes) = KernelOp(route).implementation("triton")(*arguments), route(*arguments)
    torch.testing.assert_close((normed, spread(routes, 6)), (exact, spread(exact_routes, 6)))


@needs_triton
@pytest.mark.parametrize("few_logits", [0, 1024])
def test_routing_twin_with_a_float32_weight(few_logits):
    arguments = random(3, 72, dtype=torch.float16), random(6, 72, scale=0.2), None, Routing(2)
    routes = KernelOp(route).implementation("triton")(*arguments, few_logits=few_logits)[1]
    torch.testing.assert_close(spread(routes, 6), spread(route(*arguments)[1], 6))


@needs_triton
def test_nan_is_routed_to_real_experts_and_reaches_the_weights():
    x = torch.full((2, 16), torch.nan, device=DEVICE)
    _, (ids, weights) = KernelOp(route).implementation("triton")(
        x, random(36, 16), None, ROUTINGS["best two of groups"]
    )
    assert ((ids >= 0) & (ids < 36)).all() and weights.isnan().all()


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("gated", [False, True])
def test_a_shared_expert_runs_with_the_routed_ones(gated, dtype):
    size, width, activation = 136, 72, Activation("silu", gated=True)
    x, residual, gate = random(3, 1, size, dtype=dtype)
    gate_up, down = random(7, 2 * width, size, dtype=dtype, scale=0.1), random(7, size, width, dtype=dtype, scale=0.1)
    routes = Routes(torch.tensor([[4, 0, 2]], device=DEVICE).int(), random(1, 3))
    shared = Shared(gate_up[6], down[6], gate / 10 if gated else None)
    kernel = KernelOp(mix_with_shared).implementation("triton")
    found = kernel(x, routes, Stacked(gate_up[:6]), Stacked(down[:6]), activation, shared, residual)
    share = (x.float() @ shared.gate.float().T).sigmoid() if gated else routes.weights.new_ones(1, 1)
    routes = Routes(torch.nn.functional.pad(routes.ids, (0, 1), value=6), torch.cat([routes.weights, share], 1))
    exact = mix_experts(x.float(), routes, Stacked(gate_up.float()), Stacked(down.float()), activation, residual)
    assert (found - exact).norm() / exact.norm() < TOLERANCE[dtype]


def check_mixture(mix, dtype, tokens, experts, size, width, top_k=3):
    torch.manual_seed(0)
    x, residual = random(2, tokens, size, dtype=dtype)
    merit = random(tokens, experts) + torch.linspace(2, -2, experts, device=DEVICE)  # some are crowded, some idle
    routes = Routes(merit.topk(top_k).indices.int(), random(tokens, top_k))
    gate_up = Stacked(random(experts, 2 * width, size, dtype=dtype, scale=size**-0.5), random(experts, 2 * width).to(x))
    down = Stacked(random(experts, size, width, dtype=dtype, scale=width**-0.5), random(experts, size).to(x))
    function = Activation("quick_gelu", True, 1.5, 1.0)

    exact = residual.double()
    for expert in range(experts):
        inner = activate(x.double() @ gate_up.weight[expert].double().T + gate_up.bias[expert], function)
        exact += (inner @ down.weight[expert].double().T + down.bias[expert]) * spread(routes, experts)[:, [expert]]
    found = mix(x, routes, gate_up, down, function, residual)
    assert found.dtype == dtype
    assert ((found - exact).norm(dim=1) / exact.norm(dim=1)).max() < TOLERANCE[dtype]


def test_sorting_by_expert_equals_running_every_expert():
    check_mixture(mix_experts, torch.float32, 20, 7, 24, 40)


@needs_triton
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "experts"), [(1, 5), (2, 13), (23, 9)])
def test_experts_twin(tokens, experts, dtype):
    check_mixture(KernelOp(mix_experts).implementation("triton"), dtype, tokens, experts, 72, 40)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 40, 150, 500, 3000])
def test_experts_twin_at_full_size(tokens):
    check_mixture(KernelOp(mix_experts).implementation("triton"), torch.bfloat16, tokens, 64, 2048, 1408, top_k=6)


@needs_triton
@pytest.mark.parametrize("tokens", [3, 140 if DEVICE.type == "cuda" else 11])
def test_tiles_cover_each_experts_sorted_rows_once(tokens):
    from modeling.kernels.triton.experts.sort import permute

    torch.manual_seed(0)
    x, ids = random(tokens, 24), random(tokens, 5).topk(2).indices.int()
    rows, order, tiles = permute(x, ids, 6, 4)
    owners, expected = ids.flatten().sort(stable=True)
    assert order.tolist() == expected.tolist() and torch.equal(rows, x[expected // 2])
    covered = [(row, expert) for expert, first, end in tiles.tolist() for row in range(first, min(first + 4, end))]
    assert covered == list(enumerate(owners.tolist()))
