import runpy
from pathlib import Path

import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.attention import (
    ForwardBatch,
    LastTokens,
    PerRequest,
    attach_state,
    smallest_page,
    state_parts,
    stored_specs,
)
from tests.support.families import CONFIGS
from tests.support.setups import DEVICE, needs_triton
from tests.support.tiny import save_tiny, tokens

EXAMPLES = Path(__file__).parents[2] / "examples"


def host_cache(page_size=8):
    """Head-major, with keys and values in one tensor for each layer."""
    pools = [torch.full((4, 2, 2, page_size, 16), torch.nan, device=DEVICE) for _ in range(2)]
    return pools, [{"keys": pool[:, 0].transpose(1, 2), "values": pool[:, 1].transpose(1, 2)} for pool in pools]


@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=needs_triton)])
def test_our_backends_run_on_the_tensors_of_a_host(llama, backend):
    model, (pools, views), ids = modeling.load_model(llama.folder, attention=backend), host_cache(), tokens(11, 0)
    assert len(model.specs) == 2
    attach_state(model, views, page_size=8)
    for first, end in ((0, 10), (10, 11)):
        batch = ForwardBatch.from_csr([0, end - first], [0, 2], torch.tensor([3, 1], device=DEVICE), [end - 8], 8)
        logits = model.logits(model(torch.tensor(ids[first:end], device=DEVICE), batch))
        torch.testing.assert_close(logits.cpu(), llama.logits(ids)[first:end], atol=1e-4, rtol=0)
    assert [bool(page.isfinite().any()) for page in pools[1]] == [False, True, False, True]


def test_mistakes_of_a_host_are_named(llama):
    model, (_, views) = modeling.load_model(llama.folder), host_cache()

    def forward(page_size):
        table = torch.tensor([[1]], device=DEVICE)
        return model(table[0], ForwardBatch.from_block_table(table, [1], [1], page_size))

    with pytest.raises(ModelingError, match="attach_state"):
        forward(8)
    for message, (tensors, page_size) in {
        "tensors came for 1": (views[:1], 8),
        r"keys of layer 0 has shape \[4, 8, 2, 16\], but must be \[any, 16, 2, 16\]": (views, 16),
        "Layer 1 keeps": ([views[0], {"k": views[1]["keys"]}], 8),
    }.items():
        with pytest.raises(ModelingError, match=message):
            attach_state(model, tensors, page_size)
    attach_state(model, views, 8)
    with pytest.raises(ModelingError, match="pages of 4, the cache of 8"):
        forward(4)
    with pytest.raises(ModelingError, match="chunk_tokens is an option of our runtime"):
        modeling.load_model(llama.folder, chunk_tokens=4)


def test_the_example_engine(llama):
    prompts = [tokens(length, length) for length in (70, 1, 500, 480, 9)]
    engine = runpy.run_path(EXAMPLES / "engine.py")["Engine"](llama.folder)
    assert engine.generate(prompts, 5) == [llama.greedy(prompt, 5) for prompt in prompts]
    assert (EXAMPLES / "engine.py").read_text().count("\n") < 100


def test_tensors_that_would_be_misread_are_refused(llama):
    model, (_, views) = modeling.load_model(llama.folder), host_cache()

    def changed(change):
        return [{name: change(x) for name, x in layer.items()} for layer in views]

    for message, tensors in {
        "is torch.int8, which .* does not read": changed(lambda x: x.to(torch.int8)),
        "is torch.bool": changed(lambda x: x.bool()),
        "asked for with kv_cache_dtype": changed(lambda x: x.to(torch.float8_e4m3fn)),
        "expanded view": changed(lambda x: x[:1].expand_as(x)),
        "keys of layer 0 and keys of layer 1 are the same memory": views[:1] * 2,
    }.items():
        with pytest.raises(ModelingError, match=message):
            attach_state(model, tensors, 8)
    attach_state(model, views, 8)
    for page in (-1, 4):
        with pytest.raises(ModelingError, match=f"names page {page}, but only 4"):
            step(model, [[1]], [1], [[page]])


def attached(folder, pages, window_pages=0, page_size=8, **options):
    model = modeling.load_model(folder, device="cpu", **options)

    def storage(part):
        count = window_pages if isinstance(part.lifetime, LastTokens) else pages
        shape = (4,) if isinstance(part.lifetime, PerRequest) else (count, page_size)
        return torch.full((*shape, *part.shape), torch.nan, dtype=part.dtype)

    attach_state(model, [{part.name: storage(part) for part in parts} for parts in state_parts(model)], page_size)
    return model


def step(model, new, lengths, table, **options):
    device = model.lm_head.weight.device
    batch = ForwardBatch.from_block_table(
        torch.tensor(table, device=device), list(map(len, new)), lengths, 8, **options
    )
    return model.logits(model(torch.tensor([token for ids in new for token in ids], device=device), batch))


def test_window_layers_take_a_smaller_pool(tmp_path):
    tiny, ids = save_tiny(tmp_path, CONFIGS["gemma3_text"]), tokens(48, 0)
    model, ring = attached(tiny.folder, pages=6, window_pages=2), torch.arange(6)[None] % 2
    found = [step(model, [ids[end - 8 : end]], [end], [range(6)], window_table=ring) for end in range(8, 49, 8)]
    torch.testing.assert_close(torch.cat(found), tiny.logits(ids), atol=1e-4, rtol=0)
    with pytest.raises(ModelingError, match="a table of its own"):
        step(model, [ids], [48], [range(6)])


def test_rows_may_be_left_out_only_while_requests_keep_their_places(stateful):
    tiny, first, second = stateful("qwen3_5_text"), tokens(7, 0), tokens(7, 1)
    model = attached(tiny.folder, pages=2)
    step(model, [first[:5], second[:5]], [5, 5], [[0], [1]])
    step(model, [first[5:6], second[5:6]], [6, 6], [[0], [1]])
    for message, arguments, options in [
        ("Pass rows=", ([second[6:]], [7], [[1]]), {}),
        ("Pass rows=", ([second[6:], first[6:]], [7, 7], [[1], [0]]), {}),
        ("the same row", ([first[6:], second[6:]], [7, 7], [[0], [1]]), {"rows": [2, 2]}),
        ("names row 4, but only 4", ([second[6:]], [7], [[1]]), {"rows": [4]}),
    ]:
        with pytest.raises(ModelingError, match=message):
            step(model, *arguments, **options)
    found = step(model, [second[6:]], [7], [[1]], rows=[2])
    torch.testing.assert_close(found, tiny.logits(second)[6:], atol=1e-4, rtol=0)


def test_a_host_learns_page_size_and_stored_shapes(llama, tmp_path):
    assert smallest_page(modeling.load_model(llama.folder, attention="flat_paged")) == 128
    model = modeling.load_model(save_tiny(tmp_path, CONFIGS["deepseek_v3"]).folder, kv_pool="mha")
    assert (smallest_page(model), model.specs[0].kind, stored_specs(model)[0].head_dim) == (1, "latent", 24)
