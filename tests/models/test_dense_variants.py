"""Gemma 4 and Llama 4: KV that layers share, and chunked attention."""

import pytest
import torch
from transformers import AutoModelForImageTextToText

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.fallback.tiny_configs import tiny_config
from tests.support.agreement import assert_agrees, assert_close
from tests.support.any_type import save_any
from tests.support.families import VARIANTS, make, read, write
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, TORCH, load
from tests.support.tiny import save_tiny, tokens


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32, GPU_BFLOAT16])
@pytest.mark.parametrize("name", VARIANTS)
def test_family_agrees_with_transformers(name, setup, tmp_path):
    every_expert = {key: 4 for key in ("top_k_experts", "num_experts_per_tok") if key in VARIANTS[name]}
    half = setup.get("dtype") == torch.bfloat16
    # Gemma 4 does not scale its scores, so a few tokens carry most of the 16-bit error. Many steps even that out.
    assert_agrees(save_tiny(tmp_path, VARIANTS[name] | (every_expert if half else {})), setup, steps=48 if half else 12)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
@pytest.mark.parametrize("name", ["gemma4_unified_text", "llama4_text"])
def test_kernels_and_graphs_in_the_interpreter(name, setup, tmp_path):
    tiny, prompts = make(name, tmp_path), [tokens(10, 1), tokens(6, 2)]
    with load(tiny.folder, setup, chunk_tokens=13) as lm:
        outputs = lm.complete(prompts, max_new_tokens=4, ignore_eos=True, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids), bound=2e-4)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified", "llama4"])
def test_the_text_part_of_a_multimodal_checkpoint(name, tmp_path):
    tiny, ids = save_any(tmp_path, tiny_config(name), AutoModelForImageTextToText), tokens(30, 1)
    assert_close(load(tmp_path, implementation="native")(torch.tensor([ids])).logits[0], tiny.logits(ids))


def test_shared_kv_is_stored_once_and_its_spare_weights_are_dropped(tmp_path):
    tiny, ids = make("gemma4_text", tmp_path), tokens(12, 1)
    config, weights = read(tiny.folder)
    spare = {
        name.replace("layers.1.", "layers.3."): w for name, w in weights.items() if "layers.1.self_attn.k_" in name
    }
    lm = load(write(tmp_path / "published", config, weights | spare))
    assert [part.shape for part in lm._engine.layout.parts] == [(2, 16), (2, 16), (2, 32), (2, 32)]
    assert_close(lm(torch.tensor([ids])).logits[0], tiny.logits(ids))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_a_prefill_that_generates_runs_the_shared_layers_on_last_tokens_only(setup, tmp_path):
    tiny, prompts, seen = make("gemma4_text", tmp_path), [tokens(20, 1), tokens(7, 2)], []
    lm = load(tiny.folder, setup, graphs=False)
    lm.model.layers[2].register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    outputs = lm.complete(prompts, max_new_tokens=1, logprobs=True)
    for prompt, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(prompt, output.token_ids))
    lm(torch.tensor([tokens(9, 3)]))
    assert seen == [2, 9]
    assert main(["verify", str(tiny.folder), "--device", "cpu"]) == 0


@pytest.mark.parametrize("name", ["gemma4_text", "llama4_text"])
def test_deterministic_results_do_not_depend_on_chunking(name, tmp_path):
    folder, ids = make(name, tmp_path).folder, torch.tensor([tokens(20, 1)])
    whole, cut = (load(folder, deterministic=True, chunk_tokens=size)(ids).logits for size in (64, 7))
    assert torch.equal(whole, cut)


@pytest.mark.parametrize(
    ("name", "changes", "options", "message"),
    [
        ("gemma4_text", {"num_kv_shared_layers": 3}, {}, "leaves no full_attention layer"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, {}, "not implemented"),
        ("gemma4_text", {}, {"attention": "flat_paged"}, "no shared_kv layers"),
        ("llama4_text", {}, {"attention": "flat_paged"}, "no chunked layers"),
    ],
)
def test_refusals(name, changes, options, message):
    with pytest.raises(ModelingError, match=message):
        modeling.from_config(VARIANTS[name] | changes, device="cpu", **options)
