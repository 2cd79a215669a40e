"""With budgets far below the context, the Triton kernels against the torch definitions."""

from dataclasses import replace

import pytest
import torch

from modeling.attention import AttentionSpec
from modeling.attention.backends.double_sparsity import DoubleSparsity
from modeling.attention.backends.hip_attention import HipAttention
from modeling.testing.cases import rotary
from modeling.testing.scenario import TOLERANCE
from tests.support.setups import needs_interpreter
from tests.support.sparse import Layer, channel_file, random_inputs

LLAMA = AttentionSpec(32, 8, 128)
SPECS = {
    "llama": LLAMA,
    "smol": AttentionSpec(9, 3, 64, soft_cap=20.0),
    "large group": AttentionSpec(14, 2, 128, sinks=True),
    "one KV head a head": AttentionSpec(2, 2, 256),
}
FEATURED = AttentionSpec(6, 2, 24, 20, soft_cap=3.0, sinks=True, alibi=(0.02, 0.01, 0.0, 0.03, 0.005, 0.01))
TURNED = AttentionSpec(4, 2, 32, rotary=rotary(16, adjacent=True, offset=8, mscale=1.1))
SMALL_HIP = {
    "sink_tokens": 3,
    "window": 9,
    "stages": [{"chunk": 8, "keep": 40, "refresh": 3}, {"chunk": 2, "keep": 12, "refresh": 2}],
}
LARGE_HIP = {
    "sink_tokens": 16,
    "window": 200,
    "stages": [{"chunk": 32, "keep": 1024, "refresh": 4}, {"chunk": 4, "keep": 128, "refresh": 2}],
}


def hip(options):
    return lambda spec, kernels: HipAttention(**options, kernels=kernels)


def sparsity(**options):
    return lambda spec, kernels: DoubleSparsity(channel_file(spec), **options, kernels=kernels)


def both(make, spec, prompts, steps, device, dtype=torch.float32, coarse=False):
    inputs = random_inputs(spec, [sum(counts) for counts in zip(*steps, strict=True)], dtype, coarse)
    return [Layer(make(spec, kernels), spec, inputs, prompts, device).play(steps) for kernels in ("triton", "torch")]


def assert_same(found, expected, dtype=torch.float32):
    assert ((found - expected).norm(dim=2) / expected.norm(dim=2)).max() <= TOLERANCE[dtype]


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=needs_interpreter), pytest.param("cuda", marks=pytest.mark.gpu)]
)
@pytest.mark.parametrize(
    ("make", "spec", "coarse"),
    [
        pytest.param(hip(SMALL_HIP), FEATURED, False, id="hip"),
        pytest.param(hip(SMALL_HIP), AttentionSpec(1, 1, 4), True, id="hip-ties"),
        pytest.param(hip(SMALL_HIP | {"extend_context": True}), TURNED, False, id="hip-extended"),
        pytest.param(sparsity(heavy_channels=5, heavy_tokens=20, threshold=8), FEATURED, False, id="sparsity"),
        pytest.param(
            sparsity(heavy_channels=2, heavy_tokens=20, threshold=8), AttentionSpec(2, 1, 16), True, id="sparsity-ties"
        ),
        pytest.param(
            sparsity(heavy_tokens=20, threshold=8, share_tokens=True),
            replace(FEATURED, rotary=rotary(8)),
            False,
            id="sparsity-shared",
        ),
        pytest.param(
            sparsity(heavy_tokens=20, threshold=8, label_dtype="fp8_e4m3"), FEATURED, False, id="sparsity-fp8"
        ),
    ],
)
def test_small_shapes_in_float32(make, spec, coarse, device):
    assert_same(*both(make, spec, [70, 5], [[70, 0], [1, 5], [1, 1], [1, 1], [1, 1]], device, coarse=coarse))


@pytest.mark.gpu
@pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)
@pytest.mark.parametrize(
    "make",
    [
        hip(LARGE_HIP),
        sparsity(heavy_channels=8, heavy_tokens=600, threshold=500),
        sparsity(heavy_tokens=600, threshold=500, share_tokens=True),
        sparsity(heavy_tokens=600, threshold=500, share_tokens=True, label_dtype="fp8_e4m3"),
    ],
    ids=["hip", "sparsity", "sparsity-shared", "sparsity-fp8"],
)
def test_long_sequences_in_bfloat16(make, spec):
    """Coarse inputs score alike in both, so both choose the same tokens."""
    steps = [[2048, 0, 0], [901, 498, 700], *[[1, 1, 1]] * 5]
    spec = replace(spec, scale=0.125)
    assert_same(*both(make, spec, [2949, 498, 700], steps, "cuda", torch.bfloat16, coarse=True), torch.bfloat16)


@pytest.mark.parametrize(
    ("device", "kernels", "dtype"),
    [
        ("cpu", "torch", torch.float32),
        pytest.param("cpu", "triton", torch.float32, marks=[needs_interpreter, pytest.mark.slow]),
        pytest.param("cuda", "triton", torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", "triton", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_offload_changes_no_bit(device, kernels, dtype):
    """One bank is too small for a single step, and the other has to evict."""
    spec = replace(LLAMA, rotary=rotary(128)) if dtype == torch.bfloat16 else AttentionSpec(2, 1, 16, rotary=rotary(16))
    inputs, steps = random_inputs(spec, [75, 34], dtype), [[70, 0], [1, 30], *[[1, 1]] * 4]
    expected = Layer(HipAttention(**SMALL_HIP, kernels=kernels), spec, inputs, [70, 30], device).play(steps)
    for tokens in (7, 64):
        layer = Layer(HipAttention(**SMALL_HIP, offload=tokens, kernels=kernels), spec, inputs, [70, 30], device)
        assert torch.equal(layer.play(steps), expected)
        steps_counted, attended, hits = layer.state["bank_counts"].tolist()
        assert steps_counted == 5 and 0 < hits < attended
        assert layer.state["keys"].is_cpu and layer.state["bank_keys"].device.type == device


@pytest.mark.parametrize(
    ("device", "length", "count"),
    [
        pytest.param("cpu", 8192, 600, marks=needs_interpreter),
        pytest.param("cuda", 1 << 17, 8192, marks=pytest.mark.gpu),
    ],
)
def test_top_places_is_exact_whatever_its_sample_says(device, length, count):
    from modeling.kernels.triton.sparse.top_k import top_k_indices

    ranks = torch.randint(-(1 << 31), 1 << 31, (8, length), generator=torch.Generator().manual_seed(0))
    ranks[1] = ranks[1] % 5 - 9
    ranks[2] = ranks[2].sort().values
    ranks[3] = -ranks[3].abs() // 2
    ranks[3, :: length // 2048] = torch.arange(2048) << 10  # The sample holds only the highest.
    ranks[6] = torch.where(ranks[6] > 0, (1 << 31) - 1, -(1 << 31))
    ranks[7] = -(1 << 31)
    lengths, picks = (
        [length - 37, length, count - 1, length - 1],
        torch.zeros(4, 2, count, dtype=torch.int32, device=device),
    )
    top_k_indices(ranks.int().to(device), torch.tensor(lengths, dtype=torch.int32, device=device), picks)
    for row, found in enumerate(picks.flatten(0, 1).cpu()):
        expected = ranks[row, : lengths[row // 2]].argsort(descending=True, stable=True)[:count].sort().values
        assert found[: len(expected)].tolist() == expected.tolist()
