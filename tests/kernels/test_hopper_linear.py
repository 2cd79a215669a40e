"""The products written in Gluon. The interpreter cannot run them, so without a GPU they are only compiled."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

import modeling
from modeling.kernels.reference import experts as reference_experts
from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.norm import Normalisation, normalise
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.routing import Routes
from modeling.kernels.triton import experts, linear
from modeling.kernels.triton.linear import dispatch, hopper_tiles
from modeling.layers import Experts, Linear
from modeling.layers.dispatch import bind_kernels
from tests.support.setups import DEVICE, needs_hopper, needs_interpreter

SCHEMES = {
    "plain": None,
    "int8": Scheme("uint8"),
    "int4": Scheme("uint4", 128, torch.bfloat16, zeros=True),
    "awq-32": Scheme("uint4", 32, torch.float16, zeros=True),
    "gptq-rows": Scheme("uint4", 0, torch.float16, zeros=True),
    "fp8": Scheme("e4m3"),
    "fp8-block": Scheme("e4m3", 128),
    "mxfp4": Scheme("e2m1", 32, torch.uint8),
    "nvfp4": Scheme("e2m1", 16),
    "nf4": Scheme("nf4", 64),
}
BOUNDS = {torch.bfloat16: 8e-3, torch.float16: 1.5e-3}
GATED = Activation("quick_gelu", True, 3.0, 1.0)


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def weight_of(name, *shape, dtype=torch.bfloat16, ordered=False):
    """A weight whose scales differ from row to row and from group to group."""
    runs = (0.2 + torch.rand(*shape[:-1], -(-shape[-1] // 32), device=DEVICE)).repeat_interleave(32, -1)
    values = (randn(*shape) * runs[..., : shape[-1]] * shape[-1] ** -0.5).to(dtype)
    if SCHEMES[name] is None:
        return values
    weight = PackedWeight.blank(shape, SCHEMES[name].held_on(DEVICE), False, dtype, DEVICE).copy_(values)
    weight.order = torch.randperm(shape[-1], device=DEVICE).int() if ordered else None
    return weight


def assert_near(found, exact):
    assert ((found.double() - exact).norm(dim=1) <= BOUNDS[found.dtype] * exact.norm(dim=1)).all()


def check_linear(weight, tokens, dtype=torch.bfloat16, offset=0.0):
    (outputs, inputs), values = weight.shape, weight.double()
    x, bias = randn(tokens, inputs, dtype=dtype), randn(outputs, dtype=dtype)
    norm, residual = Normalisation(randn(inputs, dtype=dtype), 1e-2, offset=offset), randn(tokens, outputs, dtype=dtype)
    assert dispatch.choose_kernel(x, weight, None, dispatch.Epilogue()) in (dispatch._skinny, dispatch._hopper)
    exact = activate(normalise(x.float(), norm).double() @ values.T + bias, GATED)
    assert_near(linear.linear(x, weight, bias, norm, GATED), exact)
    assert_near(linear.linear(x, weight, residual=residual.clone()), x.double() @ values.T + residual)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tokens", [3, 29])
@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("name", SCHEMES)
def test_every_format_in_sizes_that_fill_no_tile(name, dtype, tokens):
    if name.endswith("fp4") and dtype == torch.float16:
        assert not hopper_tiles.fits(weight_of(name, 64, 512, dtype=dtype), dtype)
    else:
        check_linear(
            weight_of(name, 410, 2888, dtype=dtype), min(tokens, 16) if name == "plain" else tokens, dtype, 1.0
        )


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("shape", [(4096, 14336), (18000, 2048)], ids=str)
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        *(("plain", tokens) for tokens in (2, 13, 50)),
        *(("int8", tokens) for tokens in (16, 64, 160, 200)),
        *(("int4", tokens) for tokens in (7, 160, 500)),
    ],
)
def test_full_sizes(name, tokens, shape):
    check_linear(weight_of(name, *shape), tokens)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("name", [name for name in SCHEMES if name != "plain"])
def test_every_format_in_a_tile_of_three_slices(name):
    weight = weight_of(name, 410, 2888)
    for tokens in (129, 192):
        check_linear(weight, tokens)


@pytest.mark.gpu
@needs_hopper
def test_act_order():
    check_linear(weight_of("int4", 96, 512, ordered=True), 4)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("tokens", [4, 40])
def test_nan_stays_with_its_token(tokens):
    x = randn(tokens, 2888)
    x[1, 2887] = torch.nan
    found = linear.linear(x, weight_of("int4", 410, 2888), residual=randn(tokens, 410))
    assert found.isnan().sum(1).tolist() == [0, 410] + [0] * (tokens - 2)


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("name", "tokens"),
    [
        ("mxfp4", 1),
        ("mxfp4", 5),
        ("mxfp4", 50),
        ("mxfp4", 200),
        ("mxfp4", 2500),
        ("nvfp4", 9),
        ("int4", 20),
        ("fp8-block", 400),
    ],
)
def test_grouped_by_expert(name, tokens):
    count, hidden, width = 9, 1440, 544
    layers = [
        Stacked(weight_of(name, count, *shape), randn(count, shape[0]))
        for shape in ((2 * width, hidden), (hidden, width))
    ]
    merit = torch.rand(tokens, count, device=DEVICE) + torch.linspace(1, 0, count, device=DEVICE)  # some stay idle
    x, routes = randn(tokens, hidden), Routes(merit.topk(2).indices.int(), torch.rand(tokens, 2, device=DEVICE))
    assert all(hopper_tiles.fits(layer.weight, x.dtype) for layer in layers)
    wide = [Stacked(layer.weight.float(), layer.bias.float()) for layer in layers]
    exact = reference_experts.mix_experts(x.float(), routes, *wide, GATED, x.float())
    assert_near(experts.mix_experts(x, routes, *layers, GATED, x), exact.double())


@pytest.mark.gpu
@needs_hopper
def test_the_trial_for_other_versions_of_triton_passes():
    assert hopper_tiles.trial(DEVICE) is None


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_a_model_agrees_with_the_torch_definitions(quantize):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "vocab_size": 1000, "dtype": "bfloat16", **sizes}
    prompts = [torch.randint(1000, (1, length), device=DEVICE) for length in (7, 30)]
    with modeling.from_config(config, quantize=quantize, graphs=False, prefix_cache=False, max_cache_tokens=512) as lm:
        found = [lm(ids).logits.float() for ids in prompts]
        for module in lm.model.modules():
            if isinstance(module, Linear | Experts):
                bind_kernels(module, "reference")
        for ids, logits in zip(prompts, found, strict=True):
            assert (logits - lm(ids).logits).norm() < 0.02 * logits.norm()


@needs_interpreter
def test_they_compile_and_the_warm_up_reaches_every_variant():
    command = [sys.executable, "-m", "tests.support.gemm_variants"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], check=False)
    assert result.returncode == 0, result.stderr
    compiled = {line.partition(":")[0] for line in result.stdout.splitlines()}
    assert {"_skinny_gemm", "_hopper_gemm", "_permute"} <= compiled
