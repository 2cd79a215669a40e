"""The time of a decode step from 1 to 256 requests, for each model shape and weight format. A cliff shows as a jump."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

import modeling
from benchmarks.measure import Figure, ceilings, free_memory, random_tokens
from benchmarks.roofline import Roofline
from benchmarks.shapes import MODELS
from modeling.engine.request import Job, Request
from modeling.engine.runner.cuda_graphs import BORROWED_STEPS
from modeling.options.sampling import SamplingParams

SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
PROMPT, STEPS = 8, 24
"""Prompts are short, so that the step is mostly matrix products."""


def step_seconds(lm: modeling.LanguageModel, requests: int) -> float:
    """The median time between the last steps of a job, when its size has a CUDA graph of its own."""
    prompts = [np.array(random_tokens(PROMPT, lm.model.vocab_size), np.int32) for _ in range(requests)]
    job = Job([Request(prompt, BORROWED_STEPS + 4 + STEPS, SamplingParams()) for prompt in prompts])
    ends = [time.perf_counter() for _ in lm._engine.steps(job)]
    return float(np.median(np.diff(ends)[-STEPS:]))


def sweep(lm: modeling.LanguageModel, model: str, roofline: Roofline) -> Iterator[Figure]:
    """A figure for each batch size that runs at once. A larger job's last steps would hold only those that waited."""
    previous = None
    for requests in (size for size in SIZES if size <= lm._engine.layout.requests):
        seconds, lengths = step_seconds(lm, requests), np.full(requests, PROMPT + BORROWED_STEPS + 4)
        limit = roofline.decode_seconds(lengths, lengths, np.full(requests, STEPS)) / STEPS
        note = f"{seconds / previous:.2f} x the size before" if previous else ""
        yield Figure(f"{model}, step of {requests}", seconds * 1e3, "ms", limit * 1e3, lower_is_better=True, note=note)
        previous = seconds


def run(models: Sequence[str] = tuple(MODELS)) -> Iterator[Figure]:
    gpu = ceilings()
    for model in models:
        shape, options = MODELS[model]
        free_memory()
        with modeling.from_config(shape, **options) as lm:
            yield from sweep(lm, model, Roofline(lm.model, gpu, 1 if "kv_cache_dtype" in options else 2))
