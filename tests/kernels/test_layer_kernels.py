"""Each Triton kernel against its torch definition in float32."""

import pytest
import torch

from modeling.kernels.reference import activation, linear, logits, norm
from modeling.kernels.reference.activation import FUNCTIONS, Activation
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
