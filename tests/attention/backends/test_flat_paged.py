import numpy as np
import pytest
import torch

from modeling import ModelingError
from modeling.attention.backends.flat_paged import FlatPagedBackend
from modeling.attention.backends.flat_paged.config import FlatPagedConfig, round_up
from modeling.attention.backends.flat_paged.processor import MetadataProcessor
from modeling.testing import check_backend
from tests.support.agreement import assert_agrees
from tests.support.families import make
from tests.support.setups import GPU_BFLOAT16, TORCH, load
from tests.support.tiny import LLAMA, save_tiny, tokens

SMALL = {"page_size": 4}
SLICED = {"page_size": 4, "window_slices": True, "window_threshold": 16, "slice_size": 8}


def process(config, q_lens, kv_lens, window=None):
    pages = np.array([5, 2, 3, 4, 7, 1, 6, 8])
    starts = 4 * np.arange(len(q_lens))
    return MetadataProcessor(FlatPagedConfig(**config)).process(
        np.array(q_lens), np.array(kv_lens), pages, starts, 4, window
    )


def test_the_flat_list_of_a_decode_step():
    prompts, decode = process(SMALL, [1, 1], [6, 3])
    assert not prompts
    assert decode.block_list.tolist() == [5, 2, 7, 0]
    assert decode.block_groups.tolist() == [0, 0, 1, -1]
    assert decode.block_usage.tolist() == [4, 2, 3, 1]
    assert decode.block_mapping.tolist() == [[1, 0], [1, 0], [0, 1], [0, 0]]
    assert decode.attn_bias[1].tolist() == [0, 0, -torch.inf, -torch.inf]


def test_a_window_keeps_every_block_that_it_touches_and_masks_the_first():
    _, decode = process(SMALL, [1], [14], window=7)
    assert decode.block_list.tolist() == [2, 3, 4, 0]
    assert (decode.attn_bias[:3] == 0).sum(1).tolist() == [1, 4, 2]


@pytest.mark.parametrize(
    ("changes", "lengths", "in_kernel"),
    [
        ({}, (16, 16), True),
        ({}, (12, 16), False),
        ({}, (8, 8), False),
        ({"fused_sdpa": False}, (16, 16), False),
        ({"window_slices": False}, (16, 16), False),
        ({"slice_size": 0}, (16, 16), False),
        ({"slice_size": 12}, (16, 16), False),
    ],
)
def test_the_kernel_applies_the_window_only_if_every_condition_holds(changes, lengths, in_kernel):
    (prompt,), _ = process(SLICED | changes, lengths[:1], lengths[1:], window=5)
    assert (prompt.kernel_window == 5, prompt.attn_bias is None) == (in_kernel, in_kernel)


def test_buckets_double_up_to_their_step():
    assert sorted({round_up(count, 2, 32) for count in range(1, 97)}) == [2, 4, 8, 16, 32, 64, 96]


@pytest.mark.parametrize("options", [SLICED, SMALL | {"fused_sdpa": False, "block_step": 3, "query_step": 12}])
def test_other_settings_are_exact_too(options):
    check_backend(
        "flat_paged", "cpu", options=options, only=["rotary", "window of *", "all of them", "*page*"]
    ).require()


@pytest.mark.parametrize("setup", [TORCH, GPU_BFLOAT16])
def test_a_model_with_a_window(setup, tmp_path):
    tiny = save_tiny(tmp_path, LLAMA | {"model_type": "mistral", "sliding_window": 9})
    assert_agrees(tiny, setup | {"attention": "flat_paged", "graphs": False}, attention_options=SMALL)


def test_a_latent_model_on_an_ordinary_pool(tmp_path):
    setup = {"device": "cpu", "attention": "flat_paged", "kv_pool": "mha"}
    assert_agrees(make("deepseek_v3", tmp_path), setup, attention_options=SMALL)


def test_bad_options(llama):
    for options, message in (({"page": 4}, "Did you mean 'page_size'"), ({"compiler": "gcc"}, "compiler 'gcc'")):
        with pytest.raises(ModelingError, match=message):
            load(llama.folder, attention="flat_paged", attention_options=options)


@pytest.mark.slow
def test_a_long_mixed_run_compiles_no_more_graphs_than_there_are_buckets(llama):
    graphs, shapes = [], set()

    class Watched(FlatPagedBackend):
        def plan(self, spec, batch, into=None):
            shapes.add((*batch.q_lens_host, *batch.kv_lens_host))
            return super().plan(spec, batch, into)

    torch.compiler.reset()
    backend = Watched(lambda graph, inputs: graphs.append(graph) or graph.forward, page_size=16)
    lm, limits = (
        load(llama.folder, attention=backend, chunk_tokens=16),
        np.random.default_rng(0).integers(1, 16, (40, 4)),
    )
    for round_, counts in enumerate(limits.tolist()):
        prompts = [tokens(3 * count, 4 * round_ + i) for i, count in enumerate(reversed(counts))]
        outputs = lm.complete(prompts, max_new_tokens=counts, ignore_eos=True)
    assert [out.token_ids for out in outputs] == [llama.greedy(*pair) for pair in zip(prompts, counts, strict=True)]
    buckets = set(backend.config.buckets(requests=4, queries=16, length=60))
    assert 5 < len(graphs) <= len(buckets) < len(shapes) / 10
