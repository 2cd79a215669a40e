"""Images through the fallback, from messages and from a processor's outputs."""

import inspect
import json
import os
import shutil

import pytest
import torch
from transformers import AutoModelForImageTextToText

from modeling import ModelingError
from modeling.fallback.tiny_configs import as_saved
from tests.support.agreement import assert_agrees, assert_close
from tests.support.any_processor import save_with_processor
from tests.support.any_type import save_any
from tests.support.quantised import configure
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, QUEUED, TORCH, load
from tests.support.vision import CONVERSATIONS, SMALL, TALL, WIDE, assert_chats, load_oracle, user

NEW = 4
KINDS = ["llava_next", "qwen2_vl", "qwen3_vl", "gemma3"]
"""One for each of tiles, M-RoPE, DeepStack and bidirectional blocks."""


def in_the_fallback(folder, setup=None, **options):
    return load(folder, setup, implementation="transformers", **options)


@pytest.mark.parametrize("setup", [QUEUED, GPU_FLOAT32])
@pytest.mark.parametrize("family", [*KINDS, "idefics3", "mistral3"])
def test_chat_and_the_outputs_of_a_processor(family, setup, vision):
    tiny = vision(family)
    expected = [tiny.greedy(conversation, NEW) for conversation in CONVERSATIONS]
    with in_the_fallback(tiny.folder, setup, chunk_tokens=23) as lm:
        assert_chats(lm, expected)
        inputs, computed = tiny.inputs(*CONVERSATIONS).to(lm.device), lm.stats.computed_images
        output, logits = lm.generate(**inputs, max_new_tokens=NEW, eos_token_id=None), lm(**inputs).logits
        assert output[:, -NEW:].tolist() == [ids for ids, _ in expected]
        for found, exact in zip(logits, map(tiny.logits, CONVERSATIONS), strict=True):
            assert_close(found[-len(exact) :], exact)
        assert (logits[3, -1] - logits[4, -1]).abs().max() > 0.01  # They differ only in an image.
        assert computed and lm.stats.reused_tokens


@pytest.mark.parametrize("setup", [pytest.param({"device": "cpu", "dtype": torch.bfloat16}, id="cpu"), GPU_BFLOAT16])
@pytest.mark.parametrize("family", KINDS[1:])
def test_16_bit_error_is_near_that_of_transformers(family, setup, vision):
    tiny = vision(family)
    with in_the_fallback(tiny.folder, setup) as lm, torch.no_grad():
        inputs = tiny.inputs(CONVERSATIONS[0]).to(lm.device)
        rival = load_oracle(tiny.folder, torch.bfloat16).to(lm.device)(**inputs).logits[0].float().cpu()
        assert_close(lm(**inputs).logits[0], tiny.logits(CONVERSATIONS[0]), rival)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED, GPU_FLOAT32])
def test_decoding_after_an_image_replays_graphs(setup, vision):
    tiny, conversations = vision("qwen2_vl"), [user(SMALL, "?"), user("!")]
    with load(tiny.folder, setup) as lm:
        assert_chats(lm, [tiny.greedy(conversation, NEW) for conversation in conversations], conversations)
        assert any(key.mode.name == "DECODE" and any(key.extension_inputs) for key in lm._engine.runner.graphs)


@torch.no_grad()
def test_fuyus_patches_lie_end_to_end_under_their_own_name(tmp_path):
    tiny = save_any(tmp_path, config := as_saved("fuyu"), AutoModelForImageTextToText)
    if "pixel_values" not in inspect.signature(tiny.oracle.forward).parameters:
        pytest.skip("needs a later transformers")
    patch, patches = config.image_token_id, torch.randn(6, 3 * config.patch_size**2)
    ids = torch.tensor([[patch, patch, 9, patch, patch, 9, 5], [3, 4, 5, 6, 7, 8, 9], [patch, patch, 9, 1, 5, 6, 7]])
    with load(tmp_path) as lm:
        assert_close(lm(ids, image_patches=patches).logits, tiny.oracle(ids, pixel_values=patches).logits)
        assert lm.stats.computed_images == 2


@pytest.mark.slow
@torch.no_grad()
def test_got_ocr2_takes_an_image_with_its_own_prompt_or_in_a_chat(tmp_path):
    tiny = save_with_processor(tmp_path, "got_ocr2")
    own = tiny.processor(WIDE, return_tensors="pt")
    text = tiny.processor.apply_chat_template(user(TALL, "?"), add_generation_prompt=True)
    expected = tiny.oracle(**tiny.processor(TALL, text, return_tensors="pt")).logits[0, -1].log_softmax(0)
    with load(tmp_path) as lm:
        assert_close(lm(**own).logits, tiny.oracle(**own).logits)
        assert_chats(lm, [([int(expected.argmax())], [float(expected.max())])], [user(TALL, "?")])


def test_new_weights_reach_the_tower(vision):
    first, second, conversations = vision("qwen2_vl"), vision("qwen2_vl", 1), [user(WIDE, "?")]
    with load(first.folder) as lm:
        for tiny, weights in ((second, second.folder), (first, first.oracle.state_dict())):
            lm.update_weights(weights)
            assert_chats(lm, [tiny.greedy(conversations[0], NEW)], conversations)


@pytest.mark.parametrize("setup", [TORCH])
def test_the_text_runs_where_images_cannot(setup, tmp_path):
    tiny = save_any(tmp_path, as_saved("chameleon"), AutoModelForImageTextToText)
    assert_agrees(tiny, setup, steps=3)
    with pytest.raises(ModelingError, match="runs only its text here, as its tower lies inside its language model"):
        load(tmp_path)(torch.tensor([[5, 6]]), pixel_values=torch.zeros(1, 3, 16, 16))


def test_images_that_do_not_fit_their_text_are_refused(vision):
    tiny = vision("llava_next")
    with load(tiny.folder) as lm:
        inputs = tiny.inputs(user(WIDE, "?"))
        placeholder = int((inputs.input_ids[0] == tiny.oracle.config.image_token_id).nonzero()[0])
        inputs.input_ids[0, placeholder] = 40
        with pytest.raises(ModelingError, match="features and image tokens do not match"):
            lm(**inputs)
        with pytest.raises(ModelingError, match="images of the conversation: the processor rejects it"):
            lm.chat(user("<image>", TALL), max_new_tokens=1)
        with pytest.raises(ModelingError, match=r"Image 2 of the conversation: .*missing\.png"):
            lm.chat([{"role": "user", "content": [{"type": "image", "image": i} for i in (TALL, "missing.png")]}])
        assert_chats(lm, [tiny.greedy(user(TALL), NEW)], [user(TALL)])


@pytest.mark.parametrize("family", ["llava_next", "llava"], ids=["fallback", "native"])
def test_no_kernel_comes_from_the_hub(family, vision, monkeypatch, tmp_path):
    """Whatever the config asks for, with transformers' default setting, which stays as it is."""
    tiny, conversations = vision(family), [user(SMALL, "?")]
    expected = [tiny.greedy(conversations[0], NEW)]
    tower = json.loads((shutil.copytree(tiny.folder, tmp_path / "model") / "config.json").read_text())["vision_config"]
    asked = {"attn_implementation": "kernels-community/flash-attn2", "_attn_implementation": "flash_attention_2"}
    configure(tmp_path / "model", **asked, vision_config=tower | asked)
    monkeypatch.delenv("USE_HUB_KERNELS")
    for name in ("kernelize", "lazy_import_flash_attention"):
        monkeypatch.setattr(f"transformers.modeling_utils.{name}", lambda *_, **__: pytest.fail("It took a kernel."))
    with load(tmp_path / "model") as lm:
        assert_chats(lm, expected, conversations)
    assert "USE_HUB_KERNELS" not in os.environ
