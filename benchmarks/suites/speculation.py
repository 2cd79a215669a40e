"""What speculation and structured output cost on the GPU.

Random weights say nothing about acceptance, so the drafts here are wrong. `speculation_cpu` measures acceptance.
"""

import json
import tempfile
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import modeling
from benchmarks import vllm_peer, vllm_rounds
from benchmarks.measure import Figure, ceilings, free_memory, random_tokens, wall_seconds
from benchmarks.shapes import DSPARK_8B, LLAMA_8B, QWEN3_8B, QWEN35_9B
from modeling.speculation import Drafter, DraftRequest, Drafts

EAGLE3 = {**LLAMA_8B, "num_hidden_layers": 1, "draft_vocab_size": 32000}
NEW = 128
PUBLISHED_TOKENS_A_STEP = 6.17
"""DSpark on Qwen3-8B and GSM8K at temperature 1, from table 1 of its paper."""
PERSON = {"type": "object", "properties": {"name": {"type": "string"}, "age": {"type": "integer"}}}
PEOPLE = {"type": "array", "items": PERSON | {"required": ["name", "age"]}, "minItems": NEW}


class Wrong(Drafter):
    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        counts = np.array([request.limit for request in requests])
        return Drafts(counts, np.full((len(requests), counts.max()), 5, np.int32))


def _seconds(lm: modeling.LanguageModel, requests: int, new: int, **options: Any) -> float:
    prompts = [random_tokens(128, 40000) for _ in range(requests)]
    return wall_seconds(lambda: lm.complete(prompts, max_new_tokens=new, **options or {"ignore_eos": True}))


def _call(lm: modeling.LanguageModel, requests: int, **options: Any) -> float:
    """The better of two calls, the first of which captures CUDA graphs."""
    return min(_seconds(lm, requests, NEW, **options) for _ in range(2))


def _step(lm: modeling.LanguageModel, requests: int) -> float:
    """A call less a short one, which has the same prefill and the same last steps."""
    whole, short = _call(lm, requests), min(_seconds(lm, requests, 16) for _ in range(2))
    return (whole - short) / (NEW - 16)


def _tokenizer() -> PreTrainedTokenizerFast:
    """A tokenizer of the model's size, on which the cost of a mask depends. It is trained on two libraries' source."""
    folders = [Path(str(package.__file__)).parent for package in (torch, transformers)]
    texts = (file.read_text() for folder in folders for file in sorted(folder.rglob("*.py")))
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts, LLAMA_8B["vocab_size"], 1, False, ["<pad>", "<s>", "</s>"])
    with tempfile.NamedTemporaryFile() as file:
        tokenizer.save(file.name)
        return PreTrainedTokenizerFast(tokenizer_file=file.name, eos_token="</s>")


@contextmanager
def _folder_of(config: Mapping[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        yield folder


def _rounds(
    name: str, shape: Mapping[str, Any], plain: Mapping[int, float], targets: Mapping[int, float | None], **options: Any
) -> Generator[Figure, None, dict[int, float]]:
    """The time of a whole round, drafting and verifying, by the number of requests."""
    with modeling.from_config(shape, **options) as lm:
        seconds = {requests: _step(lm, requests) for requests in targets}
        accepted = f"{lm.stats.accepted_tokens} of {lm.stats.drafted_tokens} drafts accepted"
    for requests, target in targets.items():
        note = f"{seconds[requests] * 1e3:.2f} ms against {plain[requests] * 1e3:.2f}; {accepted}"
        yield Figure(
            f"{name}, batch {requests}", seconds[requests] / plain[requests], "plain steps", None, target, True, note
        )
    return seconds


def _useless(name: str, shape: Mapping[str, Any], plain: Mapping[int, float], head: str) -> Iterator[Figure]:
    with modeling.from_config(shape, speculate=head) as lm:
        for requests, seconds in plain.items():
            share = seconds / _call(lm, requests)
            note = f"{lm.stats.accepted_tokens} of {lm.stats.drafted_tokens} drafts accepted so far"
            yield Figure(f"useless {name}, batch {requests}", share, "of plain rate", target=0.97, note=note)


def _plain(lm: modeling.LanguageModel) -> tuple[dict[int, float], dict[int, float]]:
    """The seconds of a step, and of a call."""
    return {requests: _step(lm, requests) for requests in (1, 8)}, {n: _call(lm, n) for n in (1, 8, 64, 256)}


def eagle3() -> Iterator[Figure]:
    modeling.registry.register_drafter("wrong", Wrong)
    with modeling.from_config(LLAMA_8B) as lm:
        steps, calls = _plain(lm)
        lm.tokenizer = _tokenizer()
        free, constrained = _call(lm, 64), _call(lm, 64, json_schema=PEOPLE)
        note = f"{64 * NEW / constrained:,.0f} tok/s, tokenizer of {len(lm.tokenizer):,}"
        yield Figure("JSON schema, batch 64", free / constrained, "of free rate", target=0.95, note=note)
    yield from _rounds("3 drafts", LLAMA_8B, steps, {1: 1.1, 8: 1.2}, speculate="wrong", draft_tokens=3)
    with _folder_of(EAGLE3) as head:
        yield from _rounds("3 by EAGLE-3", LLAMA_8B, steps, {1: 1.35, 8: None}, speculate=head, draft_tokens=3)
        yield from _useless("EAGLE-3", LLAMA_8B, calls, head)


def dspark() -> Iterator[Figure]:
    with modeling.from_config(QWEN3_8B) as lm:
        steps, calls = _plain(lm)
    with _folder_of(DSPARK_8B) as head:
        ours = yield from _rounds("7 by DSpark", QWEN3_8B, steps, {1: 1.45, 8: 1.6}, speculate=head, draft_tokens=7)
        note = f"a projection, at the published {PUBLISHED_TOKENS_A_STEP} tokens a step"
        yield Figure("DSpark, batch 1", PUBLISHED_TOKENS_A_STEP / ours[1], "tok/s", target=820, note=note)
        yield from _useless("DSpark", QWEN3_8B, calls, head)
    if version := vllm_peer.installed_version():
        free_memory()
        for requests, seconds in vllm_rounds.seconds(list(ours)).items():
            note = f"vLLM {version} {seconds * 1e3:.2f} ms"
            yield Figure(
                f"7 by DSpark, batch {requests}", seconds / ours[requests], "times vLLM", target=1.25, note=note
            )


def mtp() -> Iterator[Figure]:
    with modeling.from_config(QWEN35_9B) as lm:
        steps = {requests: _step(lm, requests) for requests in (1, 8)}
    yield from _rounds("3 by Qwen3.5's MTP", QWEN35_9B, steps, {1: 1.35, 8: None}, speculate="mtp", draft_tokens=3)


def run() -> Iterator[Figure]:
    ceilings()
    for part in (eagle3, dspark, mtp):
        yield from part()
