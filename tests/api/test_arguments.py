"""The ordinary forms of an argument all give one result. Any other is refused by name, and none is ignored."""

import numpy as np
import pytest
import torch
from transformers import GenerationConfig, LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.setups import assert_idle, load
from tests.support.tiny import GPT2, save_tiny, tokens

PROMPT = tokens(7, 0)
IDS = torch.tensor([PROMPT])


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


@pytest.mark.parametrize("form", [tuple, np.array, torch.tensor, lambda ids: np.array(ids, np.uint8)])
def test_ids_and_numbers_in_any_container(llama, lm, form):
    expected = llama.greedy(PROMPT, 4)
    outputs = lm.complete(form([PROMPT, PROMPT]), max_new_tokens=form([2, 9]), stop_token_ids=form(expected[3:]))
    assert [out.token_ids for out in outputs] == [expected[:2], expected]
    options = {"temperature": 1.5, "max_new_tokens": 6}
    assert lm.complete([PROMPT] * 2, seed=form([3, 4]), **options) == lm.complete([PROMPT] * 2, seed=[3, 4], **options)
    (score,) = lm.score([(form(PROMPT), form(expected))])
    assert_close(torch.tensor(score.token_logprobs), llama.logprobs(PROMPT, expected))
    loss = -llama.logprobs(PROMPT[:1], PROMPT[1:]).mean()
    assert lm.perplexity(form([PROMPT])).perplexity == pytest.approx(loss.exp().item(), rel=1e-4)
    suppressed = llama.oracle.generate(IDS, suppress_tokens=expected, max_new_tokens=3)
    assert torch.equal(lm.generate(IDS, suppress_tokens=form(expected), max_new_tokens=3), suppressed)


def test_numpy_scalars_and_strings(lm):
    plain = {"temperature": 1.5, "top_k": 9, "top_p": 0.75, "frequency_penalty": 0.5, "seed": 3, "max_new_tokens": 6}
    scalars = {name: np.array([value])[0] for name, value in plain.items()}
    assert lm.complete(np.array(["a", "bc"]), **scalars) == lm.complete(["a", "bc"], **plain)


def test_no_requests_give_no_results(lm):
    assert (lm.complete([]), lm.score(()), lm.embed([]).shape) == ([], [], (0, 64))


def test_content_in_parts_is_its_text(lm):
    parts = [{"type": "text", "text": "Hi "}, {"type": "text", "text": "there"}]
    plain, split = ([{"role": "user", "content": content}] for content in ("Hi there", parts))
    assert lm.chat(split, max_new_tokens=8).token_ids == lm.chat(plain, max_new_tokens=8).token_ids


def test_a_stop_string_may_be_a_special_token(llama):
    lm, expected = load(llama.folder), llama.greedy(PROMPT, 4)
    head = llama.oracle.lm_head.weight.detach().clone()
    head[[3, expected[-1]]] = head[[expected[-1], 3]]
    lm.update_weights({"lm_head.weight": head})
    (out,) = lm.complete([PROMPT], stop=["never", "<turn>"], max_new_tokens=9)
    assert (out.token_ids, out.finish_reason) == ([*expected[:3], 3], "eos")
    assert out.text == lm.tokenizer.decode(expected[:3])


def test_options_of_generate_combine_as_in_transformers(llama, lm):
    eos = llama.greedy(PROMPT, 3)[-1]
    for options in [
        {"min_length": 15, "min_new_tokens": 1, "eos_token_id": eos},
        {"repetition_penalty": 0.5, "logits_processor": LogitsProcessorList([RepetitionPenaltyLogitsProcessor(2.0)])},
        {"sequence_bias": [[[eos], -9.0]], "prefix_allowed_tokens_fn": lambda row, ids: range(50, 200)},
        {"do_sample": False, "temperature": 0.7, "top_p": 0.9},
        {"temperature": 1.0, "max_length": 100},
    ]:
        expected = llama.oracle.generate(IDS, max_new_tokens=12, **options)
        assert lm.generate(IDS, max_new_tokens=12, **options).tolist() == expected.tolist(), options


def test_autocast_around_a_call_changes_nothing(llama, tmp_path):
    lm, peft = load(llama.folder), save_adapter(llama.folder, tmp_path)
    with torch.autocast("cpu", torch.bfloat16):
        base = lm(IDS).logits[0]
        lm.load_adapter(tmp_path, merge=True)
        merged = lm(IDS).logits[0]
        assert torch.is_autocast_enabled("cpu")
    assert_close(base, llama.logits(PROMPT))
    assert_close(merged, peft.logits(PROMPT))


def say(content):
    return [{"role": "user", "content": content}]


BAD_CALLS = {
    "bare string": lambda lm: lm.complete("Hello"),
    "prompts must be a list, not a Tensor": lambda lm: lm.complete(torch.tensor(5)),
    "texts must be a list, not a frozenset": lambda lm: lm.embed(frozenset("ab")),
    "id 260 at position 1": lambda lm: lm.complete([[5], [5, 260]]),
    "id -1": lambda lm: lm.score([([5], [-1])]),
    "prompt 0 is empty": lambda lm: lm.complete([[]]),
    "prompt 1 is empty": lambda lm: lm.complete(["a", ""]),
    "1025 tokens": lambda lm: lm.complete([[5] * 1025]),
    "flat list of integer": lambda lm: lm.complete([5, 6]),
    "ids, not bytearray": lambda lm: lm.complete([bytearray(b"abc")]),
    r"ids, not \[5, nan": lambda lm: lm.embed([[5, float("nan")]]),
    "list of messages": lambda lm: lm.complete([say("Hi")]),
    "Did you mean 'temperature'": lambda lm: lm.complete(["a"], temprature=1),
    "temperature must be at least 0": lambda lm: lm.stream("a", temperature=-1),
    "temperature must be a finite number": lambda lm: lm.complete(["a"], temperature=float("nan")),
    "top_p must be above 0": lambda lm: lm.complete(["a"], top_p=0),
    "max_new_tokens must be at least 1": lambda lm: lm.complete(["a"], max_new_tokens=0),
    "seed has 2 values for 1": lambda lm: lm.complete(["a"], seed=[1, 2]),
    "stop must be": lambda lm: lm.complete(["a"], stop=[""]),
    "holds the special token '<turn>'": lambda lm: lm.complete(["a"], stop="\n<turn>"),
    "stop_token_ids has the token id 260": lambda lm: lm.complete(["a"], stop_token_ids=[260]),
    "stop_token_ids has the token id -1": lambda lm: lm.complete(["a"], stop_token_ids=-1),
    "messages must be": lambda lm: lm.chat("Hello"),
    "content of message 0 must be text, not None": lambda lm: lm.chat(say(None)),
    "has an image, but this model takes only text": lambda lm: lm.stream(say([{"type": "image", "url": "cat.png"}])),
    "only text": lambda lm: lm.stream("a", n=2),
    "continuation of pair 0 is empty": lambda lm: lm.score([("a", "")]),
    "lables": lambda lm: lm(IDS, lables=None),
    r"\[batch, length\]": lambda lm: lm(IDS[0]),
    "attention_mask has shape": lambda lm: lm(IDS, torch.tensor([[1]])),
    "nothing to predict": lambda lm: lm(IDS[:, :1], labels=IDS[:, :1]),
    "labels must be .*not torch.bool": lambda lm: lm(IDS, labels=IDS > 50),
    "return_dict must be True or False": lambda lm: lm(IDS, return_dict="no"),
    "num_beam_groups": lambda lm: lm.generate(IDS, num_beams=2, num_beam_groups=2),
    "takes no streamer": lambda lm: lm.generate(IDS, num_beams=2, num_return_sequences=3),
    "n must be at most": lambda lm: lm.complete(["a"], n=10**400),
    "temperature must be a finite number, not a number of": lambda lm: lm.complete(["a"], temperature=10**5000),
    "num_return_sequences must be below": lambda lm: lm.generate(IDS, do_sample=True, num_return_sequences=10**400),
    "at most 1024 characters": lambda lm: lm.complete(["a"], stop="x" * 2000),
    "temperature=0.7 needs do_sample=True": lambda lm: lm.generate(IDS, temperature=0.7),
    "temperature=0.5 needs": lambda lm: lm.generate(IDS, generation_config=GenerationConfig(temperature=0.5)),
    "output_scores needs return_dict_in_generate": lambda lm: lm.generate(IDS, output_scores=True),
    "max_length=9 contradicts max_new_tokens=5": lambda lm: lm.generate(IDS, max_length=9, max_new_tokens=5),
    "min_new_tokens=30 asks for more than the 20": lambda lm: lm.generate(IDS, min_new_tokens=30),
    "min_length must be an integer": lambda lm: lm.generate(IDS, min_length=2.5),
    "pad_token_id must be at least 0": lambda lm: lm.generate(IDS, pad_token_id=-1),
    "top_p must be a finite number": lambda lm: lm.generate(IDS, top_p=float("nan")),
    "typical_p must be a finite": lambda lm: lm.generate(IDS, do_sample=True, typical_p=float("nan")),
    "suppress_tokens has the token id 300": lambda lm: lm.generate(IDS, suppress_tokens=[300]),
    "bad_words_ids has the token id 300": lambda lm: lm.generate(IDS, bad_words_ids=[[5], [6, 300]]),
    "sequence_bias has the token id 300": lambda lm: lm.generate(IDS, sequence_bias=[[[300], 1.0]]),
    "forced_eos_token_id has the token id 300": lambda lm: lm.generate(IDS, forced_eos_token_id=300),
    "stop_strings must be": lambda lm: lm.generate(IDS, stop_strings=["a", ""]),
    "stopping_criteria must be a list of callables": lambda lm: lm.generate(IDS, stopping_criteria=["\n"]),
    "prefix_allowed_tokens_fn must be callable": lambda lm: lm.generate(IDS, prefix_allowed_tokens_fn=[5]),
    "streamer must have": lambda lm: lm.generate(IDS, streamer=print),
    "suppress_tokens must be a flat list": lambda lm: lm.generate(IDS, suppress_tokens=[1.5]),
    "1,000,000,000,000 sequences take": lambda lm: lm.generate(IDS, do_sample=True, num_return_sequences=10**12),
    "adapter has 2 names for 1": lambda lm: lm.chat(say("Hi"), adapter=[None, None]),
    r"such as model.state_dict\(\), not a Model": lambda lm: lm.update_weights(lm.model),
    "tokenizer must be": lambda lm: setattr(lm, "tokenizer", "gpt2"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_refused_before_any_work(lm, llama, message):
    before = lm.stats
    with pytest.raises(ModelingError, match=message):
        BAD_CALLS[message](lm)
    assert lm.stats == before
    assert lm.complete([[5, 6]], max_new_tokens=2)[0].token_ids == llama.greedy([5, 6], 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits_processor": [lambda ids, scores: None]}, "logits processor returned None"),
        ({"logits_processor": [lambda ids, scores: scores[:, :9]]}, r"logits processor returned .*\[1, 9\]"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: []}, "allows no token for row 0"),
        ({"prefix_allowed_tokens_fn": lambda row, ids: [-1]}, "token id -1"),
        ({"stopping_criteria": [lambda ids, scores: None]}, "stopping criterion returned None"),
        ({"stopping_criteria": [lambda ids, scores: ids > 0]}, r"stopping criterion returned .*\[1, 8\]"),
    ],
)
def test_a_callback_that_returns_the_wrong_thing(lm, options, message):
    with pytest.raises(ModelingError, match=message):
        lm.generate(IDS, **options)
    assert_idle(lm)


def test_logits_that_cannot_fit_are_refused(tmp_path):
    lm = load(save_tiny(tmp_path, GPT2 | {"vocab_size": 1 << 18, "n_embd": 8}).folder)
    with pytest.raises(ModelingError, match=r"logits .* take 1 TiB.*logits_to_keep"):
        lm(torch.ones(1 << 13, 128, dtype=torch.long))


def test_a_cast_of_the_inner_model_is_refused_until_it_is_undone(llama):
    lm = load(llama.folder)
    lm.model.double()
    for _ in range(2):
        with pytest.raises(ModelingError, match=r"loaded as torch\.float32 on cpu, and is now torch\.float64"):
            lm(IDS)
    lm.model.float()
    assert_close(lm(IDS).logits[0], llama.logits(PROMPT))


def test_a_model_with_no_tokenizer_says_what_needs_one(llama):
    lm = load(llama.folder)
    lm.tokenizer = None
    for call in (
        lambda: lm.complete(["a"]),
        lambda: lm.complete([PROMPT], stop="a"),
        lambda: lm.stream(PROMPT),
        lambda: lm.chat(say("Hi")),
        lambda: lm.generate(IDS, stop_strings="a"),
    ):
        with pytest.raises(ModelingError, match=r"needs? a tokenizer"):
            call()


def test_a_closed_model_says_so(llama):
    lm = load(llama.folder)
    next(stream := lm.stream("Hi", ignore_eos=True))
    lm.close()
    lm.close()
    for call in (lambda: lm.complete([[5]]), lambda: list(stream), lambda: lm.set_adapter(None), lm.flush_cache):
        with pytest.raises(ModelingError, match="closed"):
            call()


def test_a_huge_prompt_is_refused_without_tokenising_all_of_it(llama, monkeypatch):
    lm, text, sizes = load(llama.folder), "word " * 2_000_000, []
    call = type(lm.tokenizer).__call__
    monkeypatch.setattr(type(lm.tokenizer), "__call__", lambda s, t, **k: sizes.append(len(t)) or call(s, t, **k))
    for refused in (
        lambda: lm.complete([text]),
        lambda: lm.chat([{"role": "user", "content": text}]),
        lambda: lm.score([(text, "a")]),
        lambda: lm.score([("a", text)]),
        lambda: lm.embed([text]),
    ):
        with pytest.raises(ModelingError, match=r"10,000,0\d\d characters.*context length of 1024"):
            refused()
    assert sum(sizes) < 500_000


@pytest.mark.parametrize("call", ["perplexity", "embed", "load_adapter", "update_weights"])
def test_an_unknown_keyword_is_named(llama, call):
    with pytest.raises(ModelingError, match="Unknown option 'strid'"):
        getattr(load(llama.folder), call)(["a"], strid=2)
