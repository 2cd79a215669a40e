"""KV eviction, against kvpress's recorded values and against transformers on a cache that is cut by hand."""

import json
import random
from contextlib import closing
from functools import cache, partial

import numpy as np
import pytest
import torch
from transformers import DynamicCache

import modeling
from modeling import ModelingError
from modeling.attention import ForwardBatch, attach_state, state_parts
from modeling.attention.backends.eviction import backend as eviction
from modeling.attention.backends.eviction.policies import policies
from modeling.attention.layer import stateful_layers
from modeling.cache.layout import Layout
from modeling.engine.request import Job, Request
from modeling.testing import check_backend
from tests.support import kvpress_values as kvpress
from tests.support.agreement import assert_agrees
from tests.support.families import make
from tests.support.setups import assert_idle, load, needs_interpreter, on_gpu
from tests.support.tiny import GPT2, LLAMA, save_tiny, tokens
from tests.support.vision import CONVERSATIONS

POLICIES = ("streaming", "snapkv", "tova", "knorm", "keydiff")
RECORDED = json.loads(kvpress.FILE.read_text())
QUEUED = pytest.param({"device": "queued_cpu"}, id="queued")
GPU = on_gpu("float32", dtype=torch.float32)
WINDOWED = LLAMA | {"model_type": "gemma2", "head_dim": 16, "sliding_window": 100, "attn_logit_softcapping": 5.0}


def evicting(folder, policy, budget, setup=None, kernels="auto", **options):
    backend = {"policy": policy, "budget": budget, "kernels": kernels}
    return load(folder, setup, attention="eviction", attention_options=backend, **options)


def generated(lm, prompts, count):
    outputs = lm.complete(prompts, max_new_tokens=count, ignore_eos=True, logprobs=True, temperature=1.0, seed=0)
    return [(out.token_ids, out.logprobs) for out in outputs]


def assert_same(found, expected):
    assert found == [(ids, pytest.approx(logprobs, abs=2e-4)) for ids, logprobs in expected]


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    configs = kvpress.CONFIGS | {"windowed": WINDOWED, "gpt2": GPT2 | {"n_positions": 512}}
    return cache(lambda family: save_tiny(tmp_path_factory.mktemp(family), configs[family]))


def kept_after_prefill(lm, prompt):
    """By layer and KV head, the positions that the cache holds."""
    engine = lm._engine
    with closing(engine.steps(Job([Request(np.array(prompt, np.int32), 8)]))) as steps:
        next(steps)
        table, (row,) = engine.scheduler.cache.table, engine.scheduler.running.requests
        pages = torch.from_numpy(table.pages_of(row, table.evicted[row], len(prompt))).long()
        return [layer.state["positions"].cpu()[pages, 0, :, 0].T.tolist() for layer in stateful_layers(engine.model)]


def assert_as_kvpress(lm, recorded):
    expected = [[list(map(int, head.split())) for head in layer] for layer in recorded["kept"]]
    assert kept_after_prefill(lm, kvpress.PROMPT) == expected
    (score,) = lm.score([(kvpress.PROMPT, kvpress.CONTINUATION)])
    assert score.token_logprobs == pytest.approx(recorded["logprobs"], abs=2e-4)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("family", kvpress.CONFIGS)
@pytest.mark.parametrize("setup", [pytest.param({}, id="cpu"), GPU])
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_a_prefill_keeps_what_kvpress_keeps(tiny, family, policy, setup, kernels):
    with evicting(tiny(family).folder, policy, kvpress.BUDGET, setup, kernels) as lm:
        assert_as_kvpress(lm, RECORDED[f"{family}, {policy}"])


@torch.no_grad()
def cut_by_hand(tiny, policy, budget, ids, points):
    """The log-probabilities of `ids[1:]` from transformers, whose cache is cut to `budget` at each of `points`."""
    past, logits, held = DynamicCache(), [], {}
    function, window = policies[policy], {"snapkv": 64, "tova": 1}.get(policy)
    for start, end in zip([0, *points], [*points, len(ids)], strict=True):
        new = torch.arange(start, end)
        out = tiny.oracle(
            torch.tensor([ids[start:end]]), past_key_values=past, position_ids=new[None], output_attentions=True
        )
        logits.append(out.logits[0])
        for index, layer in enumerate(past.layers if end < len(ids) else ()):
            heads = layer.keys.shape[1]
            positions = torch.cat([held.get(index, new[:0].expand(1, heads, 0)), new.expand(1, heads, -1)], 2)
            if window:
                scores = function(out.attentions[index][:, :, -window:].unflatten(1, (heads, -1)))
            else:
                scores = function(positions if policy == "streaming" else layer.keys)
            kept = scores.topk(budget).indices.sort().values
            held[index] = positions.gather(2, kept)
            layer.keys, layer.values = (x.take_along_dim(kept[..., None], 2) for x in (layer.keys, layer.values))
    return torch.cat(logits)[:-1].log_softmax(-1).gather(1, torch.tensor(ids[1:])[:, None])[:, 0].tolist()


@pytest.mark.parametrize(
    ("family", "policy"), [*(("llama", p) for p in POLICIES if p != "knorm"), ("qwen3", "snapkv"), ("gpt2", "tova")]
)
@pytest.mark.parametrize("setup", [QUEUED, GPU])
def test_generation_and_scores_follow_the_definition(tiny, family, policy, setup):
    model, prompts = tiny(family), [tokens(250, seed=1), tokens(30, seed=2)]
    points = [[180, 250, 314, 378], [144]]
    with evicting(model.folder, policy, 80, setup, chunk_tokens=100) as lm:
        outputs = generated(lm, prompts, 140)
        scores = lm.score([(prompt, ids) for prompt, (ids, _) in zip(prompts, outputs, strict=True)])
        text = prompts[0] + outputs[0][0]
        perplexity = lm.perplexity([text])
        assert_idle(lm)
    for prompt, (ids, logprobs), score, cuts in zip(prompts, outputs, scores, points, strict=True):
        expected = cut_by_hand(model, policy, 80, prompt + ids, cuts)[len(prompt) - 1 :]
        assert logprobs == pytest.approx(expected, abs=2e-4)
        assert score.token_logprobs == pytest.approx(expected, abs=2e-4)
        assert logprobs != pytest.approx(model.logprobs(prompt, ids).tolist(), abs=1e-2)
    expected = sum(cut_by_hand(model, policy, 80, text, [144, 208, 272, 336]))
    assert perplexity.text_logprobs == pytest.approx([expected], abs=5e-3)


@needs_interpreter
@pytest.mark.slow
def test_the_triton_kernels_and_their_graphs(tiny, monkeypatch):
    monkeypatch.setitem(eviction.SCRATCH_ELEMENTS, "cpu", 1 << 12)  # Then layers take turns.
    folder, prompts = tiny("qwen3").folder, [tokens(30, seed=1), tokens(30, seed=2)]
    options = {"attention": "eviction", "attention_options": {"budget": 12, "kernels": "triton"}}
    monkeypatch.setattr("modeling.cache.eviction.INTERVAL", 3)
    with evicting(folder, "snapkv", 12) as lm:
        expected = generated(lm, prompts, 6)
    with load(folder, {"device": "interpreted_gpu"}, **options) as lm:
        assert_same(generated(lm, prompts, 6), expected)
        assert lm._engine.runner.graphs


@pytest.mark.parametrize("family", ["llama", "windowed", "qwen3_5_text"])
@pytest.mark.parametrize("setup", [QUEUED, GPU])
def test_a_result_depends_on_no_neighbour_preemption_or_prefix(tiny, stateful, family, setup):
    folder = (stateful if family == "qwen3_5_text" else tiny)(family).folder
    shared, lengths = tokens(50, seed=0), random.Random(0).choices(range(1, 80), k=4)
    prompts = [shared[:22], *(shared + tokens(length, seed=length) for length in lengths)]
    with evicting(folder, "snapkv", 24, setup, chunk_tokens=40, prefix_cache=False) as lm:
        alone = [generated(lm, [prompt], 70)[0] for prompt in prompts]
        short = generated(lm, prompts[:1], 30)
    with evicting(folder, "snapkv", 24, setup, chunk_tokens=40, max_cache_tokens=200) as lm:
        assert_same(generated(lm, prompts[:1], 30), short)  # It is never compacted, so it leaves a prefix.
        outputs = lm.complete(prompts, max_new_tokens=70, ignore_eos=True, logprobs=True, temperature=1.0, seed=[0] * 5)
        assert_same([(out.token_ids, out.logprobs) for out in outputs], alone)
        assert lm.stats.preemptions and lm.stats.reused_tokens
        assert_same(generated(lm, prompts[:1], 30), short)
        assert_idle(lm)


def test_a_long_prompt_is_shared_but_for_the_pages_that_are_overwritten(llama):
    text = tokens(200, seed=1)
    with evicting(llama.folder, "snapkv", 24) as lm:
        first, again = (generated(lm, [text], 3) for _ in range(2))
        assert_same(again, first)
        assert lm.stats.reused_tokens == 200 - 24
        ((_, logprobs),) = generated(lm, [text], 1)  # It ends with its prompt, so it is exact.
        assert logprobs == pytest.approx(llama.logprobs(text, first[0][0][:1]).tolist(), abs=2e-4)
        assert_same(generated(lm, [text], 3), first)
        assert_idle(lm)


def test_a_preempted_request_is_compacted_again_as_it_was(llama):
    prompt = tokens(50, seed=1)
    with evicting(llama.folder, "snapkv", 24) as lm:
        expected = lm.complete([prompt], max_new_tokens=150, ignore_eos=True)[0].token_ids
        request = Request(np.array(prompt, np.int32), 150)
        for step, _ in enumerate(lm._engine.steps(Job([request]))):
            if step in (70, 140):
                with lm._engine.exclusive():
                    lm._engine.scheduler._preempt()
        assert request.output.tolist() == expected and lm.stats.preemptions == 2


def test_pages_go_back_so_that_more_and_longer_requests_fit(llama):
    requests = [Request(np.array(tokens(20 + 7 * i, seed=i), np.int32), 420) for i in range(4)]
    with evicting(llama.folder, "keydiff", 32, max_cache_tokens=4 * 96) as lm:
        scheduler, most_running = lm._engine.scheduler, 0
        for _ in lm._engine.steps(Job(requests)):
            most_running = max(most_running, len(scheduler.running.requests))
            assert 4 * 96 - scheduler.cache.available <= len(scheduler.running.requests) * (32 + 64)
            scheduler.cache.check()
        assert most_running == 4 and not lm.stats.preemptions
        assert [len(request.output) for request in requests] == [420] * 4
        assert len(lm.complete([tokens(900, seed=0)], max_new_tokens=3, ignore_eos=True)[0].token_ids) == 3
        assert_idle(lm)


def test_compacted_requests_are_not_taken_to_share_a_prefix(llama, monkeypatch):
    monkeypatch.setattr("modeling.cache.shared_prefixes.MIN_SAVED_TOKENS", 1)
    with evicting(llama.folder, "streaming", 16) as lm:
        scheduler = lm._engine.scheduler
        for _ in lm._engine.steps(Job([Request(np.array(tokens(300, seed=i), np.int32), 4) for i in range(2)])):
            for row in scheduler.running.requests:
                scheduler.cache.table.pages_of(row, 0, 280)[:] = 7  # Freed entries may name any page.
            scheduler._decode_cache = None
            assert scheduler._decoding_rows()[1] is None


def test_rival_continuations_and_beams_meet_what_generation_meets(llama):
    text = tokens(90, seed=1)
    pairs = [(text[:cut], text[cut:]) for cut in (10, 20, 50, 70)]
    with evicting(llama.folder, "tova", 24) as lm:
        alone = [lm.score([pair])[0].token_logprobs for pair in pairs]
        assert [score.token_logprobs for score in lm.score(pairs)] == [pytest.approx(x, abs=2e-4) for x in alone]
        settings = {"max_new_tokens": 5, "do_sample": False, "length_penalty": 0.0, "eos_token_id": 259}
        beams = lm.generate(
            torch.tensor([text]), num_beams=2, return_dict_in_generate=True, output_scores=True, **settings
        )
        (score,) = lm.score([(text, beams.sequences[0, 90:].tolist())])
        assert float(beams.sequences_scores[0]) == pytest.approx(score.logprob, abs=1e-3)


@pytest.mark.parametrize("setup", [QUEUED, on_gpu("bfloat16", dtype=torch.bfloat16)])
def test_a_budget_that_covers_the_context_is_exact_and_shares_prefixes(llama, setup):
    assert_agrees(llama, setup | {"attention": "eviction", "attention_options": {"budget": 128}}, length=100)


def test_window_layers_stay_exact(tmp_path):
    """The one layer that evicts has no say in the output."""
    model = save_tiny(tmp_path, WINDOWED)
    with torch.no_grad():
        model.oracle.model.layers[1].self_attn.o_proj.weight.zero_()
    model.oracle.save_pretrained(tmp_path)
    prompt = tokens(150, seed=1)
    with evicting(tmp_path, "knorm", 8, max_cache_tokens=80) as lm:
        ((ids, logprobs),) = generated(lm, [prompt], 70)
        assert_idle(lm)
    assert logprobs == pytest.approx(model.logprobs(prompt, ids).tolist(), abs=2e-4)


@pytest.mark.parametrize(
    ("device", "only"),
    [
        ("cpu", ["rotary", "all of them", "reused*pages", "recurrent", "model: Gemma 3"]),
        pytest.param("cpu", "*", marks=pytest.mark.slow),
        pytest.param("cuda", "*", marks=pytest.mark.gpu),
    ],
)
def test_check_backend_passes(device, only):
    report = check_backend("eviction", device, only=only)
    report.require()
    assert {"rotary", "recurrent", "model: Gemma 3"} < {r.case for r in report.results if r.outcome == "passed"}


def test_a_policy_gets_what_it_names_and_cannot_spoil_the_cache(llama, monkeypatch):
    def spoiling_tova(queries, keys, values, positions, window=1):
        assert values.shape == keys.shape and (positions.diff() > 0).all()
        scores = policies["tova"]((queries @ keys[:, :, None].mT / 4).softmax(-1))
        for tensor in (queries, keys, values, positions):
            tensor.zero_()
        return scores

    monkeypatch.setattr(policies, "entries", dict(policies.entries))
    modeling.registry.register_policy("mine", spoiling_tova)
    found = []
    for policy in ("tova", "mine", spoiling_tova, partial(policies["tova"], window=1)):
        with evicting(llama.folder, policy, 24) as lm:
            found.append(generated(lm, [tokens(50, seed=1)], 70))
        assert_same(found[-1], found[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "h2o"}, "eviction policy 'h2o'.*snapkv"),
        ({"policy": 3}, "a name or a function"),
        ({"budget": 0}, "budget must be at least 1"),
        ({"budget": 0.5}, "budget must be an integer"),
        ({"policy_options": {"windows": 8}}, "windows.*window"),
        ({"policy_options": {"kernel_size": 4}}, "must be odd"),
        ({"policy_options": {"window": 32}, "budget": 32}, "less than the budget"),
        ({"policy": lambda k: k}, "at least one of keys"),
        ({"policy": lambda keys: keys}, "a score for each token"),
        ({"policy": lambda keys: keys.nrom()}, "failed on a trial.*nrom"),
        ({"policy": lambda attention: attention}, "window=32"),
    ],
)
def test_bad_options_are_refused_at_load(llama, options, message):
    with pytest.raises(ModelingError, match=message):
        load(llama.folder, attention="eviction", attention_options=options)


def test_what_cannot_be_done_is_refused(llama, tmp_path):
    with pytest.raises(ModelingError, match="ALiBi needs"):
        evicting(make("baichuan2_alibi", tmp_path).folder, "knorm", 16)
    with pytest.raises(ModelingError, match="speculate cannot be used"):
        evicting(llama.folder, "knorm", 16, speculate="suffix")
    with pytest.raises(ModelingError, match="holds up to 164"):
        evicting(llama.folder, "knorm", 100, max_cache_tokens=128).complete([[5]], max_new_tokens=200)
    model = modeling.load_model(llama.folder, device="cpu", attention="eviction", attention_options={"budget": 16})
    layout = Layout((), torch.float32, 1, pages=32, requests=1)
    attach_state(
        model, [{p.name: torch.zeros(layout.shape(p), dtype=p.dtype) for p in parts} for parts in state_parts(model)], 1
    )
    with pytest.raises(ModelingError, match="its engine does not compact"):
        model(torch.arange(20), ForwardBatch.from_block_table(torch.arange(20)[None], [20], [20], 1))


def test_image_tokens_are_evicted_like_others_unless_they_need_their_own_positions(vision):
    settings = {"max_new_tokens": 4, "ignore_eos": True, "logprobs": True}
    with evicting(vision("idefics3").folder, "tova", 6, chunk_tokens=5) as lm:
        alone = lm.chat(CONVERSATIONS[0], **settings)
        beside = lm.chat(CONVERSATIONS[::-1], **settings)[-1]
        assert_same([(beside.token_ids, beside.logprobs)], [(alone.token_ids, alone.logprobs)])
    with pytest.raises(ModelingError, match="does not implement M-RoPE"):
        evicting(vision("qwen3_5").folder, "tova", 6).chat(CONVERSATIONS[0], **settings)
