import json
import shutil

import numpy as np
import pytest
import torch

from modeling import ModelingError
from modeling.api.text.detokenizer import Detokenizer
from tests.support.setups import GPU_FLOAT32, QUEUED, TORCH, assert_idle, load
from tests.support.tiny import tokens

MESSAGES = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def lm(llama):
    return load(llama.folder)


@pytest.mark.parametrize("setup", [TORCH, QUEUED, GPU_FLOAT32])
def test_every_eos_id_stops(llama, setup, tmp_path):
    prompt, folder = tokens(8, 0), shutil.copytree(llama.folder, tmp_path / "copy")
    expected = llama.greedy(prompt, 10)
    (folder / "generation_config.json").write_text("\ufeff" + json.dumps({"eos_token_id": [2, expected[3]]}))
    lm = load(folder, setup)
    (out,) = lm.complete([prompt], max_new_tokens=10)
    assert (out.token_ids, out.finish_reason, out.text) == (expected[:4], "eos", lm.tokenizer.decode(expected[:3]))
    assert (lm.stats.computed_tokens, lm.stats.generated_tokens) == (11, 4)
    (out,) = lm.complete([prompt], max_new_tokens=10, ignore_eos=True)
    assert (out.token_ids, out.finish_reason) == (expected, "length")
    assert lm.complete([prompt], ignore_eos=True, stop_token_ids=[expected[1]])[0].token_ids == expected[:2]
    assert_idle(lm)


def test_text_gets_one_bos_and_messages_get_the_template(lm):
    def after(ids):
        return lm.complete([ids], max_new_tokens=5, logprobs=True)[0].token_ids

    assert after("Hi") == after("<s>Hi") == after([1, *lm.tokenizer("Hi", add_special_tokens=False).input_ids])
    assert lm.chat(MESSAGES, max_new_tokens=5).token_ids == after(
        lm.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    )


def test_a_stream_adds_up_to_the_completion(lm):
    whole = lm.chat(MESSAGES, max_new_tokens=60, ignore_eos=True)
    pieces = list(lm.stream(MESSAGES, max_new_tokens=60, ignore_eos=True))
    assert len(pieces) > 5 and "".join(pieces) == whole.text
    stop = next(whole.text[i : i + 2] for i in range(10, 50) if whole.text[i : i + 2].isascii())
    cut = lm.chat(MESSAGES, max_new_tokens=60, ignore_eos=True, stop=["never", stop])
    assert (cut.text, cut.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert "".join(lm.stream(MESSAGES, max_new_tokens=60, ignore_eos=True, stop=stop)) == cut.text


def test_a_stream_ends_with_its_completion_and_its_token_counts(lm):
    options = {"max_new_tokens": 9, "ignore_eos": True, "logprobs": True}
    next(stream := lm.stream(MESSAGES, **options))
    with pytest.raises(ModelingError, match="read to the end"):
        _ = stream.completion
    list(stream)
    prompt, whole = lm.tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True), lm.chat(MESSAGES, **options)
    for out in (stream.completion, whole):
        assert (out.prompt_tokens, out.output_tokens, out.text) == (len(prompt["input_ids"]), 9, whole.text)
    assert stream.completion.logprobs == pytest.approx(whole.logprobs, abs=1e-4)


def test_partial_characters_and_partial_stop_strings_are_held_back(lm):
    ids, watch, seen = (
        np.array(lm.tokenizer("é🙂 ab abc!", add_special_tokens=False).input_ids),
        Detokenizer(lm.tokenizer, ["abc"], np.array([1])),
        [],
    )
    for count in range(1, len(ids)):
        stopped = watch(ids[:count])
        seen.append(watch.certain)
    assert stopped and watch.text == "é🙂 ab "
    assert list(dict.fromkeys(seen)) == ["", "é", "é🙂", "é🙂 ", "é🙂 ab "]


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_logits_that_are_not_finite_are_an_error(llama, setup):
    lm = load(llama.folder, setup)
    lm.model.layers[1].mlp.down_proj.weight[3, 3] = torch.nan
    for call in (
        lambda: lm.complete(["a"]),
        lambda: lm.complete(["a"], temperature=1),
        lambda: lm.score([("a", "b")]),
        lambda: lm(torch.tensor([[5]])),
    ):
        with pytest.raises(ModelingError, match="not finite"):
            call()
    assert_idle(lm)
