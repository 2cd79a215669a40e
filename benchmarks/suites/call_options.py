"""What a call's options cost: each beside the plain `complete` on ids that does the same work.

Prompts have 128 tokens and outputs 128, unless a row says otherwise. Rates are the best of `REPEATS` calls.
"""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch

import modeling
from benchmarks.measure import Figure, free_memory, random_tokens, wall_seconds
from benchmarks.shapes import MODELS
from benchmarks.suites.evaluation import save_lora
from benchmarks.text import chat_tokenizer, random_text

VOCABULARY, NUM_TOKENS, REPEATS = 40000, 128, 2
PROMPT_LENGTHS = (500, 600, 1000, 2000, 4000, 8000)
QUESTIONS = 8000
FIELDS = {"name": {"type": "string"}, "age": {"type": "integer"}}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
SAMPLED = {"temperature": 1.0}

Prepare: TypeAlias = Callable[[modeling.LanguageModel, int, int], Callable[[], int]]
"""Makes new inputs for so many requests and new tokens. The result is the call, which counts its output tokens."""


def _count(completions: Any) -> int:
    return sum(len(one.token_ids) for one in (completions if isinstance(completions, list) else [completions]))


def _complete(lm: modeling.LanguageModel, requests: int, new: int, **options: Any) -> Callable[[], int]:
    prompts = [random_tokens(NUM_TOKENS, VOCABULARY) for _ in range(requests)]
    options["ignore_eos"] = not options.keys() & {"json_schema", "regex"}
    return lambda: _count(lm.complete(prompts, max_new_tokens=new, **options))


def _conversations(count: int) -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": random_text(NUM_TOKENS * 5 // 4)}] for _ in range(count)]


def _chat(lm: modeling.LanguageModel, requests: int, new: int, **options: Any) -> Callable[[], int]:
    conversations = _conversations(requests)
    return lambda: _count(lm.chat(conversations, max_new_tokens=new, ignore_eos=True, **SAMPLED, **options))


def _chat_as_ids(lm: modeling.LanguageModel, requests: int, new: int) -> Callable[[], int]:
    prompts = lm.tokenizer.apply_chat_template(_conversations(requests), add_generation_prompt=True)["input_ids"]
    return lambda: _count(lm.complete(prompts, max_new_tokens=new, ignore_eos=True, **SAMPLED))


def _generate(lm: modeling.LanguageModel, requests: int, new: int, **options: Any) -> Callable[[], int]:
    ids = torch.tensor([random_tokens(NUM_TOKENS, VOCABULARY) for _ in range(requests)], device=lm.device)
    options |= {"max_new_tokens": new, "eos_token_id": 2, "return_dict_in_generate": True}
    options |= {"min_new_tokens": new} if options.pop("to_the_end", False) else {}
    return lambda: lm.generate(ids, **options).sequences.numel() - ids.numel()


def _adapted(lm: modeling.LanguageModel, requests: int, new: int, count: int, rank: int) -> Callable[[], int]:
    names = [f"rank {rank}, number {number}" for number in range(count)]
    if missing := [name for name in names if name not in lm.adapters]:
        with tempfile.TemporaryDirectory() as folder:
            save_lora(lm, Path(folder), rank)
            for name in missing:
                lm.load_adapter(folder, name)
        lm.set_adapter(None)
    return _complete(lm, requests, new, adapter=[names[-1 - i % count] for i in range(requests)])


class Case(NamedTuple):
    requests: int
    prepare: Prepare
    target: float | None
    """The share of the plain call's rate that it should reach on the 0.6B."""
    plain: Prepare = _complete
    new: float = 1
    """Its new tokens, as a share of `NUM_TOKENS`."""


PENALTIES = {"presence_penalty": 0.5, "repetition_penalty": 1.1}
CASES: Mapping[str, Case] = {
    "chat": Case(2048, _chat, 0.95, _chat_as_ids),
    "chat with stop strings": Case(2048, partial(_chat, stop=["\n\nUser:", "</answer>"]), 0.95, _chat_as_ids),
    "a JSON schema": Case(512, partial(_complete, json_schema=PERSON), 0.85, new=0.5),
    "a counted regex": Case(64, partial(_complete, regex="[a-z ]{2000}"), 0.4),
    "penalties": Case(256, partial(_complete, **SAMPLED, **PENALTIES), 0.85),
    "top_logprobs=5": Case(256, partial(_complete, top_logprobs=5), None),
    "generate, min_new_tokens": Case(16, partial(_generate, to_the_end=True), 0.85),
    "generate, output_scores": Case(16, partial(_generate, output_scores=True), 0.85),
    "generate, no_repeat_ngram_size": Case(16, partial(_generate, no_repeat_ngram_size=3), 0.85),
    "generate, bad_words_ids": Case(16, partial(_generate, bad_words_ids=[[11], [12, 13]]), 0.85),
    "one LoRA": Case(64, partial(_adapted, count=1, rank=16), 0.85),
    "16 LoRAs": Case(64, partial(_adapted, count=16, rank=32), 0.75),
}


def _rate(lm: modeling.LanguageModel, case: Case, prepare: Prepare) -> float:
    def once(call: Callable[[], int]) -> float:
        counts: list[int] = []
        seconds = wall_seconds(lambda: counts.append(call()))
        return counts[0] / seconds

    return max(once(prepare(lm, case.requests, int(case.new * NUM_TOKENS))) for _ in range(REPEATS))


def options(lm: modeling.LanguageModel, model: str, cases: Mapping[str, Case] = CASES) -> Iterator[Figure]:
    plain_rates: dict[Any, float] = {}
    for name, case in cases.items():
        first, second = (wall_seconds(case.prepare(lm, 2, 8)) for _ in range(2))
        yield Figure(f"{model}, first use: {name}", first - second, "s", target=0.2, lower_is_better=True)
        if (key := (case.requests, case.plain, case.new)) not in plain_rates:
            plain_rates[key] = _rate(lm, case, case.plain)
        rate, target = _rate(lm, case, case.prepare), case.target if model == "0.6b" else None
        note = f"{case.requests} requests, {rate:,.0f} tok/s"
        yield Figure(f"{model}, {name}", rate / plain_rates[key], "of plain", target=target, note=note)


def first_tokens(lm: modeling.LanguageModel, model: str) -> Iterator[Figure]:
    for length in PROMPT_LENGTHS:
        calls = [partial(lm.complete, [random_tokens(length, VOCABULARY)], max_new_tokens=1) for _ in range(6)]
        first, *later = (1e3 * wall_seconds(call) for call in calls)
        name, note = f"{model}, first token after {length}", f"first call {first:.1f}"
        yield Figure(name, statistics.median(later), "ms", lower_is_better=True, note=note)


def choice_questions(lm: modeling.LanguageModel, model: str) -> Figure:
    """Questions of about 60 tokens, with four choices of about 4."""

    def rate(count: int) -> float:
        choices = ([f"{letter} {random_text(3)}" for letter in "ABCD"] for _ in range(count))
        rows = [{"prompt": random_text(52), "choices": four, "answer": 0} for four in choices]
        return count / wall_seconds(lambda: modeling.evaluate(lm, rows, chat=False))

    rate(QUESTIONS // 8)
    return Figure(f"{model}, evaluate", rate(QUESTIONS), "questions/s", target=2400 if model == "0.6b" else None)


def run(models: Sequence[str] = ("0.6b",)) -> Iterator[Figure]:
    for model in models:
        shape, load_options = MODELS[model]
        free_memory()
        with modeling.from_config(shape, **load_options) as lm:
            lm.tokenizer = chat_tokenizer()
            yield from first_tokens(lm, model)
            yield choice_questions(lm, model)
            yield from options(lm, model)
