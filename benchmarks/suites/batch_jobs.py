"""Many callers and whole files. With a CUDA device, each beside one list on the 0.6B; with none, memory by rows."""

import asyncio
import json
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import torch

import modeling
from benchmarks.measure import Figure, random_tokens, wall_seconds
from benchmarks.shapes import QWEN3_06B
from benchmarks.text import chat_tokenizer, random_text

FILES = ((50_000, 28, 32), (4000, 160, 128))
"""Rows, the words of each, and the tokens of each output. The chat template adds about 30 tokens."""
CALLS, CALL_TOKENS = 1000, 128
THREADS, TURNS, TURN_WORDS, TURN_TOKENS = 64, 4, 50, 128
MEMORY_ROWS = (100_000, 1_000_000)
TINY = {"model_type": "llama", "vocab_size": 260, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 1, "max_position_embeddings": 128}


def _user(words: int) -> dict[str, str]:
    return {"role": "user", "content": random_text(words)}


def _timed(lm: modeling.LanguageModel, work: Callable[[], object]) -> tuple[float, int]:
    """Seconds and steps, from an empty prefix cache."""
    lm.flush_cache()
    steps = lm.stats.steps
    return wall_seconds(work), lm.stats.steps - steps


def _share(name: str, ours: tuple[float, int], of_list: tuple[float, int]) -> Figure:
    note = "{:.2f} s in {:,} steps, against {:.2f} s in {:,}".format(*ours, *of_list)
    return Figure(name, of_list[0] / ours[0], "of one list", target=0.9, note=note)


def _best_of_three(
    lm: modeling.LanguageModel, name: str, ours: Callable[[], object], listed: Callable[[], object]
) -> Figure:
    runs = [(_timed(lm, ours), _timed(lm, listed)) for _ in range(3)]
    return _share(name, *map(min, zip(*runs, strict=True)))


def file_job(lm: modeling.LanguageModel, rows: int, words: int = 28, tokens: int = 32) -> Figure:
    """`batch` reads, renders, tokenises and writes. `complete` is given the ids."""
    conversations, options = (
        [[_user(words)] for _ in range(rows)],
        {"max_new_tokens": tokens, "ignore_eos": True},
    )
    ids = lm.tokenizer.apply_chat_template(conversations, add_generation_prompt=True)["input_ids"]
    lm.complete(ids[:2000], **options)
    with tempfile.TemporaryDirectory() as folder:
        data, output = Path(folder, "data.jsonl"), Path(folder, "output.jsonl")
        data.write_text("".join(json.dumps({"id": i, "messages": m}) + "\n" for i, m in enumerate(conversations)))
        del conversations
        ours = _timed(lm, lambda: modeling.batch(lm, data, output, **options))
        assert output.read_text().count('"finish_reason":"length"') == rows
    return _share(
        f"batch, {rows:,} chat rows, {sum(map(len, ids)) // rows} in, {tokens} out",
        ours,
        _timed(lm, lambda: lm.complete(ids, **options)),
    )


def async_calls(lm: modeling.LanguageModel) -> Iterator[Figure]:
    options = {"max_new_tokens": CALL_TOKENS, "ignore_eos": True}
    prompts = [random_tokens(CALL_TOKENS, len(lm.tokenizer)) for _ in range(CALLS)]
    chats = [[_user(CALL_TOKENS * 3 // 4)] for _ in range(CALLS)]

    async def together(call: Callable[..., Any], inputs: Sequence[Any]) -> None:
        await asyncio.gather(*(call(given, **options) for given in inputs))

    yield _best_of_three(
        lm,
        f"{CALLS:,} concurrent acomplete",
        lambda: asyncio.run(together(lm.acomplete, [[prompt] for prompt in prompts])),
        lambda: lm.complete(prompts, **options),
    )
    yield _best_of_three(
        lm,
        f"{CALLS:,} concurrent achat",
        lambda: asyncio.run(together(lm.achat, chats)),
        lambda: lm.chat(chats, **options),
    )


def threads(lm: modeling.LanguageModel) -> Figure:
    """Each conversation in a thread of its own, beside all of them in one call for each turn."""
    scripts = [[_user(TURN_WORDS) for _ in range(TURNS)] for _ in range(THREADS)]

    def converse(scripts: Sequence[list[dict[str, str]]]) -> None:
        chats: list[list[dict[str, str]]] = [[] for _ in scripts]
        for turn in range(TURNS):
            chats = [[*chat, script[turn]] for chat, script in zip(chats, scripts, strict=True)]
            answers = lm.chat(chats, max_new_tokens=TURN_TOKENS, ignore_eos=True)
            chats = [
                [*chat, {"role": "assistant", "content": out.text}] for chat, out in zip(chats, answers, strict=True)
            ]

    with ThreadPoolExecutor(THREADS) as pool:
        return _best_of_three(
            lm,
            f"{THREADS} threads of {TURNS} turns",
            lambda: list(pool.map(converse, ([script] for script in scripts))),
            lambda: converse(scripts),
        )


@contextmanager
def _peak_memory() -> Iterator[list[int]]:
    process, done = psutil.Process(), threading.Event()
    peak = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(0.1):
            peak[0] = max(peak[0], process.memory_info().rss)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(watch)
        try:
            yield peak
        finally:
            done.set()


def memory(lm: modeling.LanguageModel) -> Iterator[Figure]:
    """The process's peak resident memory during a job of each size. A row is a few digits in, and one token out."""
    peaks = []
    for rows in MEMORY_ROWS:
        with tempfile.TemporaryDirectory() as folder:
            data, output = Path(folder, "data.jsonl"), Path(folder, "output.jsonl")
            with data.open("w") as file:
                file.writelines(f'{{"id": {row}, "prompt": "{row}"}}\n' for row in range(rows))
            with _peak_memory() as peak:
                seconds = wall_seconds(lambda: modeling.batch(lm, data, output, chat=False, max_new_tokens=1))  # noqa: B023
            with output.open() as file:
                assert sum('"finish_reason"' in line for line in file) == rows
        peaks.append(peak[0] / 2**20)
        yield Figure(f"peak memory, {rows:,} rows", peaks[-1], "MiB", note=f"{rows / seconds:,.0f} rows/s")
    yield Figure("growth of peak memory", 100 * (peaks[-1] / peaks[0] - 1), "%", target=2, lower_is_better=True)


def load() -> modeling.LanguageModel:
    lm = (
        modeling.from_config(QWEN3_06B)
        if torch.cuda.is_available()
        else modeling.from_config(TINY, max_cache_tokens=16384)
    )
    lm.tokenizer = chat_tokenizer()
    return lm


def run() -> Iterator[Figure]:
    with load() as lm:
        if lm.device.type == "cpu":
            yield from memory(lm)
        else:
            yield from async_calls(lm)
            yield threads(lm)
            yield from (file_job(lm, *sizes) for sizes in FILES)
