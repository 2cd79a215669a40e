"""Steps that verify drafts give the output of plain decoding, and leave only accepted tokens in the cache."""

import functools

import pytest
import torch

from modeling import ModelingError
from modeling.attention.backends.by_kind import ByKind
from tests.support import families
from tests.support.adapters import save_adapter
from tests.support.drafts import assert_same_outputs, speculating, with_script
from tests.support.setups import GPU_FLOAT32, INTERPRETED, OVERLAPPING, QUEUED, SLOWLY_INTERPRETED, assert_idle, load
from tests.support.stateful import CONFIGS, HYBRIDS, ONE_OF_EACH_HYBRID, save_stateful
from tests.support.tiny import save_tokenizer, tokens

GREEDY = {"max_new_tokens": 24, "ignore_eos": True, "logprobs": True}
# The length of a shared prefix, and a pool in which the requests do not all reach their end. V4 has pages of 256.
SIZES = {
    "llama": (20, 90),
    "gemma3_text": (20, 90),
    "deepseek_v3": (20, 90),
    "deepseek_v32": (20, 90),
    "qwen3_next": (20, 90),
    "qwen4_exp_text": (20, 90),
    "glm5_next": (20, 90),
    "olmo_hybrid": (20, 90),
    "deepseek_v4": (492, 1280),
}


def for_family(family, setup):
    return pytest.param(family, *setup.values, id=f"{family}-{setup.id}", marks=setup.marks)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def save(family):
        place = tmp_path_factory.mktemp(family)
        return (save_stateful(place, family) if family in CONFIGS | HYBRIDS else families.make(family, place)).folder

    return save


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("family", SIZES)
def test_right_and_wrong_drafts_under_preemption_and_prefix_hits(folder, family, setup):
    shared, pool = SIZES[family]
    prompts = [tokens(shared, 0) + tokens(3 + seed, seed) for seed in (1, 2, 3, 4)]
    plain = load(folder(family), setup, prefix_cache=False, max_cache_tokens=4096)
    expected = plain.complete(prompts, **GREEDY)
    lm = with_script(speculating(folder(family), setup, max_cache_tokens=pool), prompts, expected)
    assert_same_outputs(lm.complete(prompts, **GREEDY), expected)
    stats = lm.stats
    assert stats.preemptions and stats.reused_tokens and 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.generated_tokens == 4 * 24
    assert_idle(lm)

    # What the drafts have left in the prefix cache serves the next turn. Paged state resumes from a prompt's last page.
    with_script(lm)
    turn = [prompts[-1] + expected[-1].token_ids + tokens(4, 9)]
    assert_same_outputs(lm.complete(turn, **GREEDY), plain.complete(turn, **GREEDY))
    paged = {"deepseek_v4": 256, "glm5_next": 20, "qwen4_exp_text": 20}
    assert lm.stats.reused_tokens - stats.reused_tokens >= paged.get(family, shared + 20)
    assert_idle(lm)


@pytest.mark.parametrize(
    ("family", "setup"),
    [
        *(
            for_family(family, SLOWLY_INTERPRETED)
            for family in ("qwen3_5_text", "qwen4_exp_text", "mamba2", "deepseek_v3")
        ),
        *(
            for_family(f, GPU_FLOAT32)
            for f in ("qwen3_next", "qwen4_exp_text", *ONE_OF_EACH_HYBRID, "deepseek_v3", "deepseek_v32")
        ),
    ],
)
def test_overlapped_verification_in_cuda_graphs(folder, family, setup):
    prompts, options = [tokens(7, 1)], GREEDY | {"max_new_tokens": 9}
    expected = load(folder(family)).complete(prompts, **options)
    lm = with_script(speculating(folder(family), setup, draft_tokens=2), prompts, expected, 5, 5, wrong=0.3)
    assert_same_outputs(lm.complete(prompts, **options), expected)
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens and "are overlapped" in lm.explain()
    assert any(key.width > 1 for key in lm._engine.runner.graphs) and not lm._engine.runner.rollback.graphs


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED, GPU_FLOAT32])
def test_rollback_in_cuda_graphs_for_a_backend_that_commits_at_once(folder, setup, monkeypatch):
    monkeypatch.setattr(ByKind, "commits_later", lambda *_: False)
    family, prompts, options = "lfm2", [tokens(7, 1)], GREEDY | {"max_new_tokens": 9}
    expected = load(folder(family)).complete(prompts, **options)
    lm = with_script(speculating(folder(family), setup), prompts, expected, most=2, wrong=0.5, least=2)
    assert_same_outputs(lm.complete(prompts, **options), expected)
    assert lm._engine.runner.rollback.graphs


@pytest.mark.parametrize("setup", [SLOWLY_INTERPRETED, GPU_FLOAT32])
@pytest.mark.parametrize("length", [2, 4])
def test_state_that_has_run_past_an_eos_is_not_cached(folder, setup, length):
    """The EOS is an accepted draft, or the last token of a step after which another is queued already."""
    plain, prompt = load(folder("lfm2")), tokens(7, 1)
    [whole] = plain.complete([prompt], **GREEDY)
    lm = with_script(speculating(folder("lfm2"), setup, draft_tokens=2), [prompt], [whole], 5, 5, wrong=0)
    [output] = lm.complete([prompt], max_new_tokens=24, stop_token_ids=[whole.token_ids[length - 1]])
    assert output.token_ids == whole.token_ids[:length]
    turn, options = [prompt + output.token_ids + [5]], GREEDY | {"max_new_tokens": 1}
    assert_same_outputs(with_script(lm).complete(turn, **options), plain.complete(turn, **options))


@pytest.mark.parametrize("setup", [SLOWLY_INTERPRETED, GPU_FLOAT32])
def test_recurrent_state_under_a_constraint(setup, tmp_path):
    """Such a step samples outside its CUDA graph. Three requests are padded to four."""
    save_tokenizer(save_stateful(tmp_path, "lfm2", vocab_size=260).folder)
    prompts, options = [tokens(3, seed) for seed in range(3)], {"regex": "[a-z]{8}", "logprobs": True}
    expected = load(tmp_path).complete(prompts, **options)
    lm = with_script(speculating(tmp_path, setup, draft_tokens=2), prompts, expected, 5, 5)
    assert_same_outputs(lm.complete(prompts, **options), expected)
    assert 0 < lm.stats.accepted_tokens < lm.stats.drafted_tokens


@pytest.mark.parametrize("setup", [QUEUED, OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.9, "top_p": 0.9, "seed": [1, 2, 3]},
        {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": -3.0},
        {"adapter": ["default", None, "default"]},
    ],
    ids=["sampled", "penalties", "adapters"],
)
def test_options(llama, setup, options, tmp_path):
    lm, prompts = speculating(llama.folder, setup), [tokens(5 + seed, seed) for seed in range(3)]
    if "adapter" in options:
        lm.load_adapter(save_adapter(llama.folder, tmp_path, target_modules=["k_proj", "lm_head"]).folder)
    expected = lm.complete(prompts, **GREEDY, **options)
    assert_same_outputs(with_script(lm, prompts, expected).complete(prompts, **GREEDY, **options), expected)
    assert lm.stats.accepted_tokens > 15


@pytest.mark.parametrize("family", ["llama", "qwen3_next"])
def test_an_end_among_accepted_drafts_cuts_the_output_and_the_state(folder, family):
    plain, prompts = load(folder(family)), [tokens(12, 1)]
    (whole,) = plain.complete(prompts, **GREEDY)
    end = next(i for i in range(3, 9) if whole.token_ids[i] not in whole.token_ids[:i])
    lm = with_script(speculating(folder(family)), prompts, [whole], least=12, most=12, wrong=0)
    (cut,) = lm.complete(prompts, stop_token_ids=[whole.token_ids[end]], **GREEDY)
    assert (cut.token_ids, cut.finish_reason, lm.stats.steps) == (whole.token_ids[: end + 1], "eos", 2)
    with_script(lm)
    turn = [prompts[0] + cut.token_ids + [7]]
    assert_same_outputs(lm.complete(turn, **GREEDY), plain.complete(turn, **GREEDY))
    assert lm.stats.reused_tokens == 12 + end


def test_a_stop_string_among_accepted_drafts(llama):
    lm, prompts = speculating(llama.folder), [tokens(7, 0)]
    (whole,) = lm.complete(prompts, **GREEDY)
    stop = next(character for character in whole.text[3:] if character.isascii() and character.isprintable())
    expected = lm.complete(prompts, stop=stop, **GREEDY)
    with_script(lm, prompts, [whole], least=16, most=16, wrong=0)
    assert expected[0].finish_reason == "stop"
    assert_same_outputs(lm.complete(prompts, stop=stop, **GREEDY), expected)
    assert "".join(lm.stream(prompts[0], stop=stop, ignore_eos=True)) == expected[0].text


@pytest.mark.parametrize("setup", [OVERLAPPING, GPU_FLOAT32])
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_a_verification_is_queued_before_the_last_one_is_read(folder, family, setup, monkeypatch):
    """Requests end by EOS and by length while the next step is in flight, and a seed still gives the same tokens."""
    prompts, options = [tokens(9 + seed, seed) for seed in range(3)], {"temperature": 3.0, "seed": 0, "logprobs": True}
    plain = load(folder(family), setup)
    whole = plain.complete(prompts, max_new_tokens=60, ignore_eos=True, **options)
    options |= {"max_new_tokens": [60, 41, 60], "stop_token_ids": [whole[0].token_ids[25]], "ignore_eos": True}
    expected = plain.complete(prompts, **options)
    lm = with_script(speculating(folder(family), setup, 3), prompts, whole, least=15, most=16, wrong=0.15)
    plans, commit = [], lm._engine.scheduler.commit
    monkeypatch.setattr(lm._engine.scheduler, "commit", lambda plan, output: (plans.append(plan), commit(plan, output)))
    assert_same_outputs(lm.complete(prompts, **options), expected)
    assert sum(plan.ahead for plan in plans) >= 4 and lm.stats.accepted_tokens > 20
    assert_idle(lm)
    turn = [prompt + out.token_ids + [7] for prompt, out in zip(prompts, expected, strict=True)]
    with_script(lm)
    assert_same_outputs(lm.complete(turn, **GREEDY), load(folder(family), setup).complete(turn, **GREEDY))


def roll(ids, scores):
    return torch.stack([row.roll(index + ids.shape[1]) for index, row in enumerate(scores)])


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize(("family", "prefix_cache"), [("deepseek_v4", True), ("llama", False)])
def test_a_logits_processor_costs_one_forward_token_for_each_new_one(folder, family, prefix_cache, setup):
    lm, ids = load(folder(family), setup, prefix_cache=prefix_cache), torch.tensor([tokens(40, 0)])
    options = {"max_new_tokens": 16, "eos_token_id": 127}
    found = lm.generate(ids, logits_processor=[lambda _, scores: scores], **options)
    assert (found.shape[1], lm.stats.computed_tokens, lm.stats.requests) == (56, 55, 1)
    assert torch.equal(found, lm.generate(ids, **options))


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
def test_logits_processors_see_the_whole_batch_even_if_the_pool_holds_one_row(llama, setup):
    ids = torch.tensor([tokens(20, seed) for seed in range(4)])
    options = {"max_new_tokens": 6, "logits_processor": [roll], "pad_token_id": 0}
    options["eos_token_id"] = int(llama.oracle.generate(ids, **options)[1, 22])
    options |= {"return_dict_in_generate": True, "output_scores": True}
    lm, expected = load(llama.folder, setup, max_cache_tokens=45), llama.oracle.generate(ids, **options)
    found = lm.generate(ids, **options)
    assert torch.equal(found.sequences, expected.sequences) and lm.stats.preemptions
    torch.testing.assert_close(torch.stack(found.scores).cpu(), torch.stack(expected.scores), atol=2e-4, rtol=0)
    assert_idle(lm)


def test_a_logits_processor_may_call_the_model_and_may_fail(llama):
    lm, ids = load(llama.folder, max_cache_tokens=30), torch.tensor([tokens(20, 0)])

    def guided(model):
        return lambda so_far, scores: 2 * scores - model(so_far[:, 5:]).logits[:, -1]

    found, expected = (m.generate(ids, logits_processor=[guided(m)], max_new_tokens=5) for m in (lm, llama.oracle))
    assert torch.equal(found, expected)
    with pytest.raises(ZeroDivisionError):
        lm.generate(ids, logits_processor=[lambda *_: 1 / 0], max_new_tokens=5)
    assert_idle(lm)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
def test_a_flush_between_the_logits_and_their_tokens_changes_no_column(llama, setup):
    lm, ids, columns = load(llama.folder, setup), torch.tensor([tokens(9, seed) for seed in range(3)]), []

    def flushing(so_far, scores):
        columns.append(so_far.shape[1])
        if len(columns) % 2:
            lm.flush_cache()
        return roll(so_far, scores)

    options = {"max_new_tokens": 6, "pad_token_id": 0, "eos_token_id": 127}
    expected = llama.oracle.generate(ids, logits_processor=[roll], **options)
    assert torch.equal(lm.generate(ids, logits_processor=[flushing], **options), expected)
    assert columns == list(range(9, 15))
    assert_idle(lm)


def test_generate_with_a_logits_processor_runs_until_the_pool_is_full(llama):
    lm, ids = load(llama.folder, max_cache_tokens=24), torch.tensor([tokens(20, 0)])
    early = {"eos_token_id": llama.greedy(tokens(20, 0), 5)[-1], "max_new_tokens": 100, "suppress_tokens": [0]}
    assert torch.equal(lm.generate(ids, **early), llama.oracle.generate(ids, **early))
    with pytest.raises(ModelingError, match="does not fit in the cache of 24"):
        lm.generate(ids, **early | {"eos_token_id": 0})
    assert_idle(lm)


def test_scores_beyond_float32(llama):
    ids, options = torch.tensor([tokens(6, 0)]), {"max_new_tokens": 4}
    found = load(llama.folder).generate(ids, logits_processor=[lambda _, scores: scores.double() * 1e300], **options)
    assert torch.equal(found, llama.oracle.generate(ids, **options))
