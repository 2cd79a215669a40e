"""Each causal and image-text type of the installed transformers matches it, or is refused with a reason."""

import json
import re

import pytest
import torch
import transformers
from transformers import CONFIG_MAPPING, AutoModelForImageTextToText

from docs.make_type_tables import CAUSAL, IMAGE_TEXT, ROOT, Coverage, render
from modeling import ModelingError
from modeling.fallback.outcomes import SHIPPED
from modeling.fallback.tiny_configs import as_saved, tiny_config
from modeling.loading.config import types_without_a_file
from modeling.loading.model_config import ModelConfig
from tests.support.agreement import FLOAT32_BOUND, assert_close
from tests.support.any_images import assert_takes_images, assert_takes_images_in_bfloat16
from tests.support.any_processor import save_with_processor
from tests.support.any_type import save_any
from tests.support.families import make
from tests.support.setups import load
from tests.support.stateful import save_stateful
from tests.support.tiny import tokens
from tests.support.vision import CONVERSATIONS, assert_chats

PINNED = f"transformers=={transformers.__version__}" in (ROOT / "constraints.txt").read_text().split()


@pytest.fixture(scope="module")
def types():
    return Coverage()


def checkpoint(name, folder):
    if name in ("dbrx", "deepseek_v2"):  # Their default configs lack values, as does V4's once shrunk.
        return make(name, folder)
    if name == "deepseek_v4":
        return save_stateful(folder, name)
    tiny = save_any(folder, config := tiny_config(name))
    if type(tiny.oracle.config) is not CONFIG_MAPPING[name]:  # The text part of a multimodal type was saved alone.
        config.save_pretrained(folder)
    return tiny


def assert_refused(name, reason):
    """A type that is not probed lacks a package here."""
    with pytest.raises(ModelingError, match=f"code for {name} cannot run here: {re.escape(reason[:60])}"):
        ModelConfig(as_saved(name).to_dict(), "It").build()


def assert_text_matches(lm, tiny, prompt):
    assert_close(lm(torch.tensor([prompt])).logits[0], tiny.logits(prompt))
    lm.complete([prompt[:-10]], max_new_tokens=1)
    prompts = [prompt, prompt[:1], tokens(20, 5)]
    outputs = lm.complete(prompts, max_new_tokens=[4, 6, 3], ignore_eos=True, logprobs=True)
    assert lm.stats.reused_tokens > 0
    for ids, output in zip(prompts, outputs, strict=True):
        assert_close(torch.tensor(output.logprobs), tiny.logprobs(ids, output.token_ids), bound=2e-4)


@pytest.mark.skipif(not PINNED, reason="the manual is for the pinned transformers")
def test_the_manual_lists_what_runs_and_what_is_refused(types):
    """The two tests below hold each recorded outcome against what loading does."""
    assert json.loads(SHIPPED.read_text()).keys() == types_without_a_file(), "Run `make docs`."
    assert all(path.read_text() == page for path, page in render().items()), "Run `make docs`."
    page = (ROOT / "docs/reference/models.md").read_text()
    assert [name for name in types.native if f"`{name}`" not in page] == []
    assert len(types.causal) >= 145 and len(types.with_images) >= 40


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CAUSAL))
def test_a_causal_type_matches_or_is_refused(name, types, tmp_path):
    if reason := (types.refused | types.undecided).get(name):
        assert_refused(name, reason)
        return
    tiny, prompt = checkpoint(name, tmp_path), tokens(280 if name == "deepseek_v4" else 40, 1)
    with load(tmp_path, chunk_tokens=len(prompt) // 3) as lm:
        assert_text_matches(lm, tiny, prompt)


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(IMAGE_TEXT))
def test_an_image_text_type_matches_or_is_refused(name, types, vision, tmp_path):
    if reason := (types.refused | types.undecided).get(name):
        assert_refused(name, reason)
    elif name in types.native_images:  # With the type's processor.
        with load(vision(name).folder, chunk_tokens=23) as lm:
            assert_chats(lm, [vision(name).greedy(conversation, 3) for conversation in CONVERSATIONS])
    else:
        tiny = save_any(tmp_path, as_saved(name), AutoModelForImageTextToText)
        with load(tmp_path, chunk_tokens=5) as lm:
            assert_text_matches(lm, tiny, tokens(20, 1))
            if name in types.with_images:
                assert_takes_images(lm, tiny.oracle)
                assert_takes_images_in_bfloat16(tiny)
            else:
                reason = re.escape(types.images_refused.get(name, "takes only text")[:60])
                with pytest.raises(ModelingError, match=f"has an image, but .*{reason}"):
                    lm(torch.tensor([[5, 6]]), pixel_values=torch.zeros(1, 3, 16, 16))


@pytest.mark.slow
@pytest.mark.skipif(not PINNED, reason="the settings are for the pinned transformers")
@pytest.mark.parametrize("name", sorted(Coverage().fallback_images - {"fuyu", "got_ocr2"}) if PINNED else [""])
def test_a_type_takes_images_through_its_processor(name, tmp_path):
    """The processors of Fuyu and GOT-OCR 2 take no conversations. They are in test_images.py."""
    tiny = save_with_processor(tmp_path, name)
    conversations = CONVERSATIONS[2:] if name == "pp_chart2table" else CONVERSATIONS  # Its processor needs an image.
    inputs, exact = tiny.inputs(*conversations), [*map(tiny.logits, conversations)]
    assert (exact[-1] - exact[-2]).abs().max() > 100 * FLOAT32_BOUND, "The image has no effect."
    if name == "emu3":  # Its tower sees how a batch pads the images.
        logits = tiny.oracle(**inputs, use_cache=False).logits.detach()
        exact = [row[-len(alone) :] for row, alone in zip(logits, exact, strict=True)]
    with load(tmp_path, chunk_tokens=23) as lm:
        assert_chats(lm, [tiny.greedy(conversation, 3) for conversation in conversations], conversations)
        for found, row in zip(lm(**inputs).logits, exact, strict=True):
            assert_close(found[-len(row) :], row)
