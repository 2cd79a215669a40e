import pytest
import torch

from modeling.kernels.reference import lora as reference
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.norm import Normalisation
from tests.support.setups import DEVICE, GPU, needs_triton


@needs_triton
@pytest.mark.parametrize("size", [(72, 40, 8), pytest.param((14336, 4100, 48), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("form", ["plain", "gated", "centred"])
def test_add_lora_equals_its_definition(form, size):
    from modeling.kernels.triton import lora as kernels

    torch.manual_seed(0)
    inputs, outputs, rank = size

    def random(*shape):
        return torch.randn(shape, device=DEVICE)

    scaling = (random(outputs), random(outputs)) if form == "gated" else ()
    change = reference.LoRAWeights(random(rank, inputs) / inputs**0.5, random(outputs, rank), *scaling)
    neighbours = {
        "plain": (None, None, random(1, outputs)),
        "gated": (Normalisation(random(inputs), 1e-5, offset=1.0), Activation("silu", gated=True), None),
        "centred": (Normalisation(random(inputs), 1e-5, random(inputs), centred=True), Activation("gelu"), None),
    }[form]
    operands = (random(1, outputs), random(1, inputs), change, *neighbours)
    bound = 1e-3 if GPU else 1e-4
    torch.testing.assert_close(kernels.add_lora(*operands), reference.add_lora(*operands), atol=bound, rtol=1e-4)


@needs_triton
@pytest.mark.parametrize(
    ("tokens", "inputs", "outputs", "dtype"),
    [
        (70, 72, 40, torch.float32),
        (20, 40, 256, torch.float32),
        (260, 40, 24, torch.float16),
        *(pytest.param(tokens, 3080, 1048, torch.bfloat16, marks=pytest.mark.gpu) for tokens in (2, 70, 700)),
        pytest.param(64, 1024, 6144, torch.bfloat16, marks=pytest.mark.gpu),
    ],
    ids=str,
)
@pytest.mark.parametrize("ranks", [(24,), (136,), (8, 0, 24, 16), (136, 8)], ids=str)
@pytest.mark.parametrize("gated", [False, True])
def test_lora_linear_equals_its_definition(tokens, inputs, outputs, dtype, ranks, gated):
    from modeling.kernels.triton import lora as kernels

    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape, device=DEVICE).to(dtype)

    adapters, rank = None, sum(ranks)
    if ranks[1:]:
        indices = torch.randint(len(ranks) + 1, (tokens,)).sort().values.roll(3)
        starts = torch.tensor([0, 0, *ranks]).cumsum(0)
        adapters = reference.TokenAdapters(indices.int().to(DEVICE), starts.int().to(DEVICE), max(ranks))
    tables = [random(*[len(ranks) + 1] * bool(adapters), outputs).float() for _ in range(2 * gated)]
    x, y, down, up = random(tokens, inputs), random(tokens, outputs), random(rank, inputs), random(outputs, rank)
    if adapters:  # As in a layer of two segments.
        up[: outputs // 2, -8:], up[outputs // 2 :, :8] = 0, 0
        adapters = adapters._replace(spans=reference.rank_spans(up, starts.tolist()))
    activation, residual = Activation("silu", gated=True) if gated else None, random(tokens, outputs // (1 + gated))

    def run(lora_linear, dtype):
        change = reference.LoRAWeights((down / inputs**0.5).to(dtype), (up / rank**0.5).to(dtype), *tables)
        return lora_linear(lambda _: y.to(dtype), x.to(dtype), change, adapters, activation, residual.to(dtype))

    expected = run(reference.lora_linear, torch.float32)
    error = (run(kernels.lora_linear, dtype) - expected).norm(dim=1) / expected.norm(dim=1)
    assert error.max() < max(2 * torch.finfo(dtype).eps, 1e-5)
