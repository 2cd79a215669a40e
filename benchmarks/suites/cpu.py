"""The CPU beside llama.cpp, where that is present, and beside transformers. It needs an idle machine."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import modeling
from benchmarks import llama_cpp_peer
from benchmarks.measure import Figure, random_tokens, wall_seconds
from benchmarks.shapes import LLAMA_1B, QWEN35_08B, SMOLLM2_135M
from benchmarks.suites.evaluation import save_lora

PREFILL, PROMPT, NEW, BATCH = 512, 128, 64, 16
WORKLOADS = ("prefill", "1 request", f"{BATCH} requests")
SHAPES = {"135M": SMOLLM2_135M, "1B": LLAMA_1B}
CASES = {
    "default": ({}, "BF16", (0.6, 1.0, 0.8)),
    "bfloat16": ({"dtype": "bfloat16"}, "BF16", (1.4, 1.0, 1.4)),
    "int8": ({"dtype": "bfloat16", "quantize": "int8"}, "Q8_0", (2.0, 0.85, 2.0)),
    "int4": ({"dtype": "bfloat16", "quantize": "int4"}, "Q4_0", (1.2, 0.75, 1.2)),
}
"""Our options, llama.cpp's kind of weights, and the ratio that we aim for in each workload."""
README_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

load = partial(modeling.from_config, device="cpu", max_cache_tokens=8192)


def _rates(lm: modeling.LanguageModel) -> tuple[list[float], str]:
    """Tokens a second in each workload, and a note that shows whether the process had its cores."""

    def prompts(count: int, length: int) -> list[list[int]]:
        return [random_tokens(length, lm.config.vocab_size) for _ in range(count)]

    def seconds(batch: list[list[int]], new: int) -> float:
        return wall_seconds(lambda: lm.complete(batch, max_new_tokens=new, ignore_eos=True))

    def decoding(count: int, repeats: int) -> float:
        """The prompts are cached but for their last token, so every step is a decode step, and sampling counts."""
        batch = prompts(count, PROMPT)
        seconds(batch, 1)
        return count * NEW / min(seconds(batch, NEW) for _ in range(repeats))

    seconds(prompts(1, PROMPT), 2)
    start, used = time.perf_counter(), time.process_time()
    rates = [PREFILL / min(seconds(prompts(1, PREFILL), 1) for _ in range(2)), decoding(1, 2), decoding(BATCH, 1)]
    return rates, f"{(time.process_time() - used) / (time.perf_counter() - start):.2f} cores"


def beside_llama_cpp(name: str, shape: Mapping[str, Any]) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        source, peers = Path(folder, "source.gguf"), dict[str, list[float]]()
        if llama_cpp_peer.is_present():
            llama_cpp_peer.write_model(source, shape)
        for case, (options, kind, ratios) in CASES.items():
            if source.exists() and kind not in peers:
                peers[kind] = llama_cpp_peer.rates(source, kind, torch.get_num_threads(), PREFILL, PROMPT, NEW, BATCH)
            with load(shape, **options) as lm:
                rates, cores = _rates(lm)
            for workload, rate, ratio, peer in zip(WORKLOADS, rates, ratios, peers.get(kind, [0] * 3), strict=True):
                note = f"{rate / peer:.2f} times llama.cpp's {peer:.1f} in {kind}" if peer else "llama.cpp is not here"
                target = ratio * peer or None
                yield Figure(f"{name}, {case}, {workload}", rate, "tok/s", target=target, note=f"{note}; {cores}")


def adapter_cost(name: str, shape: Mapping[str, Any]) -> Iterator[Figure]:
    """Calls with and without the adapter take turns."""
    with load(shape) as lm, tempfile.TemporaryDirectory() as folder:
        with load(shape) as twin:  # A model whose modules have been handed out records its graphs anew in each call.
            save_lora(twin, Path(folder))
        adapter = lm.load_adapter(folder)

        def seconds(count: int, length: int, new: int, adapter: str | None) -> float:
            batch = [random_tokens(length, lm.config.vocab_size) for _ in range(count)]
            return wall_seconds(lambda: lm.complete(batch, max_new_tokens=new, ignore_eos=True, adapter=adapter))

        for workload, sizes in zip(WORKLOADS, [(1, PREFILL, 1), (1, 1, 32), (BATCH, 1, 16)], strict=True):
            adapted, base = map(
                min, zip(*((seconds(*sizes, adapter), seconds(*sizes, None)) for _ in range(5)), strict=True)
            )
            cost = 100 * (adapted / base - 1)
            yield Figure(f"{name}, rank-16 adapter, {workload}", cost, "% more time", target=15, lower_is_better=True)


def _beside_transformers(name: str, ours: Callable[[], object], peer: Callable[[], object]) -> Figure:
    seconds, peer_seconds = wall_seconds(ours), wall_seconds(peer)
    note = f"{peer_seconds / seconds:.1f} times as fast as transformers' {peer_seconds:.1f} s"
    return Figure(name, seconds, "s", lower_is_better=True, note=note)


def hybrid() -> Iterator[Figure]:
    """Whole calls in float32."""
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**QWEN35_08B), dtype=torch.float32).eval()
    with load(QWEN35_08B) as lm:

        def calls(count: int, length: int, new: int) -> tuple[Callable[[], object], Callable[[], object]]:
            ids = torch.tensor([random_tokens(length, lm.config.vocab_size) for _ in range(count)])
            lengths = {"max_new_tokens": new, "min_new_tokens": new}
            return (
                lambda: lm.complete(ids.tolist(), max_new_tokens=new, ignore_eos=True),
                lambda: peer.generate(
                    ids, attention_mask=torch.ones_like(ids), do_sample=False, pad_token_id=0, **lengths
                ),
            )

        for warm_up in calls(1, 32, 2):
            warm_up()
        for workload, sizes in zip(WORKLOADS, [(1, PREFILL, 1), (1, 16, 32), (BATCH, 16, 16)], strict=True):
            yield _beside_transformers(f"Qwen3.5-0.8B, {workload}", *calls(*sizes))


@torch.no_grad()
def _sweep_with_peft(run: Path) -> None:
    """The base and each checkpoint score every choice, in batches of 32."""
    from peft import PeftModel

    tokenizer = AutoTokenizer.from_pretrained(README_MODEL, padding_side="left")
    rows = map(json.loads, (run / "held_out.jsonl").read_text().splitlines())
    texts = [f"{row['question']} {choice}" for row in rows for choice in row["choices"]]
    base = AutoModelForCausalLM.from_pretrained(README_MODEL, dtype=torch.float32)
    for checkpoint in (None, *run.glob("checkpoint-*")):
        model = PeftModel.from_pretrained(base, checkpoint) if checkpoint else base
        for first in range(0, len(texts), 32):
            batch = tokenizer(texts[first : first + 32], padding=True, return_tensors="pt")
            logits = model(**batch, logits_to_keep=3, use_cache=False).logits[:, :-1]
            logits.log_softmax(-1).gather(-1, batch.input_ids[:, -2:, None])
        base = model.unload() if checkpoint else base


def readme_sweep() -> Iterator[Figure]:
    """Loading is included. The run is cut short, which leaves as many checkpoints."""
    with tempfile.TemporaryDirectory() as folder:
        run, example = Path(folder), Path(__file__).parents[2] / "examples" / "train_lora.py"
        subprocess.run([sys.executable, example, run, "--steps", "6"], check=True, capture_output=True)
        ours = partial(modeling.sweep, run, run / "held_out.jsonl", device="cpu")
        yield _beside_transformers("the README's sweep", ours, partial(_sweep_with_peft, run))


def run() -> Iterator[Figure]:
    for name, shape in SHAPES.items():
        yield from beside_llama_cpp(name, shape)
    yield from adapter_cost("135M", SMOLLM2_135M)
    yield from hybrid()
    yield from readme_sweep()
