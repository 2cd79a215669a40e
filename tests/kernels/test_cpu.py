"""The CPU's kernels against their definitions in float64, and how they are compiled and cached."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch
import torch.nn.functional as F

from modeling.kernels.availability import cpu_kernels_problem
from modeling.kernels.reference import experts, gate, logits, norm, sampling
from modeling.kernels.reference.activation import FUNCTIONS, Activation, activate
from modeling.kernels.reference.experts import Stacked
from modeling.kernels.reference.lora import LoRAWeights, TokenAdapters, rank_spans
from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.packed import PackedWeight, plain
from modeling.kernels.reference.quantisation import Scheme
from modeling.kernels.reference.routing import Routes
from modeling.testing import check_backend

if problem := cpu_kernels_problem():
    pytest.skip(problem, allow_module_level=True)

from modeling.kernels.cpu import compiler
from modeling.kernels.cpu import experts as cpu_experts
from modeling.kernels.cpu import gate as cpu_gate
from modeling.kernels.cpu import linear as cpu_linear
from modeling.kernels.cpu import logits as cpu_logits
from modeling.kernels.cpu import lora as cpu_lora
from modeling.kernels.cpu import norm as cpu_norm
from modeling.kernels.cpu import sampling as cpu_sampling

INT4 = Scheme("uint4", 128, torch.bfloat16, zeros=True)
FORMATS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "int8": Scheme("uint8"),
    "int8 by group": Scheme("uint8", 64, zeros=True),
    "fp8 by block": Scheme("e4m3", 128),
    "int4": INT4,
    "int4 by 96": Scheme("uint4", 96, torch.float16),
    "mxfp4": Scheme("e2m1", 32, torch.uint8),
    "nvfp4": Scheme("e2m1", 16),
    "nf4": Scheme("nf4", 64),
}
BOUNDS = {torch.float32: 3e-6, torch.bfloat16: 8e-3, torch.float16: 1e-3}
"""Of the error, relative to the largest result."""
SWIGLU = Activation("silu", gated=True)


@pytest.fixture(autouse=True)
def seeded_on_three_threads():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def no_definitions(monkeypatch):
    """A kernel that handed its operands back would pass any comparison with the definition."""
    monkeypatch.setattr(cpu_linear, "has_amx", lambda: False)
    for module in (cpu_linear, cpu_norm, cpu_gate, cpu_logits, cpu_experts, cpu_lora, cpu_sampling):
        monkeypatch.setattr(module, "reference", None)


def held(shape, held_as, ordered=False):
    values = torch.randn(shape) * shape[-1] ** -0.5
    if not isinstance(held_as, Scheme):
        return values.to(held_as)
    weight = PackedWeight.blank(shape, held_as, False, torch.float32, "cpu").copy_(values)
    order = torch.rand(*shape[:-2], shape[-1]).argsort().int() if ordered else None
    return PackedWeight(weight.parts, held_as, shape[-1], order=order)


def exact_linear(x, weight, bias=None, norm=None, activation=None, residual=None):
    x = x.double()
    if norm:
        x = (F.layer_norm if norm.centred else F.rms_norm)(x, x.shape[1:], eps=norm.eps)
        x = x * (1 if norm.weight is None else norm.weight.double() + norm.offset)
        x = x + (0 if norm.bias is None else norm.bias)
    y = x @ plain(weight).double().T + (0 if bias is None else bias)
    return (activate(y, activation) if activation else y) + (0 if residual is None else residual)


def assert_near(found, exact, dtype=torch.float32):
    assert found.dtype == dtype and found.shape == exact.shape
    assert (found - exact).abs().max() <= BOUNDS[dtype] * exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_product(name, dtype, no_definitions):
    """The rows fill no tile, and the inputs end within a group and within a panel."""
    weight = held((2 * 37, 608), FORMATS[name])
    for tokens in (1, 21):
        x, gain, bias, residual = (torch.randn(shape).to(dtype) for shape in ((tokens, 608), 608, 74, (tokens, 37)))
        operands = x, weight, bias, Normalisation(gain, 1e-5), SWIGLU, residual
        assert_near(cpu_linear.linear(*operands), exact_linear(*operands), dtype)


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
def test_any_number_of_tokens_and_outputs(dtype, no_definitions):
    for tokens, outputs in [*product((1, 2, 3, 5, 8, 9, 16, 33, 49), (1, 331)), (1, 13001), (531, 1700)]:
        x, weight = torch.randn(tokens, 192).to(dtype)[:, ::2], held((outputs, 96), dtype)
        assert_near(cpu_linear.linear(x, weight), exact_linear(x, weight), dtype)


def test_equal_tokens_get_equal_bits_wherever_they_stand():
    """Sparse backends rank keys, and rounding must not decide between equal ones."""
    x, weight = torch.randn(1, 608), held((40, 608), torch.bfloat16)
    for tokens in (3, 7, 16, 41, 300):
        y = cpu_linear.linear(x.expand(tokens, -1), weight)
        assert (y == y[0]).all()


@pytest.mark.parametrize("tokens", [1, 17])
def test_every_norm_and_activation(tokens, no_definitions):
    x, weight, gain = 3 * torch.randn(tokens, 64) + 1, 4 * held((80, 64), torch.float32), torch.randn(64)
    for function, form, scale in product(FUNCTIONS, [(False,), (True,), (True, 9.0, 1.0)], [1, 1 / 16]):
        operands = x * scale, weight, None, None, Activation(function, *form)
        assert_near(cpu_linear.linear(*operands), exact_linear(*operands))
    for kind in (Normalisation(None, 0.5), Normalisation(gain, 0.5, gain, True), Normalisation(gain, 0.5, offset=1)):
        assert_near(cpu_linear.linear(x, weight, norm=kind), exact_linear(x, weight, norm=kind))
        assert_near(cpu_norm.normalise(x, kind, x), norm.normalise(x, kind, x))


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("tokens", [2, 17])
def test_a_nan_reaches_all_outputs_of_its_token_and_no_others(tokens, dtype):
    x, weight = torch.randn(tokens, 64).to(dtype), held((80, 64), dtype)
    x[1, 7] = torch.nan
    for function in FUNCTIONS:
        y = cpu_linear.linear(x, weight, activation=Activation(function, True, 7.0))
        assert y[1].isnan().all() and y.isnan().sum() == y.shape[1]


def test_what_the_kernels_do_not_take_runs_the_definition():
    x, weight = torch.randn(5, 64), held((48, 64), torch.float32)
    for operands in [
        (x[:, :40], weight[:, :40].contiguous()),
        (x, weight.T.contiguous().T),
        (x, weight, torch.randn(96)[::2]),
        (x, weight, None, Normalisation(torch.randn(64).bfloat16(), 0.1)),
        (x, weight, None, None, None, torch.randn(1, 48)),
        (x, held((48, 64), Scheme("uint4", 8))),
        (x, held((48, 64), INT4, ordered=True), None, Normalisation(torch.randn(64), 0.1)),
    ]:
        assert_near(cpu_linear.linear(*operands), exact_linear(*operands))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        cpu_linear.linear(x[:, :32], weight)
    cpu_linear.linear(x.requires_grad_(), weight).sum().backward()
    assert_near(x.grad, weight.sum(0).expand(5, -1))


@pytest.mark.parametrize(("name", "ordered"), [("float32", False), ("mxfp4", False), ("int4", False), ("int4", True)])
@pytest.mark.parametrize("tokens", [1, 2, 43])
def test_experts(name, ordered, tokens, no_definitions):
    gate_up, down = (
        Stacked(held(s, FORMATS[name], ordered), torch.randn(s[:2])) for s in ((16, 64, 160), (16, 160, 32))
    )
    x, routes = torch.randn(tokens, 160), Routes(torch.rand(tokens, 16).argsort()[:, :2], torch.rand(tokens, 2))
    operands = x, routes, gate_up, down, SWIGLU, x
    assert_near(cpu_experts.mix_experts(*operands), experts.mix_experts(*operands))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [("bfloat16", torch.float32), ("int4", torch.float32), ("nvfp4", torch.bfloat16), ("bfloat16", torch.bfloat16)],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 7, 37])
def test_adapters_in_the_kernel_of_their_layer(name, dtype, tokens, no_definitions):
    """One adapter for all tokens, and then each token's own among ranks that fill more than a panel."""
    weight, x, gain = held((74, 608), FORMATS[name]), torch.randn(tokens, 608).to(dtype), torch.randn(608).to(dtype)
    for starts in ([0, 0, 8], [0, 0, 24, 24, 280]):
        change = LoRAWeights(held((starts[-1], 608), dtype), held((74, starts[-1]), dtype))
        indices = (torch.arange(tokens, dtype=torch.int32) + 3) % 4 if starts[3:] else torch.ones(tokens).int()
        adapters = TokenAdapters(indices, torch.tensor(starts).int(), 256) if starts[3:] else None
        change.up[:64, starts[-1] - 8 :] = 0
        spans = rank_spans(change.up, starts if adapters else starts[1:])
        norm, exact = Normalisation(gain, 1e-5), []
        for row, index in zip(x.split(1), indices, strict=True):
            own = slice(starts[index], starts[index + 1])
            merged = plain(weight).double() + change.up[:, own].double() @ change.down[own].double()
            exact.append(exact_linear(row, merged, None, norm, SWIGLU))
        assert_near(
            cpu_lora.adapted_linear(x, weight, None, norm, SWIGLU, None, change, adapters, spans),
            torch.cat(exact),
            dtype,
        )


def test_gates(no_definitions):
    (x, gates), weight = (4 * torch.randn(7, 3, 2, 32)).unbind(2), torch.randn(32)
    assert_near(cpu_gate.sigmoid_gate(x, gates), gate.sigmoid_gate(x, gates))
    assert_near(cpu_gate.gated_norm(x, gates, weight, 1e-6), gate.gated_norm(x, gates, weight, 1e-6))


@pytest.mark.parametrize("dtype", BOUNDS, ids=str)
@pytest.mark.parametrize("size", [5, 50257])
def test_the_first_largest_logit_and_the_total(size, dtype, no_definitions):
    rows = (10 * torch.randn(7, size)).to(dtype)
    rows[1, [2, -1]], rows[2, 1:], rows[3], rows[4, 3], rows[5, 4] = 99, -torch.inf, -torch.inf, torch.nan, torch.inf
    (best, totals), (expected_best, expected_totals) = cpu_logits.summarise(rows), logits.summarise(rows)
    assert best.tolist() == expected_best.tolist()
    torch.testing.assert_close(totals, expected_totals, equal_nan=True)


def test_unlikely_tokens_count_beside_a_certain_one(no_definitions):
    """Each is below half of the last bit of 1, but together they lower every log-probability."""
    row = torch.full((1, 151936), -17.0).index_fill(1, torch.tensor([3]), 0)
    assert cpu_logits.summarise(row)[1].item() == pytest.approx(row.double().logsumexp(1).item(), abs=1e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("size", [7, 5003])
def test_sampling_keeps_and_draws_the_same_tokens(size, dtype, no_definitions):
    """In bfloat16 many scores tie."""
    choices = [0, 1e-30, 0.7, 2], [1, 5, 2**24], [1e-9, 0.5, 0.95, 1], [0, 0.05, 1]
    settings = torch.tensor(list(product(*choices)))
    scores = (3 * torch.randn(len(settings), size)).to(dtype)
    scores[::3, 2:6] = -torch.inf
    keys = torch.randint(-(2**31), 2**31, (len(scores), 2), dtype=torch.int32)
    for truncation in (False, True):
        operands = scores, settings, truncation
        torch.testing.assert_close(cpu_sampling.warp(*operands), sampling.warp(*operands))
        operands = scores, settings, keys, truncation
        assert torch.equal(cpu_sampling.draw(*operands), sampling.draw(*operands))
    scores[0::3, 1], scores[1::3, 0], scores[2::3] = torch.nan, torch.inf, -torch.inf
    assert (cpu_sampling.draw(scores, settings, keys, True) == -1).all()


def test_the_backend_passes_its_check():
    cases = ["all of them", "long context*", "*boundaries*", "bfloat16*", "M-RoPE*", "bidirectional*", "*drafts*"]
    report = check_backend("cpu", "cpu", only=cases)
    report.require()
    assert sum(result.outcome == "passed" for result in report.results) > 20


def test_threads_of_python_do_not_share_a_workspace():
    weight, batches = held((64, 512), torch.float32), [torch.randn(tokens, 512) for tokens in (1, 40) * 30]
    with ThreadPoolExecutor(3) as threads:
        for x, y in zip(batches, threads.map(lambda x: cpu_linear.linear(x, weight), batches), strict=True):
            assert_near(y, exact_linear(x, weight))


def test_machine_code_is_kept_and_a_damaged_or_unwritable_cache_only_costs_time(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert [compiler._cached("key", lambda code=code: code) for code in (b"first", b"second")] == [b"first"] * 2
    assert compiler._cached("another key", lambda: b"other") == b"other"
    for file in tmp_path.glob("modeling/cpu-kernels/*"):
        file.write_bytes(file.read_bytes()[:-1])
    assert compiler._cached("key", lambda: b"third") == b"third"
    monkeypatch.setenv("XDG_CACHE_HOME", str(file))
    assert compiler._cached("key", lambda: b"fourth") == b"fourth"


@pytest.mark.slow
def test_all_of_this_with_avx2_alone():
    if not compiler.host_target().avx512:
        pytest.skip("the other tests have run with AVX2")
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not slow", __file__]
    subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, check=True)
