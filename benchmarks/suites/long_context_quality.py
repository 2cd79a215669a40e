"""What the sparse backends and KV eviction cost SmolLM2-135M-Instruct in quality, in float32 on any device.

The text is Python's language reference, as the standard library ships it in `pydoc_data.topics`. Tokens are scored by
teacher-forced decoding, because Double Sparsity's prompts are dense and HiP's blocks look ahead.
"""

import random
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, NamedTuple

import numpy as np
import torch

import modeling
from benchmarks.measure import Figure
from benchmarks.suites.long_context_calls import evicting
from modeling.attention.layer import stateful_layers
from modeling.evaluation.calibration import calibrate

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, CALIBRATION = (" ".join(topics[name].split()) for name in ("specialnames", "types"))
LENGTH, TRAINED, EXTENDED, SCORED = 4096, 8192, 12288, 256
OWNERS = {"Alice": 0.1, "Bob": 0.3, "Carol": 0.5, "David": 0.7}
"""Whose pass key is hidden how far into the prompt."""


class Task(NamedTuple):
    """One prompt is followed by the rest of its text, and by each question and its answer."""

    prompt: list[int]
    continuation: list[int]
    questions: list[tuple[list[int], list[int]]]


def make_task(tokenizer: Any, length: int) -> Task:
    def ids(text: str) -> list[int]:
        return tokenizer(text, verbose=False).input_ids

    tokens, questions = ids(TEXT), []
    for owner, depth in OWNERS.items():
        number, place = random.Random(owner).randrange(10000, 100000), tokens.index(*ids("."), int(depth * length)) + 1
        tokens[place:place] = ids(f" The pass key of {owner} is {number}. Remember it.")
        questions.append((ids(f"\n\nWhat is the pass key of {owner}? The pass key of {owner} is"), ids(f" {number}")))
    return Task(tokens[: length - SCORED - 1], tokens[length - SCORED - 1 : length], questions)


def forced(lm: Any, prompt: list[int], following: list[int]) -> tuple[np.ndarray, bool]:
    """The log-probability of each following token but the first, and whether greedy decoding would give them all.

    The first comes from the prompt's own pass, so it says nothing of decoding.
    """
    logprobs, greedy = [], []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        token = following[len(logprobs)]
        logprobs.append(float(scores[0].log_softmax(0)[token]))
        greedy.append(int(scores.argmax()) == token)
        return scores.index_fill(1, torch.tensor([token], device=scores.device), 1e9)

    lm.generate(torch.tensor([prompt]), max_new_tokens=len(following), do_sample=False, logits_processor=[force])
    return np.array(logprobs[1:]), all(greedy[1:])


def measure(
    name: str, task: Task, dense: np.ndarray | None, attention: str = "auto", **options: Any
) -> tuple[Figure, np.ndarray]:
    """`dense` are the log-probabilities to compare with."""
    settings = {"dtype": "float32", "max_cache_tokens": EXTENDED + LENGTH, "chunk_tokens": 1024}
    with modeling.from_pretrained(MODEL, attention=attention, attention_options=options, **settings) as lm:
        logprobs = forced(lm, task.prompt, task.continuation)[0]
        banks = [layer.state["bank_counts"].clone() for layer in stateful_layers(lm.model) if options.get("offload")]
        found = [forced(lm, task.prompt + question, answer)[1] for question, answer in task.questions]
    hit_rate = [f"hit rate {sum(banks)[2] / sum(banks)[1]:.1%}"] if banks else []
    return _figure(name, logprobs, dense, found, *hit_rate), logprobs


def _figure(name: str, logprobs: np.ndarray, dense: np.ndarray | None, found: list[bool], *more: str) -> Figure:
    notes, target = [f"pass keys {''.join('+' if right else '-' for right in found)}", *more], None
    if dense is not None:
        loss = dense - logprobs
        notes.insert(0, f"{np.expm1(loss.mean()):+.1%} (standard error {loss.std() / len(loss) ** 0.5:.1%})")
        target = 1.05 * float(np.exp(-dense.mean())) if name.endswith("1/8") and "eviction" not in name else None
    return Figure(name, float(np.exp(-logprobs.mean())), "perplexity", None, target, True, ", ".join(notes))


def measure_eviction(task: Task, dense: np.ndarray, policy: str, share: int) -> Figure:
    """`score` meets the same compactions as generation, and is faster."""
    options = evicting(policy, budget=LENGTH // share)
    with modeling.from_pretrained(MODEL, dtype="float32", max_cache_tokens=EXTENDED, **options) as lm:
        logprobs = np.array(lm.score([(task.prompt, task.continuation)])[0].token_logprobs[1:])
        found = [forced(lm, task.prompt + question, answer)[1] for question, answer in task.questions]
    return _figure(f"eviction, {policy}, 1/{share}", logprobs, dense, found)


def hip_options(budget: int) -> dict[str, Any]:
    """Half of the budget for the last stage, a sixteenth for the sink and the rest for the window.

    The bank holds a quarter of the context. It changes no result, and shows the hit rate on real text.
    """
    stages = [{"chunk": 16, "keep": 2 * budget, "refresh": 8}, {"chunk": 4, "keep": budget // 2, "refresh": 4}]
    bank = {"offload": LENGTH // 4} if budget == LENGTH // 8 else {}
    return {"sink_tokens": budget // 16, "window": budget * 7 // 16, "stages": stages, **bank}


def run() -> Iterator[Figure]:
    from transformers import AutoTokenizer

    channels = calibrate(MODEL, [CALIBRATION], blocks=8, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    task = make_task(tokenizer, LENGTH)
    figure, dense = measure("dense at 4K", task, None)
    yield figure
    for share in (8, 4, 16):
        sparsity = {"channels": channels, "heavy_tokens": LENGTH // share, "threshold": 0}
        yield measure(f"double_sparsity, 1/{share}", task, dense, "double_sparsity", **sparsity)[0]
        yield measure(
            f"double_sparsity, shared, 1/{share}", task, dense, "double_sparsity", **sparsity, share_tokens=True
        )[0]
        yield measure(f"hip_attention, 1/{share}", task, dense, "hip_attention", **hip_options(LENGTH // share))[0]
        yield from (measure_eviction(task, dense, policy, share) for policy in modeling.registry.policies.entries)
    rounded = sparsity | {"label_dtype": "fp8_e4m3", "share_tokens": True}
    yield measure("double_sparsity, shared, 1/16, FP8 labels", task, dense, "double_sparsity", **rounded)[0]
    for count in (16, 8, 4):
        narrow = sparsity | {"heavy_channels": count, "share_tokens": True}
        yield measure(f"double_sparsity, shared, 1/16, {count} channels", task, dense, "double_sparsity", **narrow)[0]

    # Past the trained length, dense attention can read only the end of the text.
    task = make_task(tokenizer, EXTENDED)
    figure, dense = measure(
        "dense on the last 8K of 12K", task._replace(prompt=task.prompt[EXTENDED - TRAINED :]), None
    )
    yield figure
    yield measure("hip_attention, extended to 12K", task, dense, "hip_attention", extend_context=True)[0]
