"""Text for models with random weights: a published tokenizer with its chat template, and random English."""

import random
from pydoc_data.topics import topics
from typing import Any

from transformers import AutoTokenizer

_WORDS = [word for word in " ".join(topics.values()).split() if word.isalpha()]
_random = random.Random(0)


def chat_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


def random_text(words: int) -> str:
    """A little over a token a word. It differs at each call, so that no prompt is in the prefix cache."""
    return " ".join(_random.choices(_WORDS, k=words))
