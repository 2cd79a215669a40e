"""Sweep results of version 1, which stay in use where they are still right.

That version scored chat data in another way, knew fewer EOS ids, could lose an output's first space, and gave a
checkpoint with no tokenizer the base's.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from modeling.api.text.chat_template import end_of_turn
from modeling.api.text.detokenizer import Continuation, decode
from modeling.api.text.reasoning import reasoning_format
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.matching import match
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.sweep.checkpoints import Saved
from modeling.evaluation.sweep.results import Stored
from modeling.evaluation.sweep.tokenizers import RunTokenizers, config_of
from modeling.evaluation.tasks.task import Task
from modeling.loading.generation import config_eos, load_generation_settings, stored_eos, token_ids
from modeling.loading.tokenizers.tokenizer import tokenize_alike
from modeling.options.loading import CHUNK_TOKENS, LoadOptions

_OPTIONS = (
    *("device", "dtype", "revision", "subfolder", "cache_dir", "local_files_only", "base", "attention"),
    *("attention_options", "kv_pool", "kv_cache_dtype", "max_cache_tokens", "memory_fraction", "chunk_tokens"),
    *("prefix_cache", "graphs", "quantize", "deterministic", "tensor_parallel", "expert_parallel", "data_parallel"),
)
"""The load options that version 1 knew, in its order."""
KEYED_OPTIONS = (*_OPTIONS[:-1], "speculate", "draft_tokens", "implementation", "triton", "draft_revision")
"""The load options in the keys of version 2, in its order."""


def first_version_key(
    task: Task, settings: LoadOptions, option_files: str, machine: Sequence[str], base: Saved
) -> list[Any]:
    """The key of a task without chat, up to the checkpoint's own fingerprint."""
    settings = settings.replace(data_parallel=1)
    old = {name: getattr(settings, name) for name in _OPTIONS}
    stored = old | {"chunk_tokens": settings.chunk_tokens or CHUNK_TOKENS}
    shown = f"Options({', '.join(f'{name}={value!r}' for name, value in stored.items())})"
    if dict(LoadOptions(**old).replace(token=settings.token)) != dict(settings):
        shown = ""
    options = sorted((name, value) for name, value in task.given.items() if name != "shots_from")
    content = f"({task.kind!a}, {options!a}, {_listed(task.shots)}, {_listed(task.examples)})"
    return [hashlib.sha256(content.encode()).hexdigest(), shown, option_files, base.fingerprint, False, *machine]


def _listed(examples: Sequence[Example]) -> str:
    fields = ("place", "answers", "prompt", "messages", "choices")
    reprs = (", ".join(f"{name}={getattr(example, name)!a}" for name in fields) for example in examples)
    return f"[{', '.join(f'Example({text})' for text in reprs)}]"


def migrate(records: list[Record], task: Task, saved: Saved, base: Saved, tokenizers: RunTokenizers) -> Stored | None:
    """Records of version 1 in today's form, or None if they must be computed again."""
    if task.chat:
        return None
    if task.kind != "generate" and not tokenizers.borrowed(saved.source):
        return Stored(records, [])
    tokenizer, notes = tokenizers.of(saved.source)
    if tokenizer is None or (notes and not tokenize_alike(tokenizer, tokenizers.of(base.source)[0])):
        return None
    if task.kind != "generate":
        return Stored(records, notes)
    markers = reasoning_format(tokenizer)
    reasons = any(mark in r["output"] + r["prompt"] for r in records for mark in (markers.start, markers.end))
    if reasons or markers.answer or _drops_spaces(tokenizer) or _ends_earlier(saved, base, tokenizer):
        return None
    records = [
        {**record, **match(example.answers, record["output"], task.options.extract, markers.end)}
        | {"reasoning": "", "content": record["output"]}
        for record, example in zip(records, task.examples, strict=True)
    ]
    return Stored(records, notes + task.doubts(records))


def _drops_spaces(tokenizer: Any) -> bool:
    ids = np.array(tokenizer("a a", add_special_tokens=False)["input_ids"])
    return any(Continuation(tokenizer, ids[:n]).text(ids[n:]) != decode(tokenizer, ids[n:]) for n in range(1, len(ids)))


def _ends_earlier(saved: Saved, base: Saved, tokenizer: Any) -> bool:
    """Whether the EOS ids differ from those of the generation config, with the base's config.json behind it."""
    model = base.source if saved.is_adapter else saved.source
    before, now = (
        set(token_ids(load_generation_settings(model, config_of(source)).eos_token_id, "eos_token_id"))
        for source in (base.source, model)
    )
    now |= {*config_eos(config_of(model), tokenizer), *stored_eos(saved.source)}
    return before != (now | {tokenizer.eos_token_id, end_of_turn(tokenizer)}) - {None}
