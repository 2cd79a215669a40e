"""Beam search against transformers'."""

import pytest
import torch
import transformers

from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import tokens

IDS = torch.tensor([tokens(9, 0), [0, 0, 0, *tokens(6, 1)]])
BATCH = {"attention_mask": (IDS != 0).long(), "pad_token_id": 0, "max_new_tokens": 10, "num_beams": 3}
FULL = {"return_dict_in_generate": True, "output_scores": True}
FREQUENT_ENDS = {"eos_token_id": list(range(10, 60))}


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize(
    "options",
    [
        {},
        FREQUENT_ENDS | {"num_return_sequences": 3},
        FREQUENT_ENDS | {"num_return_sequences": 2, "early_stopping": True, "length_penalty": 2.0},
        FREQUENT_ENDS | {"early_stopping": "never", "length_penalty": 0.5, "min_new_tokens": 3},
        {"no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "renormalize_logits": True},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 5 == 0], "num_return_sequences": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: range(20 + 50 * row, 40 + 50 * row)},
    ],
)
def test_it_equals_transformers(llama, setup, options):
    lm = load(llama.folder, setup)
    expected, found = (model.generate(IDS, **BATCH, **FULL, **options) for model in (llama.oracle, lm))
    assert found.sequences.tolist() == expected.sequences.tolist()
    assert found.beam_indices.tolist() == expected.beam_indices.tolist()
    torch.testing.assert_close(found.sequences_scores.cpu(), expected.sequences_scores, atol=1e-4, rtol=1e-4)
    ours, theirs = (
        model.compute_transition_scores(out.sequences, out.scores, out.beam_indices).cpu()
        for model, out in ((lm, found), (llama.oracle, expected))
    )
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert_idle(lm)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
def test_more_beams_than_a_short_prefill_has_requests(llama, setup):
    lm, options = load(llama.folder, setup), BATCH | {"num_beams": 19, "num_return_sequences": 3, "max_new_tokens": 5}
    assert lm.generate(IDS, **options).tolist() == llama.oracle.generate(IDS, **options).tolist()


@pytest.mark.skipif(transformers.__version__.startswith("5.17."), reason="it does not rank the beams that it draws")
def test_sampled_beams_have_transformers_draws(llama):
    results = []
    for model in (llama.oracle, load(llama.folder)):
        torch.manual_seed(0)
        results.append(model.generate(IDS, **BATCH, do_sample=True, top_p=0.95, num_return_sequences=2).tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_beams_share_their_prefixes(family, prefix_cache, llama, stateful):
    tiny, ids = llama if family == "llama" else stateful(family), torch.tensor([tokens(100, 0)])
    lm, options = load(tiny.folder, prefix_cache=prefix_cache), {"num_beams": 3, "max_new_tokens": 8}
    assert lm.generate(ids, **options).tolist() == tiny.oracle.generate(ids, **options).tolist()
    assert lm.stats.computed_tokens <= 100 + 3 * 8 + (
        2 if family == "llama" else 16
    )  # A recurrent state is kept only at a page's end.


def test_with_an_image(vision):
    from tests.support.vision import CONVERSATIONS

    tiny = vision("llava")
    lm = load(tiny.folder)
    form = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = {**lm.processor.apply_chat_template(CONVERSATIONS[2], **form), "num_beams": 2, "max_new_tokens": 5}
    assert "pixel_values" in inputs and lm.generate(**inputs).tolist() == tiny.oracle.generate(**inputs).tolist()
