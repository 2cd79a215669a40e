"""The kernels for packed weights and FP8, against float64 arithmetic on the values that they stand for."""

import pytest
import torch

pytest.importorskip("triton")

from modeling.kernels.reference import experts as reference_experts
from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.rounding import Rounding, fake_quantise
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton import experts, invariant, linear, rounding
from modeling.kernels.triton.attention import rotary
from modeling.kernels.triton.linear import dispatch, gemm
from tests.support.setups import DEVICE, GPU, needs_hopper, needs_interpreter

SCHEMES = {
    "nf4": Scheme("nf4", 64),
    "nvfp4": Scheme("e2m1", 16),
    "int8": Scheme("uint8"),
    "int4": Scheme("uint4", 128, torch.bfloat16, zeros=True),
    "int4-narrow": Scheme("uint4", 24, torch.float16, zeros=True),
    "int4-rows": Scheme("uint4", 0, torch.float16, zeros=True),
    "int4-interleaved": Scheme("uint4", 128, torch.bfloat16, zeros=True, interleaved=True),
    "fp4-interleaved": Scheme("e2m1", 32, torch.uint8, interleaved=True),
    "nvfp4-interleaved": Scheme("e2m1", 16, interleaved=True),
    "fp8-block": Scheme("e4m3", 128),
    "fp4": Scheme("e2m1", 32, torch.uint8),
}
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3}
GATED = Activation("silu", gated=True)
dtypes = pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float32, id="interpreted", marks=needs_interpreter),
        pytest.param(torch.bfloat16, id="gpu-bfloat16", marks=pytest.mark.gpu),
    ],
)


def randn(*shape, dtype):
    return torch.randn(shape, device=DEVICE).to(dtype)


def packed(scheme, *shape, dtype):
    weight = PackedWeight.blank(shape, scheme, False, dtype, DEVICE)
    return weight.copy_(randn(*shape, dtype=dtype) * shape[-1] ** -0.5 * (0.5 + torch.rand(shape[-1], device=DEVICE)))


def assert_near(found, exact):
    assert (found.double() - exact).norm() <= BOUNDS[found.dtype] * exact.norm()


@dtypes
@pytest.mark.parametrize("tokens", [1, 5, 40, 130, 300] if GPU else [1, 5, 9])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_packed_linear(scheme, tokens, dtype, monkeypatch):
    if not GPU:
        monkeypatch.setattr(dispatch, "PORTABLE_TOKENS", 8)
    inputs, outputs = (4424, 408) if GPU else (1100, 40) if tokens == 1 else (268, 24)
    weight, x = packed(SCHEMES[scheme], outputs, inputs, dtype=dtype), randn(tokens, inputs, dtype=dtype)
    bias, residual = randn(outputs, dtype=dtype), randn(tokens, outputs, dtype=dtype)
    norm, values = Normalisation(randn(inputs, dtype=dtype), 1e-5, offset=1.0), weight.double()
    exact = activate(normalise(x.float(), norm).double() @ values.T + bias, GATED)
    assert_near(linear.linear(x, weight, bias, norm, GATED), exact)
    assert_near(linear.linear(x, weight, residual=residual.clone()), x.double() @ values.T + residual)


@pytest.mark.parametrize("scheme", ["int8", "int4", "int4-narrow", "int4-rows"])
def test_one_token_keeps_the_small_inputs_beside_a_huge_one_and_passes_on_nan(scheme):
    """Hopper multiplies integer codes by inputs in fixed point."""
    weight, x = packed(SCHEMES[scheme], 40, 1100, dtype=torch.float16), randn(1, 1100, dtype=torch.float16)
    assert_near(linear.linear(x, weight), x.double() @ weight.double().T)
    values = weight.unpacked()
    values[:, 70], x[0, 70] = 0, 300
    weight.copy_(values)
    assert_near(linear.linear(x, weight), x.double() @ weight.double().T)
    assert not linear.linear(x * 0, weight).any()
    for x[0, 9] in (torch.nan, torch.inf):
        assert not linear.linear(x, weight).isfinite().any()


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("shape", [(6152, 4096), (520, 14336)], ids=str)
def test_one_token_at_full_size(scheme, shape):
    weight, x = packed(SCHEMES[scheme], *shape, dtype=torch.bfloat16), randn(1, shape[1], dtype=torch.bfloat16)
    assert_near(linear.linear(x, weight, activation=GATED), activate(x.double() @ weight.double().T, GATED))


@pytest.mark.gpu
@pytest.mark.parametrize("scheme", ["int8", "int4", "fp4"])
def test_packed_linear_with_more_tiles_than_sms(scheme):
    weight, x = packed(SCHEMES[scheme], 18000, 640, dtype=torch.bfloat16), randn(130, 640, dtype=torch.bfloat16)
    assert_near(linear.linear(x, weight), x.double() @ weight.double().T)


@dtypes
@pytest.mark.parametrize("tokens", [1, 9, 70, 400] if GPU else [1, 9])
@pytest.mark.parametrize("scheme", ["fp4", "nvfp4", "fp8-block", "int4"])
def test_packed_experts(scheme, tokens, dtype):
    count, hidden, width = (4, 544, 160) if GPU else (3, 96, 32)
    layers = [
        Stacked(packed(SCHEMES[scheme], count, *shape, dtype=dtype), randn(count, shape[0], dtype=dtype))
        for shape in ((2 * width, hidden), (hidden, width))
    ]
    x, (weights, ids) = randn(tokens, hidden, dtype=dtype), torch.rand(tokens, count, device=DEVICE).topk(2)
    routes, wide = Routes(ids.int(), weights), [Stacked(layer.weight.float(), layer.bias.float()) for layer in layers]
    exact = reference_experts.mix_experts(x.float(), routes, *wide, GATED)
    assert_near(experts.mix_experts(x, routes, *layers, GATED), exact.double())


@dtypes
@pytest.mark.parametrize("tokens", [1, 9, 400] if GPU else [1, 9])
@pytest.mark.parametrize("by_expert", [False, True])
def test_experts_round_their_inputs(by_expert, tokens, dtype):
    """Steps this coarse make the rounding large against a 16-bit error, and most tokens meet no tie between them."""
    count, hidden, width = (4, 256, 32) if GPU else (3, 96, 32)
    scales = tuple((0.7 + 0.2 * expert * by_expert, 0.0) for expert in range(count if by_expert else 1))
    coarse = Rounding("int8", dynamic=False, calibrated=scales)
    layers = [
        Stacked(packed(SCHEMES["fp8-block"], count, *shape, dtype=dtype), None, coarse)
        for shape in ((2 * width, hidden), (hidden, width))
    ]
    x, (weights, ids) = randn(tokens, hidden, dtype=dtype), torch.rand(tokens, count, device=DEVICE).topk(2)
    routes, wide = Routes(ids.int(), weights), [layer._replace(weight=layer.weight.float()) for layer in layers]
    exact = reference_experts.mix_experts(x.float(), routes, *wide, GATED)
    errors = (experts.mix_experts(x, routes, *layers, GATED) - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors.median() <= max(4 * torch.finfo(dtype).eps, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 64, 65, 300, 3000])
@pytest.mark.parametrize("declared", [Rounding("e4m3"), Rounding("e4m3", False, calibrated=((0.005, 0.0),))], ids=str)
def test_declared_fp8_inputs_are_rounded_at_every_batch_size(declared, tokens):
    weight = packed(Scheme("e4m3", rounds_inputs=True), 2064, 2040, dtype=torch.bfloat16)
    x = randn(tokens, 2040, dtype=torch.bfloat16)
    exact = fake_quantise(x.float().cpu(), declared).to(DEVICE).double() @ weight.double().T
    assert (linear.rounded_linear(x, declared, weight, None, None) - exact).norm() <= 2**-8 * exact.norm()


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tokens", [65, 200, 1100, 4000])
def test_the_fp8_product_is_that_of_the_rounded_inputs(tokens):
    weight = packed(Scheme("e4m3", rounds_inputs=True), 2064, 2040, dtype=torch.bfloat16)
    x, norm = randn(tokens, 2040, dtype=torch.bfloat16), Normalisation(randn(2040, dtype=torch.bfloat16), 1e-5)
    residual, (qweight, scales) = (
        randn(tokens, 2064, dtype=x.dtype),
        rounding.quantise_to_fp8(x, Rounding("e4m3"), norm, 2040),
    )
    rounded, normed = qweight.double() * scales[:, None], normalise(x.float(), norm).double()
    assert (rounded - normed).norm() <= 2**-5 * normed.norm()
    product = rounded @ weight.double().T
    assert_near(linear.linear(x, weight, None, norm, GATED), activate(product, GATED))
    assert_near(linear.linear(x, weight, None, norm, None, residual), product + residual)


@dtypes
@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("spare", [0, 20, 100])
def test_the_tma_gemm_whatever_follows_its_tokens_in_memory(dtype, splits, spare):
    x = torch.full((8 + 70 + spare, 160), torch.nan, dtype=dtype, device=DEVICE)[8:78].normal_()
    weight, bias = randn(144, 160, dtype=dtype), randn(144, dtype=dtype)
    exact, tile = x.double() @ weight.double().T + bias, gemm.Tile(64, 64, 64, 4, 2, splits)
    for function, wanted in ((None, exact), (GATED, activate(exact, GATED))):
        assert_near(gemm.tma_gemm(x, weight, gemm.Epilogue(bias, function), tile, dtype, None), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("outputs", [4096, 28672])
def test_every_tile_gives_a_token_the_same_bits(outputs, gated):
    x, weight = randn(2048, 4096, dtype=torch.bfloat16), randn(outputs, 4096, dtype=torch.bfloat16) / 64
    function = GATED if gated else None
    whole, exact = invariant.linear(x, weight, activation=function), x.double() @ weight.double().T
    assert_near(whole, activate(exact, GATED) if gated else exact)
    for tokens in (1, 50, 128, 256, 500):
        assert torch.equal(invariant.linear(x[-tokens:], weight, activation=function), whole[-tokens:])


@dtypes
@pytest.mark.parametrize("stored", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_the_cache_write_rounds_as_torch_does_and_saturates(stored, dtype):
    every = torch.arange(1 << 16, device=DEVICE).short().view(torch.bfloat16).to(dtype).view(16, 32, 128)
    keys, values = torch.empty(2, 16, 1, 32, 128, dtype=stored, device=DEVICE)
    places = torch.arange(16, dtype=torch.int32, device=DEVICE)
    rotary.apply_rope_and_store(every, every, every, keys, values, places, places, None)
    wanted = every.float().clamp(-torch.finfo(stored).max, torch.finfo(stored).max).to(stored).float()
    for found in (keys, values):
        torch.testing.assert_close(found[:, 0].float(), wanted, rtol=0, atol=0, equal_nan=True)
