"""Brings the sweep results of versions 1 and 2 into the store. Their files, one for each row, stay as they are.

Version 1 scored chat data in another way, knew fewer EOS ids, could lose an output's first space, and gave a checkpoint
with no tokenizer the base's. Both cut outputs at 64 tokens by default. Records that are wrong by that are left out.
"""

import hashlib
import importlib.util
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from modeling.api.text.chat_template import end_of_turn
from modeling.api.text.detokenizer import Continuation, decode
from modeling.api.text.reasoning import reasoning_format
from modeling.api.text.structured_output import checked_grammar
from modeling.evaluation.data.examples import Example
from modeling.evaluation.identity import machine, option_files
from modeling.evaluation.metrics.metric import Record, samples_of
from modeling.evaluation.sweep.checkpoints import Checkpoint, fingerprint
from modeling.evaluation.sweep.tokenizers import RunTokenizers, config_of
from modeling.evaluation.tasks.task import Task
from modeling.loading.generation import config_eos, load_generation_settings, stored_eos, token_ids
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import tokenize_alike
from modeling.options.loading import CHUNK_TOKENS, LoadOptions
from modeling.options.sampling import CONSTRAINTS

_OPTIONS_1 = (
    *("device", "dtype", "revision", "subfolder", "cache_dir", "local_files_only", "base", "attention"),
    *("attention_options", "kv_pool", "kv_cache_dtype", "max_cache_tokens", "memory_fraction", "chunk_tokens"),
    *("prefix_cache", "graphs", "quantize", "deterministic", "tensor_parallel", "expert_parallel", "data_parallel"),
)
_OPTIONS_2 = (*_OPTIONS_1[:-1], "speculate", "draft_tokens", "implementation", "triton", "draft_revision")
"""The load options in the keys of each version, in its order."""
_FIELDS_1 = ("place", "answers", "prompt", "messages", "choices")
_FIELDS_2 = (*_FIELDS_1, "replies", "preamble", "variables")
"""The fields of an example in the keys of each version."""
_OLD_DEFAULTS = {"chat": False, "max_new_tokens": 64}


class OldResult(NamedTuple):
    version: int
    key: list[Any]
    records: list[Record]
    notes: list[str]

    def is_of(self, task: Task, options: LoadOptions) -> bool:
        """Whether it was made from the task's first examples, under these options and on this machine."""
        version, key = self.version, self.key
        if len(key) < 8 or len(self.records) > len(task.examples) or key[2] != ascii(option_files(options)):
            return False
        uses_trl = task.options.turns == "all" and importlib.util.find_spec("trl")
        libraries = [*machine(options), *([metadata.version("trl")] if uses_trl else [])]
        on_this_machine = key[5 if version == 1 else 3 :][: len(libraries)] == libraries
        return on_this_machine and key[1] in _shown_options(options, version) and key[0] in self._task_keys(task)

    def fingerprints(self, task: Task) -> list[Any]:
        """In a key of version 2, the fingerprints of the row's files, and then of the row that drift is from."""
        return self.key[6 + bool(task.options.turns == "all" and importlib.util.find_spec("trl")) :]

    def _task_keys(self, task: Task) -> Iterator[str]:
        """An option that now has to be named may have been the default."""
        fields = _FIELDS_1 if self.version == 1 else _FIELDS_2
        examples = f"{_listed(task.shots, fields)}, {_listed(task.examples[: len(self.records)], fields)}"
        given = task.given | dict.fromkeys(task.given.keys() & CONSTRAINTS, checked_grammar(task.given))
        for unnamed in ((), ("chat",), ("max_new_tokens",), tuple(_OLD_DEFAULTS)):
            if all(given.get(name) == _OLD_DEFAULTS[name] for name in unnamed):
                left_out = ("shots_from", "scorer", "judge", "group_by", "pass_at", *unnamed)
                settings = sorted((name, value) for name, value in given.items() if name not in left_out)
                form = "" if self.version == 1 else f"{task.chat}, "
                yield hashlib.sha256(f"({task.kind!a}, {form}{settings!a}, {examples})".encode()).hexdigest()


def read_old_result(path: Path) -> OldResult | None:
    """The result in a file, if it is as it was written."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        content = json.loads(path.read_bytes())
        checksum = hashlib.sha256(json.dumps(content["examples"]).encode()).hexdigest()
        if content["checksum"] == checksum and content["version"] in (1, 2):
            notes = list(map(str, content.get("notes", [])))
            return OldResult(content["version"], list(content["key"]), content["examples"], notes)
    return None


def _listed(examples: Sequence[Example], fields: Sequence[str]) -> str:
    reprs = (", ".join(f"{name}={getattr(example, name)!a}" for name in fields) for example in examples)
    return f"[{', '.join(f'Example({text})' for text in reprs)}]"


def _shown_options(options: LoadOptions, version: int) -> Iterator[str]:
    """The text that stood for the load options. An integer that was given for a float was shown as such."""
    values, defaults = dict(options) | {"data_parallel": 1}, dict(LoadOptions())
    names = _OPTIONS_1 if version == 1 else _OPTIONS_2
    if any(values[name] != defaults[name] for name in values.keys() - {*names, "token"}):
        return
    values["chunk_tokens"], defaults["chunk_tokens"] = values["chunk_tokens"] or CHUNK_TOKENS, CHUNK_TOKENS
    values["memory_fraction"], defaults["memory_fraction"] = options.cache_fraction, LoadOptions().cache_fraction
    for shown in (values, values | {"memory_fraction": 1}) if options.memory_fraction == 1 else (values,):
        if version == 1:
            yield f"Options({', '.join(f'{name}={shown[name]!r}' for name in names)})"
        else:
            yield repr({name: shown[name] for name in names if shown[name] != defaults[name]})


def holds_for(old: OldResult, task: Task, checkpoint: Checkpoint, base: Source, tokenizers: RunTokenizers) -> bool:
    """Whether a result of version 1 is of these files, and would be the same today."""
    if task.chat or [old.key[3], old.key[-1]] != [fingerprint(base), fingerprint(checkpoint.source)]:
        return False
    if not task.generates and not tokenizers.fallback_fingerprint(checkpoint.source):
        return True
    tokenizer, borrowed = tokenizers.of(checkpoint.source)
    if tokenizer is None or (borrowed and not tokenize_alike(tokenizer, tokenizers.of(base)[0])):
        return False
    if not task.generates:
        return True
    markers = reasoning_format(tokenizer)
    reasons = any(mark in r["output"] + r["prompt"] for r in old.records for mark in (markers.start, markers.end))
    return not (reasons or markers.answer or _drops_spaces(tokenizer) or _ends_earlier(checkpoint, base, tokenizer))


def stored_records(old: OldResult, task: Task, drift_key: str | None) -> dict[bytes, Record]:
    """The records as the store keeps them, by the key of their example."""
    records: dict[bytes, Record] = {}
    for index, record in enumerate(old.records):
        stored = {name: value for name, value in record.items() if name not in ("place", "images", "kl", "kl_tokens")}
        if task.generates:
            stored = {"samples": [_sample(sample, task.options.max_new_tokens) for sample in samples_of(record)]}
            if task.options.max_new_tokens is None and any("cut_by" in sample for sample in stored["samples"]):
                continue
        if drift_key and "kl" in record:
            stored["drift"] = {drift_key: {"kl": record["kl"], "kl_tokens": record["kl_tokens"]}}
        records[task.key(index)] = stored
    return records


def notes_that_hold(old: OldResult) -> list[str]:
    """The notes on the chat template. Those that count outputs or name a tokenizer are made anew."""
    return [note for note in old.notes if note.startswith(("The chat template", "The assistant's turns"))]


def _sample(old: Mapping[str, Any], limit: int | None) -> dict[str, Any]:
    limit = limit or _OLD_DEFAULTS["max_new_tokens"]
    sample = {"reasoning": "", "content": old["output"], "room": limit}
    sample = {name: old.get(name, sample.get(name)) for name in ("output", "finish_reason", *sample)}
    is_cut = sample["finish_reason"] == "length" and sample["room"] == limit
    return sample | ({"cut_by": "max_new_tokens"} if is_cut else {})


def _drops_spaces(tokenizer: Any) -> bool:
    ids = np.array(tokenizer("a a", add_special_tokens=False)["input_ids"])
    return any(Continuation(tokenizer, ids[:n]).text(ids[n:]) != decode(tokenizer, ids[n:]) for n in range(1, len(ids)))


def _ends_earlier(checkpoint: Checkpoint, base: Source, tokenizer: Any) -> bool:
    """Whether the EOS ids differ from those of the generation config, with the base's config.json behind it."""
    model = base if checkpoint.is_adapter else checkpoint.source
    before, now = (
        set(token_ids(load_generation_settings(model, config_of(source)).eos_token_id, "eos_token_id"))
        for source in (base, model)
    )
    now |= {*config_eos(config_of(model), tokenizer), *stored_eos(checkpoint.source)}
    return before != (now | {tokenizer.eos_token_id, end_of_turn(tokenizer)}) - {None}
