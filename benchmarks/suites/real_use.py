"""`complete` as people call it: small batches, sampled, quantised. Random weights and ids, EOS ignored.

A figure is the output tokens a second of a whole call, prefill included. Each workload is called twice, on new prompts.
"""

import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import modeling
from benchmarks.measure import Figure, ceilings, free_memory, random_tokens, wall_seconds
from benchmarks.roofline import Roofline
from benchmarks.shapes import MODELS

VOCABULARY = 40000


class Workload(NamedTuple):
    """Each prompt starts with the same `prefix` tokens, and is sent `samples` times."""

    lengths: Sequence[int]
    new: Sequence[int]
    sampling: Mapping[str, Any] = {}
    prefix: int = 0
    samples: int = 1

    def prompts(self) -> list[list[int]]:
        shared = random_tokens(self.prefix, VOCABULARY)
        distinct = [shared + random_tokens(length, VOCABULARY) for length in self.lengths]
        return [prompt for prompt in distinct for _ in range(self.samples)]


def _even(requests: int, length: int = 128, new: int = 256) -> Workload:
    return Workload([length] * requests, [new] * requests)


def _uniform(seed: int, count: int = 256, bounds: tuple[int, int] = (100, 1024)) -> list[int]:
    source = random.Random(seed)
    return [source.randint(*bounds) for _ in range(count)]


def _long_tailed(seed: int, count: int) -> list[int]:
    source = random.Random(seed)
    return [1 + min(int(source.lognormvariate(5.5, 0.7)), 1536) for _ in range(count)]


_GREEDY = {f"batch{1 << power}": _even(1 << power) for power in range(8)}
_GREEDY["standard"] = Workload(_uniform(0), [256] * 256)
WORKLOADS = _GREEDY | {
    f"{name}-nucleus": _GREEDY[name]._replace(sampling={"temperature": 0.7, "top_p": 0.9})
    for name in ("batch1", "batch16", "standard")
}
WORKLOADS |= {
    "few-shot": _even(256, 100, 128)._replace(prefix=2048),
    "nano": Workload(_uniform(0), _uniform(1), {"temperature": 0.6}),
    "nano-qwen": Workload(_uniform(0), _uniform(1), {"temperature": 0.6, "top_p": 0.95, "top_k": 20}),
    "rollouts": Workload([300] * 32, _long_tailed(2, 256), {"temperature": 1.0}, samples=8),
    "many-short": Workload(_uniform(3, 3000, (20, 80)), _uniform(4, 3000, (8, 48))),
    "offline128": _even(4096, 128, 128),
    "offline1000": _even(512, 1000, 1000),
    "long": _even(2, 32000, 128),
}

_SMALL = ("batch1", "batch4", "batch16")
USUAL = {
    "8b": (*_SMALL, "batch16-nucleus", "standard", "standard-nucleus", "few-shot"),
    "8b-int4": (*_SMALL, "standard"),
    "8b-int8": _SMALL,
    "8b-fp8": _SMALL,
    "8b-fp8-kv8": ("offline128", "offline1000"),
    "0.6b": (*_SMALL, "batch16-nucleus", "nano", "nano-qwen"),
    "1b": ("batch1", "standard"),
    "qwen3-8b": ("batch1",),
    "gemma2-9b": ("batch1",),
    "gpt-oss-20b": (*_SMALL, "offline1000"),
    "qwen3-30b-a3b": _SMALL,
    "qwen3.5-9b": _SMALL,
    "qwen4-35b-a3b": ("batch1",),
    "qwen4-35b-a3b-cut": ("batch1", "standard"),
}
"""The workloads of each model, unless `--workloads` names others."""


def call_rate(lm: modeling.LanguageModel, workload: Workload) -> float:
    prompts, options = workload.prompts(), {"max_new_tokens": workload.new, "ignore_eos": True, **workload.sampling}
    return sum(workload.new) / wall_seconds(lambda: lm.complete(prompts, **options))


def measure(lm: modeling.LanguageModel, name: str, workload: Workload, roofline: Roofline) -> Figure:
    first, second = call_rate(lm, workload), call_rate(lm, workload)
    limit = sum(workload.new) / roofline.call_seconds(workload.prompts(), workload.new)
    return Figure(name, second, "tok/s", limit, note=f"first call {first:,.0f}")


def run(models: Sequence[str] = tuple(USUAL), workloads: Sequence[str] = ()) -> Iterator[Figure]:
    gpu = ceilings()
    for model in models:
        shape, options = MODELS[model]
        free_memory()
        with modeling.from_config(shape, **options) as lm:
            roofline = Roofline(lm.model, gpu, 1 if "kv_cache_dtype" in options else 2)
            for name in workloads or USUAL[model]:
                yield measure(lm, f"{model}, {name}", WORKLOADS[name], roofline)
