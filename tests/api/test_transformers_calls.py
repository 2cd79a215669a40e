import copy
import json
import shutil

import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, NoRepeatNGramLogitsProcessor, StoppingCriteriaList

from modeling import ModelingError
from tests.support.agreement import assert_close
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import GPT2, save_tiny, tokens


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_on_either_side(side, tmp_path):
    tiny, rows = save_tiny(tmp_path, GPT2), [tokens(9, 0), tokens(4, 1)]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)
    lm, mask = load(tiny.folder), (ids != 0).long()
    out = lm(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100))
    torch.testing.assert_close(out.logits[mask == 1], torch.cat([tiny.logits(row) for row in rows]), atol=1e-4, rtol=0)
    assert out.loss.item() == pytest.approx(
        -torch.cat([tiny.logprobs(row[:1], row[1:]) for row in rows]).mean().item(), abs=1e-4
    )
    generated = lm.generate(ids, attention_mask=mask, max_new_tokens=5)
    assert torch.equal(generated[:, :9], ids) and generated[:, 9:].tolist() == [tiny.greedy(row, 5) for row in rows]


def test_outputs_are_built_without_a_deprecation_warning(llama, monkeypatch):
    lm, ids, warnings = load(llama.folder), torch.tensor([tokens(6, 0)]), []
    monkeypatch.setattr("transformers.utils.generic.logger.warning_once", warnings.append)
    lm(ids)
    for beams in (1, 2):
        lm.generate(ids, max_new_tokens=2, num_beams=beams, return_dict_in_generate=True)
    assert warnings == []


def test_finished_rows_are_filled_with_the_pad_id(llama):
    ids = torch.tensor([tokens(6, 0), tokens(6, 1)])
    options = {"eos_token_id": llama.greedy(tokens(6, 0), 3)[-1], "pad_token_id": 0, "max_new_tokens": 8}
    expected = llama.oracle.generate(ids, attention_mask=torch.ones_like(ids), **options)
    assert expected[0, -1] == 0 and torch.equal(load(llama.folder).generate(ids, **options), expected)


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


IDS = torch.tensor([tokens(7, 0), [0, 0, 0, *tokens(4, 1)], tokens(7, 2)])
MASK = (IDS != 0).long()


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("keep", [0, 2, torch.tensor([5, 3, 5])], ids=["all", "last two", "chosen"])
def test_hidden_states_and_kept_logits(llama, setup, keep):
    options = {"output_hidden_states": True, "logits_to_keep": keep, "position_ids": (MASK.cumsum(1) - 1).clamp(min=0)}
    lm, expected = load(llama.folder, setup, chunk_tokens=5), llama.oracle(IDS, MASK, **options)
    found = lm(input_ids=IDS, attention_mask=MASK, **options)
    assert found.logits.shape == expected.logits.shape
    assert_close(found.logits[:, -3:], expected.logits[:, -3:])
    assert_close(lm(IDS, MASK, logits_to_keep=keep)[0][:, -3:], expected.logits[:, -3:])
    for ours, theirs in zip(found.hidden_states, expected.hidden_states, strict=True):
        assert_close(ours[MASK == 1], theirs[MASK == 1])


def per_row(ids, scores):
    return ids[:, -1] % 5 == 0


def whole_batch(ids, scores):
    return bool(ids[:, 7:].sum() > 1500)


def shift_by_row(ids, scores):
    return torch.stack([row.roll(index + ids.shape[1]) for index, row in enumerate(scores)])


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_generate_equals_transformers(llama, setup):
    lm, first = load(llama.folder, setup, chunk_tokens=6), llama.greedy(tokens(7, 0), 12)
    stop = next(text for text in map(lm.tokenizer.decode, first[2:]) if text.isascii() and text.isprintable())
    for options in [
        {},
        {"max_length": 11},
        {"generation_config": GenerationConfig(max_new_tokens=3, num_beams=1)},
        {"stopping_criteria": StoppingCriteriaList([per_row]), "eos_token_id": first[1]},
        {"stopping_criteria": StoppingCriteriaList([whole_batch]), "use_cache": True},
        {"stop_strings": [stop], "tokenizer": lm.tokenizer},
        {"logits_processor": LogitsProcessorList([shift_by_row]), "max_new_tokens": 4},
        {"min_new_tokens": 5, "eos_token_id": first[1], "max_new_tokens": 7},
        {"bad_words_ids": [first[:2]], "no_repeat_ngram_size": 1, "repetition_penalty": 1.3, "max_new_tokens": 6},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2, "max_new_tokens": 3},
    ]:
        expected = llama.oracle.generate(IDS, attention_mask=MASK, pad_token_id=0, **copy.copy(options))
        assert lm.generate(IDS, attention_mask=MASK, pad_token_id=0, **options).tolist() == expected.tolist(), options
    assert torch.equal(lm.generate(IDS, pad_token_id=0), llama.oracle.generate(IDS, pad_token_id=0))
    assert_idle(lm)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("drafts", [False, True], ids=["plain", "drafts"])
def test_no_eos_comes_before_the_least_length(llama, setup, drafts):
    lm = load(llama.folder, setup, **({"speculate": str(llama.folder), "draft_tokens": 3} if drafts else {}))
    given, ends = {"attention_mask": MASK, "pad_token_id": 0, "max_new_tokens": 10}, llama.greedy(tokens(7, 0), 3)
    for eos in (ends[2:], [*ends, *llama.greedy(tokens(7, 2), 2), 999], ends[1:]):
        early = llama.oracle.generate(IDS, eos_token_id=eos, **given).tolist()
        for least in ({"min_new_tokens": 3}, {"min_new_tokens": 8}, {"min_length": 12}):
            expected = llama.oracle.generate(IDS, eos_token_id=eos, **given, **least).tolist()
            assert lm.generate(IDS, eos_token_id=eos, **given, **least).tolist() == expected != early
        assert lm.generate(IDS, eos_token_id=eos, **given).tolist() == early
    assert lm.generate(IDS[:1], eos_token_id=ends[2], min_new_tokens=2)[0, 7:].tolist() == ends


def test_stop_strings_over_several_tokens(llama, lm):
    given = {"attention_mask": MASK, "pad_token_id": 0, "max_new_tokens": 40, "tokenizer": lm.tokenizer}
    whole = llama.oracle.generate(IDS, **given)
    pairs = lm.tokenizer.batch_decode(whole[:, 6:-1].unfold(1, 2, 1).flatten(0, 1))
    stops = [text for text in pairs if text.isascii() and text.isprintable()]
    assert len(stops) > 3
    for strings in (stops[:1], stops[-1:], stops[1:4], stops[:1]):
        expected = llama.oracle.generate(IDS, stop_strings=strings, **given).tolist()
        assert lm.generate(IDS, stop_strings=strings, **given).tolist() == expected != whole.tolist()


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("truncation", [{"top_p": 0.8}, {"top_k": 0, "min_p": 0.1}, {"top_k": 9, "typical_p": 0.7}])
def test_sampled_scores_are_truncated_as_in_transformers(llama, setup, truncation):
    options = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 1, "suppress_tokens": [5]}
    options |= {"do_sample": True, "temperature": 1.5, "attention_mask": MASK, "pad_token_id": 0, **truncation}
    found, expected = (model.generate(IDS, **options).scores[0] for model in (load(llama.folder, setup), llama.oracle))
    torch.testing.assert_close(found.cpu(), expected, atol=2e-4, rtol=0)


def test_scores_and_logits_of_generate(llama, lm):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "max_new_tokens": 4}
    options |= {"do_sample": True, "temperature": 0.7, "top_p": 0.8, "attention_mask": MASK, "pad_token_id": 0}
    results = []
    for model in (lm, llama.oracle):
        torch.manual_seed(0)
        results.append(model.generate(IDS, **options))
    assert torch.equal(results[0].sequences, results[1].sequences)
    for name in ("scores", "logits"):
        torch.testing.assert_close(*(torch.stack(result[name]) for result in results), atol=2e-4, rtol=0)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_banned_tokens_are_those_of_transformers(llama, setup):
    lm, first = load(llama.folder, setup), llama.greedy(tokens(7, 0), 8)
    ids = torch.cat([IDS[:1], torch.tensor([[5, 6, 7, 5, 6, 8, 5], [9, 9, 9, 9, 9, 9, 9], [1, 2, 3, 4, 1, 2, 3]])])
    shown = {"return_dict_in_generate": True, "output_scores": True, "max_new_tokens": 6, "pad_token_id": 0}
    for options in [
        *({"no_repeat_ngram_size": size} for size in (1, 2, 3, 4, 8)),
        {"min_length": 10, "eos_token_id": [first[1], 3]},
        {"min_new_tokens": 2, "eos_token_id": first[1], "begin_suppress_tokens": first[:1]},
        {"suppress_tokens": first[:3], "repetition_penalty": 1.2},
        {"bad_words_ids": [[4], [3], first[:2], [9, 9, 1], [9, 2], [8, 5, 2], [7] * 9], "eos_token_id": 3},
        {"logits_processor": [NoRepeatNGramLogitsProcessor(2), shift_by_row], "no_repeat_ngram_size": 3},
    ]:
        expected = llama.oracle.generate(ids, attention_mask=torch.ones_like(ids), **shown, **options)
        found = lm.generate(ids, attention_mask=torch.ones_like(ids), **shown, **options)
        assert torch.stack(expected.scores).isinf().any() or options == {"no_repeat_ngram_size": 8}
        torch.testing.assert_close(torch.stack(found.scores).cpu(), torch.stack(expected.scores), atol=2e-4, rtol=0)


def test_a_streamer_gets_the_prompt_and_then_each_token(llama, lm):
    class Streamer(list):
        def put(self, ids):
            self.append(ids.flatten().tolist())

        def end(self):
            self.append("end")

    lm.generate(IDS[:1], streamer=(streamer := Streamer()), max_new_tokens=3)
    assert streamer == [tokens(7, 0), *([token] for token in llama.greedy(tokens(7, 0), 3)), "end"]


def test_generate_follows_the_generation_config(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "copy")
    stored = {"repetition_penalty": 5.0, "max_new_tokens": 30, "num_beams": 4, "cache_implementation": "hybrid"}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    lm = load(folder, torch_dtype="auto", attn_implementation="sdpa", trust_remote_code=True)
    assert torch.equal(lm.generate(IDS[:1]), llama.oracle.generate(IDS[:1], **stored | {"cache_implementation": None}))
    lm.generation_config.num_beams = 1
    expected = llama.oracle.generate(IDS[:1], repetition_penalty=5.0, max_new_tokens=30)
    assert torch.equal(lm.generate(IDS[:1]), expected)
    assert expected[0, 7:].tolist() != lm.complete([tokens(7, 0)], max_new_tokens=30)[0].token_ids


def test_calls_that_change_nothing_pass(llama, lm):
    assert lm.eval().to("cpu").to(torch.float32).to(lm.device, lm.dtype).cpu().float() is lm
    assert (lm.name_or_path, lm.num_parameters()) == (str(llama.folder), llama.oracle.num_parameters())
    assert next(lm.parameters()).device == lm.device


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda lm: lm.half(), "pass dtype=torch.float16 to from_pretrained"),
        (lambda lm: lm.to(torch.bfloat16), "dtype=torch.bfloat16"),
        (lambda lm: lm.cuda(), "device='cuda'"),
        (lambda lm: lm.train(), "cannot train"),
        (lambda lm: lm.resize_token_embeddings(300), "load_adapter"),
        (lambda lm: lm(IDS, past_key_values=lm(IDS, use_cache=True).past_key_values), "score"),
        (lambda lm: lm(IDS, cache=lm(IDS).past_key_values), "score"),
        (lambda lm: lm(IDS).past_key_values.crop(3), "prefix cache"),
        (lambda lm: lm(inputs_embeds=torch.ones(1, 2, 64)), "inputs_embeds"),
        (lambda lm: lm(IDS, output_attentions=True), "output_attentions"),
        (lambda lm: lm(IDS, lables=IDS), "Did you mean 'labels'"),
        (lambda lm: lm(IDS, MASK[:, :5]), r"attention_mask has shape \[3, 5\]"),
        (lambda lm: lm(IDS, labels=torch.full_like(IDS, -100)), "nothing to predict"),
        (lambda lm: lm(IDS[:, :1], labels=IDS[:, :1]), "nothing to predict"),
        (lambda lm: lm(IDS, labels=IDS, logits_to_keep=2), "logits_to_keep"),
        (lambda lm: lm(IDS, position_ids=torch.arange(3, 10)[None]), "position_ids"),
        (lambda lm: lm(IDS[0]), r"shape \[7\]"),
        (lambda lm: lm(IDS.tolist()), "not a list"),
        (lambda lm: lm(IDS[:, :0]), "non-empty"),
        (lambda lm: lm(IDS + 260), "outside the vocabulary of 260"),
        (lambda lm: lm(torch.ones(1, 1025, dtype=torch.long)), "context length of 1024"),
        (lambda lm: lm.generate(IDS, max_new_token=3), "Did you mean 'max_new_tokens'"),
        (lambda lm: lm.generate(IDS, max_new_tokens=0), "at least 1"),
        (lambda lm: lm.generate(IDS, max_new_tokens=2000), "context length of 1024"),
        (lambda lm: lm.generate(IDS, max_length=7), "counts the prompt"),
        (lambda lm: lm.generate(IDS, do_sample=True, temperature=0.0), "temperature"),
        (lambda lm: lm.generate(IDS, num_beams=4, num_beam_groups=2), "num_beam_groups"),
        (lambda lm: lm.generate(IDS, assistant_model=lm), "assistant_model"),
        (lambda lm: lm.generate(IDS, cache_implementation="quantized"), "cache_implementation"),
        (lambda lm: lm.generate(IDS, bad_words_ids="no"), "bad_words_ids"),
        (lambda lm: lm.generate(IDS, suppress_tokens=list(range(260))), "no token to choose"),
    ],
)
def test_what_is_not_implemented_is_refused(lm, call, message):
    with pytest.raises(ModelingError, match=message):
        call(lm)


def test_local_files_only_looks_in_the_cache_that_it_is_given(llama, tmp_path):
    with pytest.raises(ModelingError, match="local_files_only"):
        load("someone/tiny", cache_dir=tmp_path, local_files_only=True)
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(llama.folder, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    lm = load("someone/tiny", cache_dir=tmp_path, local_files_only=True, token=False)
    assert_close(lm(IDS[:1]).logits[0], llama.logits(tokens(7, 0)))
