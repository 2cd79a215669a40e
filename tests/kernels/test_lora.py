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
