"""SmolVLM-256M-Instruct's published weights, on pictures that are drawn here."""

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText

import modeling
from tests.support.vision import TinyVision, user

datasets, peft, trl = (pytest.importorskip(name) for name in ("datasets", "peft", "trl"))
pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What color is the circle? Answer in one word."


def circle(colour, size=(320, 240)):
    ImageDraw.Draw(image := Image.new("RGB", size, "white")).ellipse((60, 30, 230, 200), fill=colour)
    return image


@pytest.fixture
def oracle():
    return AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32).eval()


def test_the_answers_are_those_of_transformers(oracle):
    lm = modeling.from_pretrained(MODEL, device="cpu")
    reference = TinyVision(None, oracle, lm.processor)
    for colour, size, longest_edge in (("red", (320, 240), 512), ("blue", (600, 220), 1024)):  # One tile, and three.
        lm.processor.image_processor.size["longest_edge"] = longest_edge
        found = lm.chat(conversation := user(circle(colour, size), QUESTION), logprobs=True)
        tokens, logprobs = reference.greedy(conversation, len(found.token_ids))
        assert colour in found.text.lower() and found.finish_reason == "eos"
        assert found.token_ids == tokens and found.logprobs == pytest.approx(logprobs, abs=1e-3)


def test_a_lora_from_trl_is_swept(oracle, tmp_path):
    with modeling.from_pretrained(MODEL, device="cpu") as lm:
        processor = lm.processor
    processor.image_processor.do_image_splitting = False
    answer = [{"role": "assistant", "content": "Crimson disc."}]
    rows = [{"prompt": [{"role": "user", "content": QUESTION}], "completion": answer, "images": [circle("red")]}]
    settings = {"max_steps": 2, "learning_rate": 2e-3, "per_device_train_batch_size": 1, "max_length": None}
    settings |= {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    trainer = trl.SFTTrainer(
        oracle,
        trl.SFTConfig(tmp_path, report_to=[], disable_tqdm=True, **settings),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=processor,
        peft_config=peft.LoraConfig(
            r=4, target_modules=r".*(text_model.*[qv]_proj|connector.*proj|layers\.11\.mlp\.fc2)"
        ),
    )
    trainer.train()
    base, tuned = modeling.sweep(tmp_path, rows, progress=False, device="cpu").rows
    with torch.no_grad():
        loss = trainer.model.eval()(**trainer.data_collator([dict(rows[0])])).loss
    assert tuned.metrics["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-3)
    assert tuned.metrics["perplexity"] < base.metrics["perplexity"]
