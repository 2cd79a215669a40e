"""What a call's options and its prompt's length cost: sampling options beside greedy calls, and the first token."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import modeling
from benchmarks.measure import Figure, free_memory, random_tokens, wall_seconds
from benchmarks.shapes import MODELS

VOCABULARY, NUM_REQUESTS, NUM_TOKENS = 40000, 256, 128
PROMPT_LENGTHS = (500, 600, 700, 1000, 1500, 2000, 3000, 4000, 5000, 6000, 8000)
OPTIONS: dict[str, tuple[Mapping[str, Any], float | None]] = {
    "penalties": ({"temperature": 1.0, "presence_penalty": 0.5, "repetition_penalty": 1.1}, 0.85),
    "top_logprobs=5": ({"top_logprobs": 5}, None),
}
"""Each with the share of the greedy rate that it should reach."""


def call_seconds(lm: modeling.LanguageModel, num_requests: int, length: int, new: int, **options: Any) -> float:
    prompts = [random_tokens(length, VOCABULARY) for _ in range(num_requests)]
    return wall_seconds(lambda: lm.complete(prompts, max_new_tokens=new, ignore_eos=True, **options))


def measure(lm: modeling.LanguageModel, model: str) -> Iterator[Figure]:
    def batch_seconds(**options: Any) -> float:
        return min(call_seconds(lm, NUM_REQUESTS, NUM_TOKENS, NUM_TOKENS, **options) for _ in range(3))

    for length in PROMPT_LENGTHS:
        first, *later = (1e3 * call_seconds(lm, 1, length, 1) for _ in range(6))
        name, note = f"{model}, first token after {length}", f"first call {first:.1f}"
        yield Figure(name, statistics.median(later), "ms", lower_is_better=True, note=note)
    greedy = batch_seconds()
    for name, (options, target) in OPTIONS.items():
        first, second = (call_seconds(lm, 1, NUM_TOKENS, 8, **options) for _ in range(2))
        yield Figure(f"{model}, first use of {name}", first - second, "s", target=0.2, lower_is_better=True)
        yield Figure(f"{model}, {name}", greedy / batch_seconds(**options), "of greedy", target=target)


def run(models: Sequence[str] = ("0.6b", "8b")) -> Iterator[Figure]:
    for model in models:
        shape, options = MODELS[model]
        free_memory()
        with modeling.from_config(shape, **options) as lm:
            yield from measure(lm, model)
