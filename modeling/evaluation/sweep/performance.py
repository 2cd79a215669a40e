"""The memory and speed of a loaded model, and how well its drafter guesses, on a task's own prompts."""

import math
import time
from collections.abc import Sequence
from contextlib import closing

from modeling.api.language_model import LanguageModel, LockedModel, internals
from modeling.arrays import Array
from modeling.attention import EveryToken, OnePer
from modeling.engine.request import Job
from modeling.engine.speculation.speculator import Speculator
from modeling.evaluation.tasks.encoding import Encoder
from modeling.evaluation.tasks.generation import Generation
from modeling.evaluation.tasks.task import Task
from modeling.loading.weights import weight_bytes

PROMPTS = (8, 64)
"""The most requests at once, on a CPU and on an accelerator."""
PROMPT_TOKENS = (1024, 32768)
"""No further prompt is added once there are so many tokens."""
NEW_TOKENS = (16, 128)
DRAFTS, DRAFTED_TOKENS = 7, 128
"""For `measure_drafts`: the drafts of a step, unless `draft_tokens` is set, and the longest output."""
REPEATS, REPEAT_SECONDS = 3, 2
"""The best of so many measurements counts, as far as they start within that time."""


def measure(lm: LanguageModel, task: Task) -> dict[str, float]:
    """Every model decodes equally many tokens, so that a short answer does not count as speed."""
    engine = internals(lm).engine
    layout, on_accelerator = engine.layout, engine.device.type != "cpu"
    with internals(lm).hold() as locked:
        prompts = _prompts(lm, locked, task, NEW_TOKENS[on_accelerator])
        _decode_rate(lm, locked, prompts, NEW_TOKENS[on_accelerator])  # It compiles kernels and captures CUDA graphs.
        prefill_seconds, decode_rate, deadline = math.inf, 0.0, time.perf_counter() + REPEAT_SECONDS
        for repeat in range(REPEATS):
            if repeat > on_accelerator and engine.world.all_ranks.gather("compare", time.perf_counter() > deadline)[0]:
                break
            lm.flush_cache()
            start = time.perf_counter()
            engine.run(Job(locked.requests(prompts, {"max_new_tokens": 1})))
            prefill_seconds = min(prefill_seconds, time.perf_counter() - start)
            decode_rate = max(decode_rate, _decode_rate(lm, locked, prompts, NEW_TOKENS[on_accelerator]))
    return {
        "weight_bytes": weight_bytes(engine.model, lm.dtype),
        "cache_bytes_per_token": layout.bytes(EveryToken, OnePer) / (layout.tokens + layout.page_size),
        "prefill_tokens_per_second": sum(map(len, prompts)) / prefill_seconds,
        **({"decode_tokens_per_second": decode_rate} if decode_rate else {}),
    }


def measure_drafts(lm: LanguageModel, task: Task) -> dict[str, float]:
    """Output tokens for each step of a request, sampled as the task samples. The number of drafts is held steady."""
    engine = internals(lm).engine
    speculator = engine.extension(Speculator)
    assert speculator and isinstance(task, Generation)
    with internals(lm).hold() as locked, speculator.steady(DRAFTS):
        prompts, before = _prompts(lm, locked, task, DRAFTED_TOKENS), lm.stats
        options = {**task.sampling, "max_new_tokens": DRAFTED_TOKENS, "seed": list(range(len(prompts)))}
        engine.run(Job(locked.requests(prompts, options)))
    decoded = lm.stats.generated_tokens - before.generated_tokens - len(prompts)
    not_drafted = decoded - (lm.stats.accepted_tokens - before.accepted_tokens)
    steps = max(not_drafted, lm.stats.verifications - before.verifications)  # A step's own token is lost after an EOS.
    return {"tokens_per_step": decoded / steps if steps else 1.0}


def _prompts(lm: LanguageModel, locked: LockedModel, task: Task, new_tokens: int) -> list[Array]:
    engine, prompts = internals(lm).engine, list[Array]()
    on_accelerator = engine.device.type != "cpu"
    longest = max(min(locked.prompts.context, engine.layout.tokens) - new_tokens, 1)
    for item in Encoder(task, lm, locked).encode(enumerate(task.examples[: PROMPTS[on_accelerator]])):
        if sum(map(len, prompts)) < PROMPT_TOKENS[on_accelerator]:
            prompts.append(task.input_ids(item)[: None if task.has_images else longest])
    return prompts


def _decode_rate(lm: LanguageModel, locked: LockedModel, prompts: Sequence[Array], new_tokens: int) -> float:
    """Output tokens a second, from the step that has read the last prompt."""
    before, requests = lm.stats, locked.requests(prompts, {"max_new_tokens": new_tokens, "ignore_eos": True})
    unread, start = sum(request.prompt_length for request in requests), None
    with closing(internals(lm).engine.steps(Job(requests))) as steps:
        for _ in steps:
            now = lm.stats
            read = now.computed_tokens + now.reused_tokens - before.computed_tokens - before.reused_tokens
            if start is None and read >= unread and now.generated_tokens > before.generated_tokens:
                start = time.perf_counter(), now.generated_tokens
    return (lm.stats.generated_tokens - start[1]) / (time.perf_counter() - start[0]) if start else 0.0
