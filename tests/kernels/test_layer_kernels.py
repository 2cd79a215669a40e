"""Each Triton kernel against its torch definition in float32."""

from functools import partial

import pytest
import torch

from modeling.arrays import host_table
from modeling.kernels.reference import activation, gate, linear, logits, norm
from modeling.kernels.reference.activation import FUNCTIONS, Activation
from modeling.kernels.reference.gated_residual import Mixer, Streams, read_streams
from modeling.kernels.reference.host_table import gather_rows
from modeling.kernels.reference.norm import Normalisation
from modeling.layers.dispatch import KernelOp
from tests.support.setups import DEVICE, GPU, needs_triton

pytestmark = needs_triton
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}


@pytest.fixture(params=[torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)], ids=str)
def random(request):
    torch.manual_seed(0)
    return lambda *shape: torch.randn(shape).to(DEVICE, request.param)


def widened(value):
    if isinstance(value, Normalisation):
        return Normalisation(*map(widened, value))
    return value.to(torch.float32, copy=True) if isinstance(value, torch.Tensor) else value


def check(definition, *arguments):
    exact = definition(*map(widened, arguments))
    found = KernelOp(definition).implementation("triton")(*arguments)
    assert found.dtype == arguments[0].dtype and found.shape == exact.shape
    assert (found - exact).norm() / exact.norm() < TOLERANCE[found.dtype]


def test_norms(random):
    check(norm.normalise, random(3, 100), Normalisation(random(100), 1e-2, offset=1.0), random(3, 100))
    check(norm.normalise, random(2, 4096) + 1, Normalisation(random(4096), 1e-5, random(4096), centred=True))
    heads = random(3, 200)[:, 8:128].unflatten(1, (5, 24))
    for weight in (random(24), random(5, 24), None):
        check(norm.normalise, heads, Normalisation(weight, 1e-6))


def test_a_shared_experts_gate(random):
    for residual in (None, random(3, 100)):
        check(gate.add_gated, random(3, 100), random(3, 100), random(1, 100) / 10, residual)


@pytest.mark.parametrize(("tokens", "plain"), [(1, True), (5, True), (5, False)])
@pytest.mark.parametrize("last", [False, True])
def test_gated_residual_streams(tokens, plain, last, random):
    for count, size, rank in [(3, 100, 22), (4, 2048, 320), (4, 2560, 320)] if GPU else [(3, 100, 22)]:
        shapes = [(rank, count * size), (count * size, rank), (count, count * size)]
        weights = [4 * random(*shape) / shape[1] ** 0.5 for shape in shapes[: 3 - last]]
        streams = [
            random(tokens, count, size),
            *([random(tokens, size), 4 * random(tokens, count)] * (rank > 22 or last)),
        ]
        rms, results = Normalisation(random(count, size), 1e-2, offset=1.0), []
        for kernels, cast in (("reference", widened), ("triton", lambda x: x)):
            layers = [partial(linear.linear, weight=cast(weight)) for weight in weights] + [None] * last
            read = KernelOp(read_streams).implementation(kernels)
            results.append(
                read(Streams(*map(cast, streams)), Mixer(cast(rms), *layers, tuple(weights) if plain else None))
            )
        for exact, found in zip(*results, strict=True):
            assert found is exact is None or (found - exact).norm() / exact.norm() < TOLERANCE[rms.weight.dtype]


def test_rows_of_a_table_in_host_memory(random):
    table = host_table((1000, 160), random(1).dtype, DEVICE).copy_(random(1000, 160))
    ids = torch.tensor([[999, 0, 5, 5], [-1, 1000, 7, 1 << 33]], device=DEVICE)
    found = KernelOp(gather_rows).implementation("triton")(table, ids, DEVICE)
    assert table.is_cpu and table.is_pinned() == GPU and found.device == ids.device
    assert torch.equal(found[0].cpu(), table[[999, 0, 5, 5]]) and torch.equal(found, gather_rows(table, ids, DEVICE))


@pytest.mark.parametrize("function", FUNCTIONS)
def test_activations(function, random):
    check(activation.activate, 3 * random(3, 2100), Activation(function))
    check(activation.activate, 3 * random(3, 2100), Activation(function, gated=True, limit=2.0, shift=1.0))


@pytest.mark.parametrize("tokens", [1, 5])
def test_linear_with_its_neighbours(tokens, random):
    for outputs, inputs in [(134, 100), (1024, 4096), (520, 14336)] if GPU else [(134, 100)]:
        x, weight, bias = random(tokens, inputs), random(outputs, inputs) / inputs**0.5, random(outputs)
        rms, layer = (
            Normalisation(random(inputs), 1e-2, offset=1.0),
            Normalisation(random(inputs), 1e-5, random(inputs), True),
        )
        check(linear.linear, x, weight, None, None, None, random(tokens, outputs))
        check(linear.linear, x, weight, bias, rms, Activation("silu", gated=True), random(tokens, outputs // 2))
        check(linear.linear, x, weight, bias, layer, Activation("gelu"))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_summary_of_logits(random):
    rows = random(6, 9000)
    rows[1, [8500, 4100]] = 9
    rows[2, :5000] = -torch.inf
    rows[3, 8999], rows[4, 7], rows[5] = torch.nan, torch.inf, -torch.inf
    (best, total), (exact_best, exact_total) = (
        KernelOp(logits.summarise).implementation("triton")(rows),
        logits.summarise(rows),
    )
    assert best.tolist() == exact_best.tolist()
    assert best[1] == 4100 and best[3:].tolist() == [-1] * 3
    torch.testing.assert_close(total[:3], exact_total[:3])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gated_product_of_many_tokens(dtype):
    from modeling.kernels.triton.launch import gpu_info
    from modeling.kernels.triton.linear.gated_gemm import beats_cublas

    x, weight = torch.randn(2501, 328, dtype=dtype, device=DEVICE), torch.randn(2 * 4104, 328, device=DEVICE) / 18
    arguments = (x, weight.to(dtype), None, None, Activation("gelu_tanh", gated=True, limit=2.0, shift=1.0))
    assert beats_cublas(len(x), arguments[1], arguments[4]) == gpu_info(DEVICE).hopper
    check(linear.linear, *arguments)
