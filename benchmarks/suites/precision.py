"""Quantised weights, the FP8 cache and deterministic=True on the 8B, each beside our own bfloat16."""

import random
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

import modeling
from benchmarks.measure import Figure, ceilings, kernel_seconds, random_tokens
from benchmarks.roofline import Roofline
from benchmarks.shapes import LLAMA_8B
from benchmarks.suites.attention import SPEC, case
from benchmarks.suites.real_use import WORKLOADS, measure
from modeling.loading.weights import weight_bytes

LATENCY_GAINS = {"int8": 1.6, "fp8": 1.6, "int4": 2.2}
DECODE = ((1, 32768), (16, 4096), (64, 2048), (256, 1024))


def distinct_results(lm: modeling.LanguageModel, runs: int = 1000) -> int:
    """The tokens and log-probabilities of one sampled prompt, at random places in batches of random size."""
    draws, vocabulary = random.Random(0), lm.model.vocab_size
    prompt, results = random_tokens(100, vocabulary), list[Any]()
    while len(results) < runs:
        prompts = [prompt] * min(draws.randint(1, 60), runs - len(results))
        prompts += [random_tokens(draws.randint(1, 200), vocabulary) for _ in range(draws.randint(0, 40))]
        draws.shuffle(prompts)
        outputs = lm.complete(prompts, max_new_tokens=16, temperature=1.0, seed=0, logprobs=True, ignore_eos=True)
        results += [
            (*out.token_ids, *out.logprobs) for sent, out in zip(prompts, outputs, strict=True) if sent is prompt
        ]
    return len(set(results))


def _rate(lm: modeling.LanguageModel, workload: str) -> float:
    return measure(lm, workload, WORKLOADS[workload], Roofline(lm.model, ceilings())).value


def _gain(name: str, rate: float, base: float, target: float | None, lm: modeling.LanguageModel) -> Figure:
    weights = weight_bytes(lm.model, torch.bfloat16) / 2**30
    note = f"{rate / base:.2f} x bfloat16; weights {weights:.2f} GiB"
    return Figure(name, rate, "tok/s", target=target and target * base, note=note)


def decode_attention() -> Iterator[Figure]:
    """The best of three turns each, since a GPU that has just worked hard would slow whichever goes first."""
    for requests, length in DECODE:
        cases = [case(requests, 1, length, replace(SPEC, cache_dtype=dtype)) for dtype in (None, torch.float8_e4m3fn)]
        turns = [[kernel_seconds(work, 40) * 1e6 for work in cases] for _ in range(3)]
        base, narrow = map(min, zip(*turns, strict=True))
        name, note = f"decode {requests} x {length:,}, e4m3 cache", f"{base / narrow:.2f} x bfloat16"
        yield Figure(name, narrow, "us", target=base / 1.5, lower_is_better=True, note=note)


def run() -> Iterator[Figure]:
    with modeling.from_config(LLAMA_8B) as lm:
        yield _gain("batch1, bfloat16", single := _rate(lm, "batch1"), single, None, lm)
        yield _gain("standard, bfloat16", batched := _rate(lm, "standard"), batched, None, lm)
    for name, gain in LATENCY_GAINS.items():
        with modeling.from_config(LLAMA_8B, quantize=name) as lm:
            yield _gain(f"batch1, {name}", _rate(lm, "batch1"), single, gain, lm)
            if name == "fp8":
                yield _gain("standard, fp8", _rate(lm, "standard"), batched, 1.3, lm)
    with modeling.from_config(LLAMA_8B, deterministic=True) as lm:
        yield _gain("standard, deterministic", _rate(lm, "standard"), batched, 0.85, lm)
        yield _gain("batch1, deterministic", _rate(lm, "batch1"), single, None, lm)
    yield from decode_attention()
    for deterministic in (True, False):
        with modeling.from_config(LLAMA_8B, deterministic=deterministic, prefix_cache=False) as lm:
            name, target = f"results of 1,000 runs, {deterministic=}", 1 if deterministic else None
            yield Figure(name, distinct_results(lm), "distinct", target=target, lower_is_better=True)
