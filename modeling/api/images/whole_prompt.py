"""Runs a processor on a whole prompt, and learns the text that it made of it."""

import copy
from typing import Any

import numpy as np


class _Recording:
    """A tokenizer that remembers its latest call."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self.text, self.ids = tokenizer, "", np.empty(0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, text: Any, *arguments: Any, **options: Any) -> Any:
        encoded = self._tokenizer(text, *arguments, **options)
        self.text, self.ids = text if isinstance(text, str) else text[0], np.asarray(encoded["input_ids"]).ravel()
        return encoded


def run_on_prompt(processor: Any, text: str, images: list[Any]) -> tuple[str, dict[str, Any]]:
    """The expanded text, and the processor's outputs. Raises a ValueError if they do not go together."""
    spy = copy.copy(processor)
    spy.tokenizer = tokenizer = _Recording(processor.tokenizer)
    batch = [images] if len(images) > 1 else images or None  # GOT-OCR 2 takes no list of lists.
    try:
        inputs = spy(text=[text], images=batch, return_tensors="pt", add_special_tokens=False)
    except StopIteration as error:
        raise ValueError(f"the text has more image markers than the {len(images)} image(s)") from error
    if not np.array_equal(np.asarray(inputs["input_ids"]).ravel(), tokenizer.ids):
        raise ValueError("it changes the ids after tokenising. Call lm.processor, and pass its outputs to generate")
    return tokenizer.text, dict(inputs)
