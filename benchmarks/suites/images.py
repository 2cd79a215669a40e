"""Several questions on each of many images, at Qwen2.5-VL-7B's shapes, beside transformers' batched `generate`."""

import random
import string
from collections.abc import Iterator, Mapping
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

import modeling
from benchmarks.measure import Figure, free_memory, wall_seconds
from modeling.loading.vision.processor import make_processor

IMAGES, QUESTIONS, QUESTION_TOKENS, NEW_TOKENS = 64, 8, 24, 32
SIZES = ((640, 480), (480, 640), (640, 427), (500, 375))
BATCH_IMAGES = 16
"""In one batch of transformers. Its batches are alike and share nothing, so one gives the rate of all."""
SPECIAL = ["<|pad|>", "<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>", "<|turn|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{% for p in m.content %}{% if p.type == 'image' %}"
    "<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ p.text }}{% endif %}{% endfor %}{% endfor %}<|turn|>"
)
QWEN25_VL_7B = {
    "model_type": "qwen2_5_vl", "dtype": "bfloat16", "image_token_id": 1, "video_token_id": 2,
    "text_config": {
        "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
        "num_attention_heads": 28, "num_key_value_heads": 4, "max_position_embeddings": 128000, "rms_norm_eps": 1e-6,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]},
    },
    "vision_config": {
        "depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "out_hidden_size": 3584,
    },
}  # fmt: skip
_random = random.Random(0)


def new_processor() -> Any:
    """Qwen's processor, on a tokenizer with one token for each letter."""
    vocabulary = {token: i for i, token in enumerate([*SPECIAL, *string.ascii_letters])}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL)
    settings = {"pad_token": SPECIAL[0], "chat_template": TEMPLATE, "padding_side": "left"}
    return make_processor("qwen2_5_vl", {}, {}, PreTrainedTokenizerFast(tokenizer_object=tokenizer, **settings))


def conversations(images: int) -> list[list[dict[str, Any]]]:
    """Conversations about `images` new images."""
    noise, batch = np.random.default_rng(_random.getrandbits(32)), []
    for number in range(images):
        width, height = SIZES[number % len(SIZES)]
        image = {"type": "image", "image": Image.fromarray(noise.integers(0, 256, (height, width, 3), np.uint8))}
        texts = ("".join(_random.choices(string.ascii_letters, k=QUESTION_TOKENS)) for _ in range(QUESTIONS))
        batch += [[{"role": "user", "content": [image, {"type": "text", "text": text}]}] for text in texts]
    return batch


def load(shape: Mapping[str, Any], device: str) -> Any:
    lm = modeling.from_config(shape, device=device)
    lm.processor = processor = new_processor()
    lm.tokenizer = processor.tokenizer
    return lm


def questions_per_second(lm: Any) -> float:
    batch = conversations(IMAGES)
    return len(batch) / wall_seconds(lambda: lm.chat(batch, max_new_tokens=NEW_TOKENS, ignore_eos=True))


def load_peer(shape: Mapping[str, Any], device: str) -> Any:
    with torch.device(device):
        return AutoModelForImageTextToText.from_config(AutoConfig.for_model(**deepcopy(shape))).eval()


def peer_questions_per_second(model: Any) -> float:
    processor, batch = new_processor(), conversations(BATCH_IMAGES)
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": {"padding": True}}

    def work() -> None:
        inputs = processor.apply_chat_template(batch, **options).to(model.device)
        output = model.generate(**inputs, max_new_tokens=NEW_TOKENS, eos_token_id=None, pad_token_id=0)
        assert output.shape[1] == inputs["input_ids"].shape[1] + NEW_TOKENS

    return len(batch) / wall_seconds(work)


def run(shape: Mapping[str, Any] = QWEN25_VL_7B, device: str = "cuda") -> Iterator[Figure]:
    """From PIL images and text to tokens. Each side is timed after a round on other images. Weights are random."""
    with load(shape, device) as lm:
        _, rate = questions_per_second(lm), questions_per_second(lm)
    work = f"{IMAGES} images, {QUESTIONS} questions each, {NEW_TOKENS} new tokens"
    yield Figure("Questions on images", rate, "questions/s", note=work)
    free_memory()
    _, baseline = peer_questions_per_second(model := load_peer(shape, device)), peer_questions_per_second(model)
    del model
    free_memory()
    yield Figure("Questions on images, transformers", baseline, "questions/s", note=f"{BATCH_IMAGES} images a batch")
    yield Figure("Questions on images, speed-up", rate / baseline, "times", target=5)
