"""DFlash, DFlash2, DSpark and Gemma 4's assistants give the draft logits of their authors' code."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import modeling
from modeling import ModelingError
from modeling.engine.speculation import speculator
from modeling.engine.speculation.block import share_out
from modeling.engine.speculation.speculator import Speculator
from tests.support import families
from tests.support.agreement import FLOAT32_BOUND
from tests.support.drafts import OPTIONS, assert_same_outputs, recorded_drafts
from tests.support.round_heads import (
    GOLDEN,
    PROMPTS,
    RECORDED,
    WINDOW,
    as_z_lab,
    recorded,
    with_assistant,
    with_config,
    with_glimmer,
)
from tests.support.setups import GPU_FLOAT32, OVERLAPPING, SLOWLY_INTERPRETED, TORCH, assert_idle, load
from tests.support.stateful import CONFIGS, HYBRIDS
from tests.support.tiny import LLAMA, save_tiny, tokens

ROOT = Path(__file__).parents[3]
GPU_EAGER = pytest.param(GPU_FLOAT32.values[0] | {"graphs": False}, id="gpu-eager", marks=pytest.mark.gpu)
SETUPS = [TORCH, OVERLAPPING, GPU_FLOAT32, GPU_EAGER]


def check_drafts(head, setup, prompts=PROMPTS, **options):
    expected = load(head.target.folder).complete(prompts, **OPTIONS)
    lm = load(head.target.folder, setup, speculate=head.speculate, draft_tokens=3, chunk_tokens=16, **options)
    for ids, drafts, logits in recorded_drafts(lm, prompts, expected):
        exact = head.definition.drafts(ids, len(drafts))
        assert drafts == exact["tokens"].tolist()
        if logits is not None:
            torch.testing.assert_close(logits.cpu(), exact["logits"], atol=FLOAT32_BOUND, rtol=0)
    return lm


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("name", RECORDED)
def test_the_drafts_of_speculators_and_deepspec(name, setup):
    lm = check_drafts(recorded(name), setup)
    assert lm.stats.reused_tokens and "a block drafter from" in lm.explain()


@pytest.mark.parametrize("setup", [SLOWLY_INTERPRETED])
def test_a_round_in_cuda_graphs(setup):
    assert check_drafts(recorded("dflash"), setup, PROMPTS[:2])._engine.extension(Speculator).drafter.graphs


@pytest.mark.parametrize("setup", SETUPS)
def test_the_drafts_of_transformers(llama, setup, tmp_path):
    check_drafts(with_glimmer(llama, tmp_path), setup)


def test_muse_glimmers_assistant_scales_its_logits_as_the_model_does(vision, tmp_path):
    target = vision("muse_glimmer")
    head, scale = with_glimmer(target, tmp_path, taps=(0,)), target.oracle.config.text_config.output_multiplier
    head.definition.finish = lambda logits: 4 * (logits * scale / 4).tanh()
    check_drafts(head, TORCH.values[0])


@pytest.mark.parametrize(
    ("nested", "changes", "definition"),
    [
        ({}, {}, {}),
        ({"target_layer_ids": None}, {}, {}),
        ({"sample_from_anchor": True}, {}, {"first_row": 0}),
        ({}, {"architectures": ["DSparkDraftModel"]}, {"first_row": 0}),
        ({"causal": True}, {}, {"sees": lambda q, k: k <= q}),
        ({}, {"layer_types": ["sliding_attention"] * 2}, {"sees": lambda q, k: (k <= q) & (k > q - WINDOW)}),
        ({}, {"layer_types": ["sliding_attention"] * 2, "is_causal": False}, {"sees": lambda q, k: k > q - WINDOW}),
        ({"use_swa": True, "swa_window_size": 7}, {}, {"sees": lambda q, k: k > q - 7}),
        (
            {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0},
            {},
            {"embedding_scale": 3.0, "finish": lambda logits: 2 * (logits * 0.5 / 2).tanh()},
        ),
    ],
)
@pytest.mark.parametrize("setup", [TORCH, GPU_EAGER])
def test_the_variants_of_z_labs_format(nested, changes, definition, setup, tmp_path):
    target = save_tiny(tmp_path / "target", LLAMA | {"num_hidden_layers": 6})
    head = as_z_lab(with_glimmer(target, tmp_path / "head", taps=(1, 3)), nested, **changes)
    vars(head.definition).update(definition)
    check_drafts(head, setup, [tokens(9, 0), tokens(70, 1)])


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
def test_the_drafts_of_gemma_4s_assistants(family, setup, tmp_path):
    lm = check_drafts(with_assistant(family, tmp_path), setup)
    assert "a Gemma 4 assistant from" in lm.explain() and "cache shared with the model" in lm.explain()


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize(
    "family", ["gemma3_text", "gemma4_text", "deepseek_v3", "deepseek_v32", "qwen3_5_text", "nemotron_h", "lfm2"]
)
def test_output_stays_the_same_on_every_kind_of_state(stateful, family, setup, tmp_path):
    """At this temperature the shared noise makes some drafts right and others wrong. The pool is too small for all."""
    if family == "gemma4_text":
        target, speculate, _ = with_assistant(family, tmp_path)
    else:
        target = stateful(family) if family in CONFIGS | HYBRIDS else families.make(family, tmp_path / "target")
        speculate = as_z_lab(with_glimmer(target, tmp_path / "head")).speculate
    options = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": True, "temperature": 6.0, "seed": [1, 2, 3]}
    lm = load(target.folder, setup, speculate=speculate, draft_tokens=3, max_cache_tokens=52)
    assert_same_outputs(lm.complete(PROMPTS, **options), load(target.folder).complete(PROMPTS, **options), 1e-3)
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens and lm.stats.preemptions
    assert_idle(lm)


@pytest.mark.parametrize("setup", [TORCH, OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("name", ["glimmer", "deepspec_qwen3", "assistant"])
def test_every_draft_of_a_round_has_the_noise_of_its_position(name, setup, llama, tmp_path):
    """At a huge temperature the noise alone decides."""
    heads = {
        "glimmer": lambda: with_glimmer(llama, tmp_path),
        "assistant": lambda: with_assistant("gemma4_unified_text", tmp_path),
    }
    target, speculate, _ = heads[name]() if name in heads else recorded(name)
    lm = load(target.folder, setup, speculate=speculate, draft_tokens=3)
    lm.complete(PROMPTS, max_new_tokens=[13, 21, 17], ignore_eos=True, temperature=1e6, seed=[1, 2, 3])
    assert lm.stats.accepted_tokens == lm.stats.drafted_tokens == 3 * (3 + 5 + 4)


def test_the_likeliest_drafts_share_the_budget():
    confidence = np.array([[0.9, 0.9, 0.9], [0.5, 1.0, 1.0], [0.1, 1.0, 1.0], [1.0, 1.0, 1.0]])
    limits = np.array([3, 3, 3, 1])
    assert [share_out(confidence, limits, budget).tolist() for budget in (3, 6, 12)] == [
        [2, 0, 0, 1],
        [3, 2, 0, 1],
        [3, 3, 3, 1],
    ]


@pytest.mark.parametrize("setup", [TORCH, OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("name", ["dspark_gated", "dspark_rnn", "deepspec_qwen3", "deepspec_gemma4"])
def test_confidence_decides_whose_drafts_are_verified(name, setup, monkeypatch):
    head, steps = recorded(name), []
    monkeypatch.setattr(speculator.DraftPolicy, "choose", lambda self, requests: 2)
    lm = load(head.target.folder, setup, speculate=head.speculate)
    chooser = lm._engine.extension(Speculator)
    choose, chooser.overlaps, chooser.drafter.max_drafts = chooser._choose_drafts, False, 3

    def record(running, rows, limits, pending):
        drafts = choose(running, rows, limits, pending)
        if len(rows) == 3 and limits.min() >= 3:
            exact = [head.definition.drafts(running.tokens(row).tolist(), 3)["confidence"] for row in rows]
            steps.append((drafts.counts, chooser.drafter.confidence(rows.tolist(), 3), torch.stack(exact)))
        return drafts

    chooser._choose_drafts = record
    assert_same_outputs(lm.complete(PROMPTS, **OPTIONS), load(head.target.folder).complete(PROMPTS, **OPTIONS))
    assert len(steps) > 2
    for counts, confidence, exact in steps:
        np.testing.assert_allclose(confidence, exact, atol=FLOAT32_BOUND)
        assert counts.tolist() == share_out(exact.numpy(), np.full(3, 3), 6).tolist()
    assert any(np.ptp(counts) for counts, _, _ in steps)


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
def test_uneven_drafts_in_overlapped_steps_of_a_large_batch(setup, monkeypatch):
    target, speculate, _ = recorded("deepspec_qwen3")
    monkeypatch.setattr(speculator.DraftPolicy, "choose", lambda self, requests: 2)
    prompts = [tokens(3 + seed, seed, 64) for seed in range(24)]
    options = {"max_new_tokens": 20, "ignore_eos": True, "logprobs": True, "temperature": 4.0, "seed": [*range(24)]}
    lm = load(target.folder, setup, speculate=speculate)
    assert_same_outputs(lm.complete(prompts, **options), load(target.folder).complete(prompts, **options))
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens
    assert_idle(lm)


@pytest.mark.slow
def test_a_drafter_trained_in_speculators_has_the_same_acceptance_here(tmp_path):
    target = save_tiny(tmp_path / "target", LLAMA | {"model_type": "qwen3", "num_hidden_layers": 4, "head_dim": 16})
    prompts, new = [tokens(6, seed) for seed in range(6)], 42
    outputs = load(target.folder).complete(prompts, max_new_tokens=new + 16, ignore_eos=True)
    sequences = [prompt + output.token_ids for prompt, output in zip(prompts, outputs, strict=True)]
    (tmp_path / "data.json").write_text(json.dumps(sequences))
    environment = os.environ | {"PYTHONPATH": str(ROOT / ".venv-speculators"), "TORCHDYNAMO_DISABLE": "1"}
    script = [sys.executable, "-P", ROOT / "tests" / "support" / "train_dflash.py"]
    subprocess.run([*script, target.folder, tmp_path / "data.json", tmp_path / "head"], env=environment, check=True)

    rounds = []
    for accepted in json.loads((tmp_path / "head" / "accepted.json").read_text()):
        anchor, last = 6, 5 + new
        while anchor < last - 1:
            rounds.append(min(accepted[anchor], last - anchor - 1))
            anchor += rounds[-1] + 1
    lm = load(target.folder, speculate=tmp_path / "head", draft_tokens=7)
    lm.complete(prompts, max_new_tokens=new, ignore_eos=True)
    assert (lm.stats.verifications, lm.stats.accepted_tokens) == (len(rounds), sum(rounds))
    assert lm.stats.tokens_per_verification > 3 and lm.stats.accepted_tokens < lm.stats.drafted_tokens


def test_sleep_and_random_weights():
    target = json.loads((GOLDEN / "target_qwen3" / "config.json").read_text())
    lm = modeling.from_config(target, device="cpu", speculate=GOLDEN / "dspark_rnn", draft_tokens=4)
    options = {"max_new_tokens": 11, "ignore_eos": True, "temperature": 1e6, "seed": 0}
    before = lm.complete([[5, 6]], **options)
    lm.sleep()
    lm.wake()
    assert lm.complete([[5, 6]], **options) == before and lm.stats.tokens_per_verification == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_layer_ids": [1, 2, 9]}, r"layers \[2, 3, 10\], but the model has 4"),
        ({"target_layer_ids": [1, 2]}, r"fc.weight has shape \[32, 96\]"),
        ({"num_target_layers": 36}, "a model of 36 layers"),
        ({"vocab_size": 70}, "a vocabulary of 70"),
        ({"mask_token_id": None}, "mask_token_id must be an integer"),
        ({"mask_token_id": 64}, "mask_token_id lies outside"),
        ({"markov_head_type": "lstm"}, "markov_head_type='lstm' is not implemented"),
        ({"dflash_config": {"attention_sink_bias": True}}, "attention_sink_bias=True is not implemented"),
        ({"dflash_config": {"sample_from_anchor": True}, "sample_from_anchor": False}, "given twice"),
        ({"dflash_config": [1]}, "must be objects"),
        ({"architectures": ["DominoDraftModel"]}, "of the kind"),
        ({"layer_types": ["sliding_attention"] * 2}, "sliding_window must be an integer"),
        ({"block_size": 2}, "draft_tokens is 3, but .* at most 2"),
        ({"model_type": "gemma4_assistant"}, "for a native Gemma 4 model"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(changes, message, tmp_path):
    head = recorded("deepspec_qwen3")
    head = with_config(head, tmp_path / "head", families.read(head.speculate)[0] | changes)
    with pytest.raises(ModelingError, match=message):
        load(head.target.folder, speculate=head.speculate, draft_tokens=3)
