"""What speculation and structured output cost on the GPU, on Llama-3.1-8B's shape.

Random weights say nothing about acceptance, so the drafts here are wrong. `speculation_cpu` measures acceptance.
"""

import json
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import ByteLevelBPETokenizer
from transformers import PreTrainedTokenizerFast

import modeling
from benchmarks.measure import Figure, ceilings, random_tokens, wall_seconds
from benchmarks.shapes import LLAMA_8B
from modeling.speculation import Drafter, DraftRequest, Drafts

EAGLE3 = {**LLAMA_8B, "num_hidden_layers": 1, "draft_vocab_size": 32000}
NEW = 128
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


def run() -> Iterator[Figure]:
    ceilings()
    modeling.registry.register_drafter("wrong", Wrong)
    with modeling.from_config(LLAMA_8B) as lm:
        steps = {requests: _step(lm, requests) for requests in (1, 8)}
        calls = {requests: _call(lm, requests) for requests in (1, 8, 64, 256)}
        lm.tokenizer = _tokenizer()
        free, constrained = _call(lm, 64), _call(lm, 64, json_schema=PEOPLE)
        note = f"{64 * NEW / constrained:,.0f} tok/s, tokenizer of {len(lm.tokenizer):,}"
        yield Figure("JSON schema, batch 64", free / constrained, "of free rate", target=0.95, note=note)
    with tempfile.TemporaryDirectory() as head:
        Path(head, "config.json").write_text(json.dumps(EAGLE3))
        for name, drafter, targets in (
            ("3 drafts", "wrong", {1: 1.1, 8: 1.2}),
            ("3 by EAGLE-3", head, {1: 1.35, 8: None}),
        ):
            with modeling.from_config(LLAMA_8B, speculate=drafter, draft_tokens=3) as lm:
                for requests, target in targets.items():
                    seconds = _step(lm, requests)
                    note = f"{seconds * 1e3:.2f} ms against {steps[requests] * 1e3:.2f}"
                    ratio = seconds / steps[requests]
                    yield Figure(f"step with {name}, batch {requests}", ratio, "plain steps", None, target, True, note)
        with modeling.from_config(LLAMA_8B, speculate=head) as lm:
            for requests, plain in calls.items():
                share = plain / _call(lm, requests)
                note = f"{lm.stats.accepted_tokens} of {lm.stats.drafted_tokens} drafts accepted so far"
                yield Figure(f"useless EAGLE-3, batch {requests}", share, "of plain rate", target=0.97, note=note)
