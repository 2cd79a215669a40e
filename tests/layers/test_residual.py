"""A residual stays as it is on every device, unless it is donated. Our families donate theirs, to save a copy."""

import pytest
import torch

import modeling
from modeling.kernels.reference.residual import take_donated
from modeling.layers import Linear, donate
from modeling.layers.dispatch import bind_kernels
from tests.support.backend_table import configs
from tests.support.setups import DEVICE, needs_triton


def layer(kernels, bias=False, invariant=False):
    torch.manual_seed(0)
    linear = Linear(32, 16, bias=bias).to(DEVICE)
    for parameter in linear.parameters():
        parameter.normal_()
    bind_kernels(linear, kernels, invariant)
    return linear


@pytest.mark.parametrize("kernels", ["reference", pytest.param("triton", marks=needs_triton)])
@pytest.mark.parametrize("tokens", [1, 5])
@pytest.mark.parametrize("form", [{}, {"bias": True}, {"invariant": True}], ids=str)
def test_a_residual_can_be_used_again(kernels, tokens, form):
    linear = layer(kernels, **form)
    x, residual = torch.randn(tokens, 32, device=DEVICE), torch.randn(tokens, 16, device=DEVICE)
    before = residual.clone()
    y = linear(x, residual=residual)
    assert torch.equal(residual, before)
    torch.testing.assert_close(y, before + torch.nn.functional.linear(x, linear.weight, linear.bias))
    torch.testing.assert_close(linear(x, residual=donate(residual)), y)


@needs_triton
def test_a_donated_residual_saves_the_copy_once():
    linear, x, residual = layer("triton"), torch.randn(5, 32, device=DEVICE), torch.randn(5, 16, device=DEVICE)
    y = linear(x, residual=donate(residual))
    assert y.data_ptr() == residual.data_ptr()
    assert linear(x, residual=y).data_ptr() != y.data_ptr()


@pytest.mark.parametrize(("name", "config"), configs().items(), ids=configs())
def test_families_donate_every_residual_and_never_read_it_again(name, config):
    def spoiling(definition):
        def linear(x, weight, bias=None, norm=None, activation=None, residual=None):
            y = definition(x, weight, bias, norm, activation, residual)
            if residual is not None:
                assert take_donated(residual)
                residual.fill_(torch.nan)
            return y

        return linear

    lm = modeling.from_config(config, device="cpu", max_cache_tokens=1024)
    for module in lm.model.modules():
        if isinstance(module, Linear):
            module.linear = spoiling(module.linear)
    assert lm(torch.arange(3, 9)[None]).logits.isfinite().all()
