"""Each processor's forms of the matrix product, whichever processor runs the tests."""

from itertools import product

import pytest
import torch

from modeling.kernels.reference import gemm
from modeling.kernels.reference.activation import Activation
from modeling.kernels.reference.linear import linear
from modeling.kernels.reference.norm import Normalisation

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="torch was built without oneDNN")


@pytest.mark.parametrize("maker", gemm.VARIANTS)
@pytest.mark.parametrize("outputs", [512, 331])
def test_every_form_gives_the_product(maker, outputs, monkeypatch):
    monkeypatch.setattr(gemm, "_variants_for_this_cpu", lambda: gemm.VARIANTS[maker])
    torch.manual_seed(0)
    weight, bias = torch.randn(outputs, 400), torch.randn(outputs)
    for tokens in (0, 1, 2, 3, 7, 17, 48, 49, 131):
        for x in (torch.randn(tokens, 400), torch.randn(tokens, 800)[:, ::2]):
            with torch.inference_mode():
                found = gemm.gemm(x, weight, bias)
            assert found.is_contiguous()
            torch.testing.assert_close(found.double(), x.double() @ weight.double().T + bias, atol=2e-4, rtol=0)


@pytest.mark.parametrize("maker", [*gemm.VARIANTS, "another"])
@torch.inference_mode()
def test_a_lone_token_gets_what_it_would_among_others(maker, monkeypatch):
    monkeypatch.setattr(gemm, "_variants_for_this_cpu", lambda: gemm.VARIANTS.get(maker, {}))
    torch.manual_seed(0)
    weight, gain, x = torch.randn(512, 400) / 20, torch.randn(400), 3 * torch.randn(2, 800)[:, ::2]
    norms = [None, Normalisation(gain, 0.5), Normalisation(gain, 0.5, gain, True), Normalisation(gain, 0.5, offset=1)]
    for bias, norm, activation in product([None, torch.randn(512)], norms, [None, Activation("silu", gated=True)]):
        residual = torch.randn(2, 256 if activation else 512)
        expected, before = linear(x, weight, bias, norm, activation)[:1], residual.clone()
        torch.testing.assert_close(linear(x[:1], weight, bias, norm, activation), expected, atol=1e-4, rtol=1e-5)
        found = linear(x[:1], weight, bias, norm, activation, residual[:1])
        torch.testing.assert_close(found, expected + before[:1], atol=1e-4, rtol=1e-5)
        assert torch.equal(residual, before)
    x[0, 7] = torch.inf  # Its norm's scale is 0, and BLAS reads nothing that it is to multiply by 0.
    assert linear(x[:1], weight, norm=norms[1]).isnan().all()


def test_gradients_pass_through():
    x, weight = torch.ones(9, 400, requires_grad=True), torch.ones(512, 400)
    gemm.gemm(x, weight, None).sum().backward()
    assert (x.grad == 512).all()
