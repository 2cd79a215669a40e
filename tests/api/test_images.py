"""Images through the public calls: ordinary files, bad input, and weights that change."""

import base64
import io
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image
from tokenizers.processors import TemplateProcessing
from transformers import AutoProcessor
from transformers.image_utils import load_image

import modeling
from modeling import ModelingError
from modeling.api.images import reader as images
from modeling.cli import main
from tests.support.chat import published_template
from tests.support.setups import assert_idle, load
from tests.support.vision import SMALL, TALL, WIDE, config_of, user

OPTIONS = {"max_new_tokens": 3, "ignore_eos": True, "logprobs": True}


@pytest.fixture(scope="module")
def qwen(vision):
    return load(vision("qwen2_5_vl").folder)


def assert_answers(lm, tiny, conversation, given=None):
    found, (tokens, logprobs) = lm.chat(given or conversation, **OPTIONS), tiny.greedy(conversation, 3)
    assert found.token_ids == tokens and found.logprobs == pytest.approx(logprobs, abs=1e-4)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def turned():
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(WIDE, "JPEG", exif=exif)


FILES = {
    "turned by EXIF": turned(),
    "CMYK": saved(WIDE.convert("CMYK"), "JPEG"),
    "palette": saved(WIDE.convert("P"), "GIF"),
    "alpha": saved(Image.merge("RGBA", [*WIDE.split(), WIDE.convert("L")])),
    "greyscale": saved(WIDE.convert("L")),
}


@pytest.mark.parametrize("kind", FILES)
def test_ordinary_files_are_read_as_transformers_reads_them(qwen, vision, kind, tmp_path):
    (path := tmp_path / "a picture").write_bytes(content := FILES[kind])
    url = f"data:image/png;base64,{base64.b64encode(content).decode()}"
    parts = [{"type": "image", "path": str(path)}, {"type": "image_url", "image_url": {"url": url}}]
    given = [user(image) for image in (path, Image.open(path), content)] + [
        [{"role": "user", "content": [p]}] for p in parts
    ]
    before = qwen.stats.computed_images
    for conversation in given:
        assert_answers(qwen, vision("qwen2_5_vl"), user(load_image(str(path))), conversation)
    assert qwen.stats.computed_images == before + 1


def part(**fields):
    return [{"role": "user", "content": [fields]}]


@pytest.mark.parametrize(
    ("conversation", "message"),
    [
        (part(type="image", image="nowhere.png"), "Image 1 of conversation 1: there is no file nowhere.png"),
        (part(type="image", image=b"not a picture"), "conversation 1: .* not an image file"),
        (part(type="image", image=FILES["CMYK"][:-200]), "conversation 1: .* truncated or damaged"),
        (user(Image.new("1", (8001, 8000))), "conversation 1: .* 8001 x 8000 pixels, but the limit is 64,000,000"),
        (user(Image.new("RGB", (20_000, 2))), "conversation 1: .* 20000 x 2"),
        (part(type="image", url="https://example.invalid/a.png"), "conversation 1: .* never fetched"),
        (part(type="image"), "conversation 1: it is only a placeholder"),
        (part(type="image", image=7), "conversation 1: an image must be a path or a PIL image"),
        (user(SMALL, "<|image_pad|>"), "conversation 1 has 1 image.* give 2 of the placeholder"),
        ([{"role": "user", "content": "?", "images": [SMALL]}], 'conversation 1 has a message with the key "images"'),
        (part(type="video", video="a.mp4"), "conversation 1 holds video"),
        (part(type="input_audio", input_audio={}), "conversation 1 holds audio"),
    ],
)
def test_a_bad_conversation_is_named_before_any_work(qwen, conversation, message):
    before = qwen.stats
    with pytest.raises(ModelingError, match=message):
        qwen.chat([user(WIDE), conversation])
    assert qwen.stats == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: {name: x[name][:, 10:] for name in ("input_ids", "attention_mask")}, "row 0 of input_ids has"),
        (lambda x: {"pixel_values": None, "image_grid_thw": None}, "row 0 .* no pixel_values"),
        (lambda x: {"image_grid_thw": None}, "need image_grid_thw"),
        (lambda x: {"pixel_values": x["pixel_values"][1:]}, "not as this model's processor gives them"),
        (lambda x: {"pixel_values": x["pixel_values"][:, 1:]}, "tower cannot compute an image"),
        (lambda x: {"pixel_values": x["pixel_values"].numpy()}, "must be a tensor"),
        (lambda x: {"mm_token_type_ids": 0 * x["input_ids"]}, "mm_token_type_ids must be 1 at"),
        (lambda x: {"pixel_values_videos": x["pixel_values"]}, "video"),
    ],
)
def test_bad_tensors_are_refused_and_harm_no_other_call(qwen, vision, change, message):
    inputs = vision("qwen2_5_vl").inputs(user(WIDE), user(SMALL))
    whole = "".join(qwen.stream(user(TALL), max_new_tokens=12, ignore_eos=True))
    first = next(pieces := qwen.stream(user(TALL), max_new_tokens=12, ignore_eos=True))
    for call in (qwen, qwen.generate):
        with pytest.raises(ModelingError, match=message):
            call(**{**inputs, **change(inputs)})
    assert first + "".join(pieces) == whole
    assert_idle(qwen)


def test_what_cannot_take_images_says_why(llama, vision):
    inputs = vision("gemma3").inputs(user(SMALL))
    with pytest.raises(ModelingError, match="conversation 1 has an image, but this model takes only text"):
        load(llama.folder).chat([user("Hi"), user(SMALL)])
    with pytest.raises(ModelingError, match="takes only text"):
        load(llama.folder)(inputs.input_ids % 200, pixel_values=inputs.pixel_values)
    for family, feature in (("gemma3", "bidirectional blocks"), ("qwen2_5_vl", "M-RoPE")):
        lm = load(vision(family).folder, attention="flat_paged")
        assert_answers(lm, vision(family), user("Text works."))
        with pytest.raises(ModelingError, match=f"flat_paged refuses: it does not implement {feature}"):
            lm.chat(user(SMALL))
    with pytest.raises(ModelingError, match="17 images, but the limit is 16"):
        load(vision("mllama").folder).chat(user(*[SMALL] * 17))


def assert_process_alike(*processors):
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    first, *others = (dict(one.apply_chat_template(user(WIDE, "?", TALL), **options)) for one in processors)
    torch.testing.assert_close(others, [first] * len(others), atol=0, rtol=0)


@pytest.mark.parametrize("family", ["llava", "gemma3", "mllama", "idefics3", "mistral3", "qwen3_vl", "gemma4"])
def test_the_processor_is_the_one_that_transformers_loads(vision, family, tmp_path):
    if family not in ("llava", "gemma3", "mllama"):
        pytest.importorskip("torchvision", reason="AutoProcessor needs torchvision for this family")
    ours = load(folder := vision(family).folder).processor
    ours.save_pretrained(tmp_path)
    shutil.copy(folder / "config.json", tmp_path)
    assert_process_alike(ours, *map(AutoProcessor.from_pretrained, (folder, tmp_path)))


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma4"])
def test_a_processor_with_unused_parts_is_saved_whole(vision, family, tmp_path):
    """A trainer saves it with each checkpoint."""
    folder = shutil.copytree(vision(family).folder, tmp_path / "model")
    (video := folder / "video_preprocessor_config.json").write_text('{"fps": 3}')
    processor = load(folder).processor
    for file in (video, folder / "preprocessor_config.json"):
        file.unlink()
    processor.save_pretrained(folder)
    assert json.loads((folder / "processor_config.json").read_text())["video_processor"] == {"fps": 3}
    assert_process_alike(processor, load(folder).processor)
    assert "pixel_values" in processor.model_input_names


def test_a_template_that_reads_only_parts_gets_them(vision):
    lm = load(vision("llava").folder)
    lm.tokenizer.chat_template = published_template("llava_next")
    text = lm.tokenizer.apply_chat_template(user("Hello"), tokenize=False, add_generation_prompt=True)
    (expected,) = lm.complete([lm.tokenizer.encode(text, add_special_tokens=False)], **OPTIONS)
    assert (
        "Hello" in text and lm.chat([{"role": "user", "content": "Hello"}], **OPTIONS).token_ids == expected.token_ids
    )


def test_images_past_the_hosts_budget_are_processed_again(vision, tmp_path, monkeypatch):
    monkeypatch.setattr(images, "KEPT_BYTES", 0)
    lm, path = load(vision("idefics3").folder), tmp_path / "a.png"
    assert_answers(lm, vision("idefics3"), user(WIDE, TALL))
    SMALL.save(path)
    pieces = lm.stream(user(path))
    TALL.save(path)
    with pytest.raises(ModelingError, match=r"a\.png was changed"):
        next(pieces)
    assert_answers(lm, vision("idefics3"), user(SMALL))


def test_requests_wait_for_room_among_the_cross_attended_images(vision, monkeypatch):
    monkeypatch.setattr("modeling.cache.layout.IMAGE_SHARE", 0)
    tiny, conversations = vision("mllama"), [user(WIDE, "A"), user(TALL, "B"), user(WIDE, "C")]
    lm = load(tiny.folder)
    assert [out.token_ids for out in lm.chat(conversations, **OPTIONS)] == [tiny.greedy(c, 3)[0] for c in conversations]
    with pytest.raises(ModelingError, match="2 images, but the cache holds 1"):
        lm.chat(user(WIDE, TALL))


@pytest.mark.parametrize("seen_before", [False, True])
@pytest.mark.parametrize("whole", [False, True])
def test_new_tower_weights_drop_the_cached_features(vision, seen_before, whole):
    old, new = vision("llava"), vision("llava", 1)
    lm = load(old.folder)
    if seen_before:
        assert_answers(lm, old, user(WIDE))
    lm.update_weights(new.folder if whole else new.oracle.state_dict())
    assert_answers(lm, new, user(WIDE))
    with pytest.raises(ModelingError, match=r"linear_1\.bias has shape \[3\]"):
        lm.update_weights({**old.oracle.state_dict(), "model.multi_modal_projector.linear_1.bias": torch.zeros(3)})
    assert_answers(lm, new, user(WIDE))


def test_a_tower_outlives_its_folder(vision, tmp_path):
    lm = load(folder := shutil.copytree(vision("llava").folder, tmp_path / "model"))
    shutil.rmtree(folder)
    assert_answers(lm, vision("llava"), user(WIDE))


def test_a_template_without_a_bos_gets_the_tokenizers(vision, tmp_path):
    """As LLaVA 1.5's does from its processor."""
    tiny, folder = vision("llava"), shutil.copytree(vision("llava").folder, tmp_path / "model")
    template = (folder / "chat_template.jinja").read_text().removeprefix("<s>")
    (folder / "chat_template.jinja").unlink()
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    lm = load(folder)
    lm.tokenizer.backend_tokenizer.post_processor = TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    for conversation in (user(WIDE, "?"), user("Text")):
        assert_answers(lm, tiny, conversation)


def test_images_are_processed_on_several_threads(vision, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    lm = load(vision("mistral3").folder)
    assert_answers(lm, vision("mistral3"), user(WIDE, TALL, SMALL, WIDE))
    with pytest.raises(ModelingError, match="Image 2 of the conversation: there is no file"):
        lm.chat(user(WIDE, Path("none.png"), TALL))


def test_a_tower_whose_file_has_changed_is_not_read(vision, tmp_path):
    lm = load(shutil.copytree(vision("llava").folder, tmp_path / "model"))
    shutil.copy(vision("llava", 1).folder / "model.safetensors", tmp_path / "model")
    with pytest.raises(ModelingError, match="has been overwritten"):
        lm.chat(user(WIDE))
    assert_answers(lm, vision("llava"), user("Text works."))


def test_qwens_published_config_has_no_text_part():
    nested = config_of("qwen2_5_vl")
    flat = nested.pop("text_config") | nested | {"rope_parameters": None, "rope_theta": 100.0}
    flat["rope_scaling"] = {"type": "mrope", "mrope_section": [2, 3, 3]}
    models = [
        modeling.from_config(config, device="cpu", max_cache_tokens=16).model
        for config in (flat, config_of("qwen2_5_vl"))
    ]
    assert models[0].specs == models[1].specs and models[0].vision


def test_the_command_takes_images(vision, tmp_path, capsys):
    folder = vision("gemma3").folder
    WIDE.save(tmp_path / "a.png")
    assert main(["generate", str(folder), "What?", "--image", str(tmp_path / "a.png"), "--max-new-tokens", "9"]) == 0
    assert (
        capsys.readouterr().out
        == modeling.from_pretrained(folder).chat(user(WIDE, "What?"), max_new_tokens=9).text + "\n"
    )


WITHOUT_PILLOW = """
import sys
sys.modules["PIL"] = None
import modeling
lm = modeling.from_pretrained(sys.argv[1], device="cpu")
print(lm.chat([{"role": "user", "content": "Hi"}], max_new_tokens=3, ignore_eos=True).token_ids)
assert not list(lm._engine._extensions[0].weights())
lm.chat([{"role": "user", "content": [{"type": "image", "image": "a.png"}]}])
"""


@pytest.mark.slow
def test_text_needs_neither_the_extra_nor_the_tower(vision):
    tiny = vision("gemma3")
    done = subprocess.run([sys.executable, "-c", WITHOUT_PILLOW, tiny.folder], capture_output=True, text=True)
    assert json.loads(done.stdout) == tiny.greedy(user("Hi"), 3)[0]
    assert "install the extra `images`" in done.stderr
