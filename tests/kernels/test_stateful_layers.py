"""The Triton backend against the torch one, layer by layer. A GPU gets the published sizes as well as odd ones."""

import numpy as np
import pytest
import torch

from modeling.attention import ForwardBatch, LayerState, RotarySpec
from modeling.attention.backends.reference import TorchBackend
from modeling.attention.backends.triton import TritonBackend
from modeling.attention.specs.compressed import CompressedInputs, CompressedSpec, Pooling
from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.attention.specs.indexed import (
    IndexedInputs,
    IndexedSpec,
    IndexerSpec,
    IndexPooling,
    IndexQueries,
    PooledIndexSpec,
)
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.cache.layout import Layout
from modeling.kernels.reference import elementwise, gate, hyper_connections, sparse_attention
from modeling.kernels.reference.indexer import Visible, select_top_k
from modeling.kernels.reference.mamba2 import gate_and_norm
from modeling.kernels.reference.qkv_norm import qkv_norm
from modeling.layers.dispatch import KernelOp
from tests.support.setups import DEVICE, needs_triton

pytestmark = needs_triton
BOUNDS = {torch.float32: 2e-5, torch.bfloat16: 1.2e-2, torch.float16: 1.2e-2 / 8}
gpu = pytest.mark.gpu


def rotary(width, offset=0, adjacent=True):
    return RotarySpec(tuple(0.7**i for i in range(width // 2)), adjacent, offset, mscale=1.1)


def assert_near(found, exact, dtype):
    """For each token, so that one wrong token shows."""
    error = (found.float() - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1)
    assert error.max() <= BOUNDS[dtype]


def make_inputs(spec, count, dtype, seed):
    """Values that bfloat16 holds exactly, so that every dtype gets the same ones."""
    generator = torch.Generator(DEVICE).manual_seed(seed)

    def draw(*shape, scale=1.0, shift=0.0):
        return (torch.randn(shape, generator=generator, device=DEVICE) * scale + shift).bfloat16().to(dtype)

    def queries(indexer):
        return IndexQueries(draw(count, indexer.heads, indexer.size), draw(count, indexer.heads))

    def pooling(size):
        width = spec.span * size
        return Pooling(draw(count, width), draw(count, width), draw(spec.ratio, width).float(), draw(size))

    if isinstance(spec, GatedDeltaSpec):
        heads = spec.value_heads
        decays = heads * spec.key_dim if isinstance(spec, KDASpec) else heads
        gates = draw(count, heads), draw(count, decays, scale=3), draw(decays).float(), draw(heads, shift=-4).float()
        return GatedDeltaInputs(draw(count, spec.channels), draw(spec.channels, spec.conv_kernel), *gates)
    if isinstance(spec, ConvSpec):
        parts = draw(count, 3 * spec.channels).chunk(3, 1)
        return ConvInputs(*parts, draw(spec.channels, spec.conv_kernel), draw(spec.channels))
    if isinstance(spec, Mamba2Spec):
        channels, heads = sum(spec.widths), spec.heads
        mixed, dt = draw(count, channels + heads).split([channels, heads], 1)
        by_head = (draw(heads, shift=shift).float() for shift in (0, -4, 0))
        return Mamba2Inputs(mixed, draw(channels, spec.conv_kernel), draw(channels), dt, *by_head)
    if isinstance(spec, IndexedSpec):
        mla = spec.latent
        kv_b_weight = draw(mla.heads, mla.nope_dim + mla.value_dim, mla.rank, scale=mla.rank**-0.5)
        q, key = draw(count, mla.heads, mla.head_dim), draw(count, mla.rotary.width)
        latent = LatentInputs(q, draw(count, mla.rank), key, kv_b_weight)
        size = spec.indexer.size
        pooled = IndexPooling(draw(count, size), draw(spec.ratio, size)) if isinstance(spec, PooledIndexSpec) else None
        return IndexedInputs(latent, queries(spec.indexer), draw(count, size), pooling=pooled)
    return CompressedInputs(
        draw(count, spec.heads, spec.size),
        draw(count, spec.size),
        draw(spec.size),
        draw(spec.heads).float(),
        spec.ratio and pooling(spec.size),
        spec.indexer and pooling(spec.indexer.size),
        spec.indexer and queries(spec.indexer),
    )


def run_steps(backend, spec, dtype, steps):
    """The outputs of `steps`, each the new tokens of three requests, on scattered pages and rows that held NaN."""
    width = -(-int(np.sum(steps, 0).max()) // spec.page_size)
    layout = Layout(spec.state(), dtype, spec.page_size, pages=3 * width, requests=4, window_pages=3 * width)
    parts = {
        p.name: torch.full(layout.shape(p), torch.nan, dtype=p.dtype or dtype, device=DEVICE) for p in spec.state()
    }
    table = (torch.randperm(3 * width, generator=torch.Generator().manual_seed(0)) + 1).view(3, width).to(DEVICE)
    assert not backend.unsupported(spec, DEVICE, dtype)
    outputs = []
    for seed, (new, lengths) in enumerate(zip(steps, np.cumsum(steps, 0), strict=True)):
        batch = ForwardBatch.from_block_table(table, new, lengths, spec.page_size, rows=[4, 1, 2])
        inputs = make_inputs(spec, sum(new), dtype, seed)
        outputs.append(backend.run(spec, inputs, LayerState(0, parts), backend.plan(spec, batch)))
    return torch.cat(outputs)


def published_indexer(picks, offset):
    return IndexerSpec(64, 128, picks, rotary(64, offset), context=4096)


SHORT = [(1, 1, 1), (17, 2, 1), (1, 1, 1), (3, 1, 9), (1, 1, 1)]
LONG = [(700, 1, 127), (1, 1, 1), (3, 2, 130), (1, 1, 1), (1, 1, 1)]
V4 = {"heads": 64, "size": 512, "window": 128, "rotary": rotary(64, 448), "eps": 1e-6}
BLOCKS = [(1, 1, 1), (70, 2, 1), (1, 1, 1), (3, 1, 64)]
ODD = {
    "conv": (ConvSpec(300, conv_kernel=3), BLOCKS),
    "mamba2": (Mamba2Spec(4, 40, 2, 12, conv_kernel=4, dt_limit=(0.2, 2.0)), BLOCKS),
    "channel decay": (KDASpec(1, 2, 40, 20, conv_kernel=4), [(1, 1, 1), (70, 2, 66), (1, 1, 1), (3, 1, 64)]),
    "recurrent": (
        GatedDeltaSpec(1, 2, 12, 40, conv_kernel=4),
        [(1, 1, 1), (131, 2, 1), (1, 1, 1), (3, 1, 64), (1, 1, 1)],
    ),
    "indexed": (
        IndexedSpec(LatentSpec(3, 24, 8, 12, rotary(4), 0.3), IndexerSpec(3, 12, 5, rotary(4, 0, False), 64)),
        SHORT,
    ),
    "pooled-index": (
        PooledIndexSpec(LatentSpec(3, 24, 8, 12, rotary(0), 0.3), IndexerSpec(3, 12, 2, rotary(0), 64), ratio=3),
        SHORT,
    ),
    "overlapped": (CompressedSpec(3, 24, 5, rotary(8, 16), 1e-6, 2, 2, IndexerSpec(3, 12, 4, rotary(8, 4), 64)), SHORT),
    "pooled": (CompressedSpec(17, 16, 3, rotary(4, 12), 1e-6, ratio=16), SHORT),
}
# Rounding would flip close picks, so these indexers pick all. `select_top_k` has a test of its own.
PUBLISHED = {
    "conv": ConvSpec(2048, conv_kernel=3),
    "mamba2": Mamba2Spec(128, 64, 8, 128, conv_kernel=4),
    "channel decay": KDASpec(32, 32, 128, 128, conv_kernel=4),
    "recurrent": GatedDeltaSpec(16, 32, 128, 128, conv_kernel=4),
    "indexed": IndexedSpec(LatentSpec(128, 512, 128, 128, rotary(64), 192**-0.5), published_indexer(2048, 0)),
    "pooled-index": PooledIndexSpec(
        LatentSpec(64, 512, 256, 256, rotary(0), 1 / 16), IndexerSpec(32, 128, 128, rotary(0), 4096), ratio=16
    ),
    "overlapped": CompressedSpec(**V4, ratio=4, span=2, indexer=published_indexer(512, 64)),
    "pooled": CompressedSpec(**V4, ratio=128),
}


@pytest.mark.parametrize(
    ("spec", "steps", "dtype"),
    [
        *(pytest.param(*case, torch.float32, id=name) for name, case in ODD.items()),
        *(
            pytest.param(spec, LONG, torch.bfloat16, id=f"{name}-published", marks=gpu)
            for name, spec in PUBLISHED.items()
        ),
    ],
)
def test_a_layer_matches_its_torch_definition(spec, steps, dtype):
    exact = run_steps(TorchBackend(), spec, torch.float32, steps)
    assert_near(run_steps(TritonBackend(), spec, dtype, steps), exact, dtype)


@gpu
@pytest.mark.parametrize(
    ("spec", "dtype"),
    [
        pytest.param(GatedDeltaSpec(8, 16, 16, 8, conv_kernel=4), torch.bfloat16, id="recurrent-16x8"),
        pytest.param(GatedDeltaSpec(8, 16, 32, 32, conv_kernel=4), torch.float16, id="recurrent-32x32"),
        pytest.param(GatedDeltaSpec(8, 16, 64, 128, conv_kernel=4), torch.bfloat16, id="recurrent-64x128"),
        pytest.param(GatedDeltaSpec(16, 16, 128, 128, conv_kernel=4), torch.bfloat16, id="recurrent-16-heads"),
        pytest.param(GatedDeltaSpec(16, 48, 128, 128, conv_kernel=4), torch.float16, id="recurrent-48-heads"),
        pytest.param(GatedDeltaSpec(30, 30, 96, 192, 4, max_beta=2.0), torch.bfloat16, id="recurrent-96x192"),
        pytest.param(KDASpec(64, 64, 128, 128, 4, min_log_decay=-5.0), torch.bfloat16, id="channel-decay-bounded"),
        pytest.param(KDASpec(16, 16, 128, 128, conv_kernel=4), torch.float16, id="channel-decay-16-heads"),
        pytest.param(KDASpec(8, 8, 64, 64, conv_kernel=4), torch.bfloat16, id="channel-decay-64x64"),
        pytest.param(ConvSpec(2048, conv_kernel=7), torch.bfloat16, id="conv-7"),
        pytest.param(Mamba2Spec(32, 128, 2, 256, conv_kernel=4), torch.bfloat16, id="mamba2-128x256"),
        pytest.param(Mamba2Spec(24, 64, 1, 256, conv_kernel=4), torch.bfloat16, id="mamba2-64x256"),
        pytest.param(Mamba2Spec(16, 80, 8, 128, conv_kernel=4), torch.bfloat16, id="mamba2-80x128"),
        pytest.param(Mamba2Spec(16, 16, 2, 8, conv_kernel=4), torch.bfloat16, id="mamba2-16x8"),
        pytest.param(CompressedSpec(32, 16, 40, rotary(4, 12), 1e-6, ratio=16), torch.bfloat16, id="pooled-narrow"),
        pytest.param(CompressedSpec(**V4 | {"heads": 128}, ratio=128), torch.float16, id="pooled-128-heads"),
    ],
)
def test_other_sizes_match_in_16_bits(spec, dtype):
    """Each size compiles to other matrix instructions, which no interpreter can check."""
    exact = run_steps(TorchBackend(), spec, torch.float32, LONG)
    assert_near(run_steps(TritonBackend(), spec, dtype, LONG), exact, dtype)


def test_a_lone_query_is_split_over_the_card_even_where_a_split_gets_no_vector():
    torch.manual_seed(0)
    q, vectors, part, sinks = (torch.randn(shape, device=DEVICE) for shape in ((1, 3, 24), (40, 24), (9, 8, 24), [3]))
    pages, start = torch.randperm(9, device=DEVICE).int(), torch.ones(1, dtype=torch.int32, device=DEVICE)
    for position in (0, 130):
        window = sparse_attention.Window(vectors, start, start * position, 20)
        entries = sparse_attention.Entries(part, Visible(pages, start, window.positions, 4, 64), None)
        from modeling.kernels.triton.sparse import attention

        found = attention.attend_sparse(q, None, window, entries, 0.3, sinks)
        assert_near(found, sparse_attention.attend_sparse(q, None, window, entries, 0.3, sinks), torch.float32)


@pytest.mark.parametrize(
    ("heads", "size", "length", "count", "dtype"),
    [
        (2, 4, 1100, 70, torch.float32),
        pytest.param(64, 128, 40000, 2048, torch.bfloat16, marks=gpu),
        pytest.param(16, 16, 1100, 70, torch.bfloat16, marks=gpu),
    ],
)
def test_picks_are_exact_among_ties_and_across_slices(heads, size, length, count, dtype, monkeypatch):
    """Small integers make every score exact, and many equal."""
    from modeling.kernels.triton.sparse import indexer

    monkeypatch.setattr(indexer, "MAX_SCORES", 1)
    torch.manual_seed(0)
    positions = torch.tensor([*range(count - 61, count + 1), *range(length - 4, length)], device=DEVICE).int()
    runs = torch.tensor([[0, 62], [62, 2], [64, 2]], device=DEVICE).int()
    shapes = (66, heads, size), (66, heads), (length // 4, 4, size)
    q, weights, keys = (torch.randint(-2, 3, shape, device=DEVICE).to(dtype) for shape in shapes)
    weights[-1] = -weights[-1].abs()
    pages = torch.randperm(length // 4, device=DEVICE).int()
    visible = Visible(pages, torch.zeros_like(positions), positions, 1, length)
    meant = torch.arange(count, device=DEVICE) < visible.counts()
    found = indexer.select_top_k(q, weights, keys, visible, runs, count)
    assert torch.equal(found[meant], select_top_k(q, weights, keys, visible, runs, count)[meant])


@pytest.mark.parametrize(
    ("tokens", "count", "hidden", "dtype"),
    [(3, 3, 600, torch.float32), *(pytest.param(n, 4, 4096, torch.bfloat16, marks=gpu) for n in (1, 300))],
)
def test_streams_match_their_torch_definition(tokens, count, hidden, dtype):
    torch.manual_seed(0)
    x, y = (torch.randn(tokens, *shape, hidden, device=DEVICE).to(dtype) for shape in ([count], []))
    logits = count * (2 + count)
    weight, base, scale = (torch.randn(*shape, device=DEVICE) for shape in ((logits, count * hidden), [logits], [3]))
    mixer = hyper_connections.HCWeights(weight / hidden**0.5, base, scale, 1e-6, 1e-3, rounds=5)
    read, write = (
        KernelOp(function).implementation("triton")
        for function in (hyper_connections.hc_pre, hyper_connections.hc_post)
    )
    (found, weights), (exact, exact_weights) = read(x, mixer), hyper_connections.hc_pre(x.float(), mixer)
    assert_near(found, exact, dtype)
    assert_near(write(x, y, weights), hyper_connections.hc_post(x.float(), y.float(), exact_weights), dtype)
    head = mixer._replace(weight=mixer.weight[:count], base=base[:count], scale=scale[:1], rounds=0)
    assert_near(read(x, head)[0], exact, dtype)


def test_gates_match_their_torch_definitions():
    torch.manual_seed(0)
    x, z = torch.randn(3, 5, 2, 300, device=DEVICE).unbind(2)
    for function, more in ((gate.sigmoid_gate, ()), (gate.gated_norm, (torch.randn(300, device=DEVICE), 0.1))):
        assert_near(KernelOp(function).implementation("triton")(x, z, *more), function(x, z, *more), torch.float32)


def test_small_fused_operations_match_their_torch_definitions():
    torch.manual_seed(0)
    rows, (weight, other) = torch.randn(3, 120, device=DEVICE), torch.randn(2, 12, device=DEVICE)
    (q, k, v), x = rows.view(3, 10, 12).split([6, 2, 2], 1), rows[:, :12]
    for function, *arguments in [
        (qkv_norm, q, k, v, weight, other, 1e-3),
        (qkv_norm, q, k, None, None, None, 1e-3),
        (elementwise.product, x, rows[:, 12:24]),
        (elementwise.scaled_residual_norm, x, weight, 1e-3, rows[:, 12:24], other[:1]),
        (elementwise.soft_cap, x * 5, 3.0),
        (gate_and_norm, x, rows[:, 12:24], weight, 6, 1e-3, True),
        (gate_and_norm, x, rows[:, 12:24], weight, 12, 1e-3, False),
        (gate_and_norm, x, rows[:, 12:24], None, 4, 0.0, True),
    ]:
        expected = function(*arguments)
        assert_near(KernelOp(function).implementation("triton")(*arguments), expected, torch.float32)
