"""The flex backend, against transformers' models on torch's own FlexAttention over whole, unpaged sequences."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import flex_attention as torch_flex
from transformers import AttentionInterface

import modeling
from modeling import ModelingError
from modeling.attention import StatePart
from modeling.attention.backends.flex import FlexBackend
from modeling.cache.layout import plan_layout
from modeling.cli import main
from modeling.cli.values import defined_in_file, model_with_options
from modeling.evaluation.identity import load_key
from modeling.options.loading import LoadOptions
from modeling.testing import check_backend
from tests.support.agreement import assert_agrees
from tests.support.setups import assert_idle, load, needs_interpreter, needs_triton, on_gpu
from tests.support.tiny import LLAMA, Tiny, load_oracle, save_tiny, tokens
from tests.support.vision import CONVERSATIONS

LENGTH, NEW = 140, 4


def sinks_and_window(b, h, q_idx, kv_idx):
    return (kv_idx < 3) | (q_idx - kv_idx < 9)


def by_head(b, h, q_idx, kv_idx):
    """It lets some queries see nothing, and would let all see the future."""
    return (kv_idx % 4 == h + b) & (kv_idx > 5)


def tables(device):
    """Mods that index tensors, which end with the longest sequence."""
    documents = (torch.arange(LENGTH + NEW) // 50).to(device)
    bias = torch.randn(4, LENGTH + NEW, generator=torch.Generator().manual_seed(0)).to(device)
    return {
        "mask_mod": lambda b, h, q_idx, kv_idx: documents[q_idx] == documents[kv_idx],
        "score_mod": lambda score, b, h, q_idx, kv_idx: 3 * torch.tanh(score / 3) + bias[h][kv_idx] * (q_idx % 3),
    }


MODS = {
    "one mask": lambda device: {"mask_mod": sinks_and_window},
    "by layer and head": lambda device: {"mask_mod": [by_head, None], "score_mod": {"1": lambda s, b, h, q, k: s * h}},
    "tables": tables,
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", not torch.cuda.is_available())


def with_mods(tiny, options):
    """`tiny`, judged by transformers with these mods."""

    def of_layer(name, layer):
        mods = options.get(name)
        return mods[layer] if isinstance(mods, list) else mods.get(str(layer)) if isinstance(mods, dict) else mods

    def attention(module, q, k, v, mask, scaling, sliding_window=None, softcap=None, **_):
        mask_mod = of_layer("mask_mod", module.layer_idx) or torch_flex.noop_mask
        score_mod = of_layer("score_mod", module.layer_idx) or (lambda score, *_: score)

        def both(score, b, h, q_idx, kv_idx):
            own = (kv_idx <= q_idx) & (q_idx - kv_idx < (sliding_window or 1 << 20))
            score = score_mod(softcap * torch.tanh(score / softcap) if softcap else score, b, h, q_idx, kv_idx)
            return torch.where(own & mask_mod(b, h, q_idx, kv_idx), score, -torch.inf)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch_flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True)
            return torch_flex.flex_attention(q, k, v, both, scale=scaling, enable_gqa=True).transpose(1, 2), None

    AttentionInterface.register("with_mods", attention)
    oracle = load_oracle(tiny.folder)
    oracle.set_attn_implementation("with_mods")
    return Tiny(tiny.folder, oracle)


@pytest.fixture
def block_lists_on_the_cpu(monkeypatch):
    """The GPU's path, on an uncompiled FlexAttention that is made to read the block lists as its kernel does."""
    from modeling.attention.backends.flex import compiled

    def flex_attention(q, k, v, score_mod, block_mask, scale, kernel_options, return_aux):
        def times_listed(counts, blocks):
            valid = torch.arange(blocks.shape[-1]) < counts[:, 0]
            times = torch.zeros(len(q), k.shape[2] // compiled.BLOCK).scatter_add(
                1, blocks[:, 0, 0].long(), valid.float()
            )
            return times.repeat_interleave(compiled.BLOCK, 1)

        partial = times_listed(block_mask.kv_num_blocks, block_mask.kv_indices)
        full = times_listed(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
        slots = (partial + full).any(0).nonzero()[:, 0]
        if not len(slots):
            return q.new_zeros(*q.shape[:3], v.shape[3]), torch_flex.AuxOutput(torch.full(q.shape[:3], -torch.inf))

        def both(score, b, h, row, key):
            times = full[b, slots[key]] + partial[b, slots[key]] * block_mask.mask_mod(b, h, row, slots[key])
            return torch.where(times > 0, score_mod(score, b, h, row, slots[key]) + times.log(), -torch.inf)

        k, v = (x[:, :, slots].expand(len(q), -1, -1, -1) for x in (k, v))
        return torch_flex.flex_attention(q, k, v, both, scale=scale, return_aux=return_aux)

    monkeypatch.setattr(compiled, "flex_attention", flex_attention)
    monkeypatch.setattr(compiled, "_compiled", lambda function: function)
    monkeypatch.setattr(FlexBackend, "_compiles", lambda *_: True)


def assert_follows(tiny, name, setup):
    """Chunked prefill, a cache hit, and requests that decode beside each other."""
    oracle, options = with_mods(tiny, MODS[name]("cpu")), MODS[name]("cuda" if setup["device"] == "cuda" else "cpu")
    prompts = [tokens(LENGTH, seed=1), tokens(LENGTH, seed=1)[:70] + tokens(9, seed=2), tokens(2, seed=3)]
    with load(tiny.folder, setup, attention="flex", attention_options=options, chunk_tokens=100) as lm:
        outputs = lm.complete(prompts, max_new_tokens=NEW, ignore_eos=True, logprobs=True)
        assert lm.stats.reused_tokens and bool(lm._engine.runner.graphs) == (setup["device"] != "cpu")
        assert_idle(lm)
    for prompt, out in zip(prompts, outputs, strict=True):
        assert out.logprobs == pytest.approx(oracle.logprobs(prompt, out.token_ids).tolist(), abs=2e-4)
    assert outputs[0].logprobs != pytest.approx(tiny.logprobs(prompts[0], outputs[0].token_ids).tolist(), abs=1e-2)


@pytest.mark.parametrize("name", MODS)
@pytest.mark.parametrize("setup", [pytest.param({"device": "cpu"}, id="cpu"), on_gpu("float32", dtype=torch.float32)])
def test_mods_see_positions_in_the_request(llama, name, setup):
    assert_follows(llama, name, setup)


@needs_interpreter
@pytest.mark.slow
@pytest.mark.parametrize("name", ["by layer and head", "tables"])
def test_mods_on_block_lists(llama, name, block_lists_on_the_cpu):
    assert_follows(llama, name, {"device": "interpreted_gpu"})


@pytest.mark.parametrize("name", ["by layer and head", "tables"])
def test_mods_narrow_a_window_and_follow_a_soft_cap(tmp_path, name):
    config = LLAMA | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 20, "attn_logit_softcapping": 5.0}
    assert_follows(save_tiny(tmp_path, config), name, {"device": "cpu"})


@pytest.mark.parametrize("setup", [{"device": "cpu"}, on_gpu("bfloat16", dtype=torch.bfloat16)])
def test_without_mods_it_is_exact(llama, setup):
    assert_agrees(llama, setup | {"attention": "flex"}, length=100)


def test_drafts_are_verified_under_the_mods(llama):
    options = {"attention": "flex", "attention_options": {"mask_mod": f"{__name__}:sinks_and_window"}}
    found = []
    for speculate in (None, "suffix"):
        with load(llama.folder, speculate=speculate, **options) as lm:
            for _ in range(2):  # The drafter repeats the first output.
                found.append(lm.complete([tokens(30, seed=1)], max_new_tokens=30, ignore_eos=True)[0].token_ids)
            assert bool(lm.stats.drafted_tokens) == bool(speculate)
    assert found[1:] == found[:-1]


@pytest.mark.parametrize(
    ("device", "only"),
    [
        ("cpu", ["all of them", "chunks of 48", "bidirectional*", "recurrent", "model: Gemma 4"]),
        pytest.param("cpu", "*", marks=pytest.mark.slow),
        pytest.param("cuda", ["all of them", "rotary", "plan refresh, decode", "model: Llama"], marks=pytest.mark.gpu),
    ],
)
def test_check_backend_passes(device, only):
    report = check_backend("flex", device, only=only)
    report.require()
    assert "all of them" in {result.case for result in report.results if result.outcome == "passed"}


def test_every_dense_feature_holds_under_a_score_mod():
    options = {"score_mod": lambda score, b, h, q_idx, kv_idx: score + 0}
    check_backend("flex", "cpu", options=options, only=["all of them", "odd head sizes"]).require()


@needs_interpreter
@pytest.mark.slow
def test_check_backend_passes_on_block_lists(block_lists_on_the_cpu):
    only = [
        "all of them",
        "groups of three heads",
        "plan refresh, decode",
        "pages of 256",
        "chunks of 48",
        "bidirectional*",
    ]
    check_backend("flex", "cpu", only=only).require()


def test_a_pool_stays_within_the_kernels_offsets():
    part = StatePart("keys", (8, 128))
    sizes = (torch.bfloat16, 64, 1 << 17, 1 << 40)
    assert (
        plan_layout([part], *sizes).tokens > 1 << 21 > plan_layout([replace(part, int32_offsets=True)], *sizes).tokens
    )
    with pytest.raises(ModelingError, match="more than this backend can address"):
        plan_layout([replace(part, int32_offsets=True)], *sizes, tokens=1 << 21)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_mod": 3}, r"must be a function of \(b, h, q_idx, kv_idx\)"),
        ({"mask_mod": "nowhere:mask"}, "cannot be imported"),
        ({"mask_mod": lambda q, k: q >= k}, "failed on a trial.*positional"),
        ({"mask_mod": lambda b, h, q, k: k < 4 or q - k < 8}, "in place of and, or and if"),
        ({"mask_mod": lambda b, h, q, k: q - k}, "must return one bool"),
        ({"score_mod": lambda s, b, h, q, k: q > k}, "must return one float"),
        ({"mask_mod": [None] * 3}, "lists 3 layers, but the model has 2"),
        ({"mask_mod": {2: sinks_and_window}}, "names layer 2"),
        ({"mask_mod": {-1: sinks_and_window}}, "layer indices"),
    ],
)
def test_bad_mods_are_refused_at_load(llama, options, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, attention="flex", attention_options=options)


def test_a_recurrent_layer_takes_no_mod(stateful):
    with pytest.raises(ModelingError, match="layer 0, which is not an attention layer"):
        modeling.from_pretrained(
            stateful("qwen3_5_text").folder, attention="flex", attention_options={"mask_mod": {0: by_head}}
        )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_command_line_takes_mods_from_a_file(llama, tmp_path, capsys, device):
    (tmp_path / "idea.py").write_text("import torch\nW = 3\ndef near(b, h, q, k): return torch.abs(q - k) < W\n")
    named = json.dumps({"mask_mod": [f"{tmp_path}/idea.py:near"] * 2})
    command = ["generate", str(llama.folder), "Hello there", "--max-new-tokens=6", "--json", "--dtype=float32"]
    assert (
        main(
            [*command, f"--device={device}", "--max-cache-tokens=256", "--attention=flex", "--attention-options", named]
        )
        == 0
    )
    options = model_with_options(f"path,attention_options={named}")["attention_options"]
    with load(llama.folder, attention="flex", attention_options=options) as lm:
        found = json.loads(capsys.readouterr().out)
        assert str(lm.chat([{"role": "user", "content": "Hello there"}], max_new_tokens=6).token_ids) in str(found)
    assert options["mask_mod"][0] is options["mask_mod"][1]


@needs_triton
def test_a_mod_from_a_file_can_be_compiled(tmp_path):
    from modeling.attention.backends.flex.compiled import make_traceable

    (tmp_path / "idea.py").write_text("import torch\nW = 3\ndef near(q, k): return torch.abs(q - k) < W\n")
    make_traceable(near := defined_in_file(f"{tmp_path}/idea.py:near"))
    compiled = torch.compile(lambda mod, k: mod(4, k), fullgraph=True, backend="eager")
    assert compiled(near, torch.tensor([1, 2])).tolist() == [False, True]


def test_stored_evaluations_tell_mods_apart():
    def key(mask_mod):
        return load_key(LoadOptions(attention="flex", attention_options={"mask_mod": mask_mod}), any_machine=True)

    def listed(limit):
        return [None, lambda b, h, q_idx, kv_idx: kv_idx < limit]

    limits = (3, 3, 4, torch.tensor(3), torch.tensor(4))
    assert len({key(listed(limit)) for limit in limits}) == 4
    named = key(f"{__name__}:by_head")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(globals(), "by_head", sinks_and_window)
        assert key(f"{__name__}:by_head") != named


@pytest.mark.parametrize("family", ["qwen3_5", "gemma3"], ids=["M-RoPE", "bidirectional blocks"])
def test_images(vision, family):
    token_ids, logprobs = vision(family).greedy(CONVERSATIONS[0], NEW)
    options = {"mask_mod": lambda b, h, q_idx, kv_idx: kv_idx >= 0}
    with load(vision(family).folder, attention="flex", attention_options=options) as lm:
        found = lm.chat(CONVERSATIONS[0], max_new_tokens=NEW, ignore_eos=True, logprobs=True)
    assert (found.token_ids, found.logprobs) == (token_ids, pytest.approx(logprobs, abs=1e-4))
