"""The rows of a sweep on one task: read from the store as far as they are there, and otherwise computed."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from modeling.api.language_model import LanguageModel, internals
from modeling.errors import ModelingError
from modeling.evaluation.evaluate import Evaluation, summarise
from modeling.evaluation.identity import cache_key, load_key
from modeling.evaluation.metrics.metric import Record, metric_named
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.runner import Reference, load_stored, run_task, stored_indices, trained_in_chat
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import Store, StoredRun, digest
from modeling.evaluation.sweep import migration
from modeling.evaluation.sweep.checkpoints import Checkpoint, fingerprint, history_key
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.evaluation.tasks.task import Task
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import has_tokenizer
from modeling.loading.vision.processor import PROCESSOR_FILES
from modeling.lora.base import Base
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import RankLost, Ranks

REFERENCES = ("base", "baseline")
NO_DRIFT = {"kl": 0.0, "kl_tokens": 1}


class Run(NamedTuple):
    """What the tasks of a sweep share."""

    folder: Path
    rows: list[Checkpoint]
    """The first is what the others are compared with."""
    base: Base | None
    checkpoints: list[Source]
    options: LoadOptions
    all_ranks: Ranks
    drift: bool
    """Whether each row gets its KL divergence from the first."""
    model: SharedModel
    destination: Path
    store: Store
    """Only that of the first rank keeps anything."""


class TaskResults:
    """`old_results` is the folder in which earlier releases kept this task's results."""

    def __init__(self, run: Run, task: Task, old_results: Path) -> None:
        self._run, self._old_results = run, old_results
        self.results: dict[str, Evaluation] = {}
        self.steps = {row.name: row.step for row in run.rows}
        self.failures: dict[str, str] = {}
        self.removed: list[str] = []
        self._rows_by_note: dict[str, list[str]] = {}
        # Several runs may share one output folder, and a run may be moved together with its own.
        self._context = digest(os.path.relpath(run.folder, run.destination), load_key(run.options))
        self.task = self._in_trained_form(task) if task.form_is_open else task
        self._tokenizers = self._run_tokenizers(self.task.chat)
        self._topic = digest("checkpoints", self._context, self.task.settings, _base_fingerprints(run.base))
        """Under it the store lists each checkpoint that it has seen, for when its folder is gone."""

    @property
    def notes(self) -> list[str]:
        return [f"{', '.join(names)}: {note}" for note, names in self._rows_by_note.items()]

    def add(self, checkpoint: Checkpoint, label: str | None) -> None:
        with self._as_row(checkpoint.name):
            if checkpoint.problem:
                raise ModelingError(checkpoint.problem)
            records, notes = self._records(checkpoint, label)
            if self._run.drift and checkpoint is self._run.rows[0]:
                records = spooled({**record, **NO_DRIFT} for record in records)
            self._summarise(checkpoint.name, records, notes)

    def add_removed(self) -> None:
        """The checkpoints that the Trainer has deleted since their results were stored."""
        run, drift_key = self._run, self._drift_key(None)
        self._migrate_removed()
        for name, seen in run.all_ranks.gather("sweep", run.store.facts(self._topic))[0].items():
            if name in self.results or (run.folder / name).exists() or name == "final":
                continue
            if seen["history"] and history_key(run.checkpoints[-1], seen["step"]) not in (None, seen["history"]):
                continue  # It belongs to an earlier training in this folder.
            stored = StoredRun(run.store, seen["key"], cache_key(run.options))
            with self._as_row(name):
                records = load_stored(self.task, stored, run.all_ranks, drift_key) if drift_key else None
                if records := records or load_stored(self.task, stored, run.all_ranks):
                    self._summarise(name, records, ["Its folder is gone, so these are its stored results."])
                    self.steps[name] = seen["step"]
                    self.removed.append(name)
                    self.failures.pop(name, None)
                elif name not in self.failures:
                    self._note(
                        name,
                        [
                            "Its folder is gone, and its stored results lack some of these examples."
                            + self._on_stored_examples(stored)
                        ],
                    )

    def _on_stored_examples(self, stored: StoredRun) -> str:
        """How a removed checkpoint compares with the first row, on the examples that it has."""
        first = self.results.get(self._run.rows[0].name)
        present = stored_indices(self.task, stored, self._run.all_ranks)
        if not (first and present):
            return ""
        subset = self.task.subset(present)
        if not (records := load_stored(subset, stored, self._run.all_ranks)):
            return ""
        name, value = next(iter(summarise(subset, records, []).metrics.items()))
        metric = metric_named(name, first.examples)
        of_first = metric.value(spooled(first.examples[index] for index in present))
        values = f"{metric.show(value)}, against {metric.show(of_first)}"
        return f" On the {len(present):,} that they have, its {name} is {values}."

    @contextmanager
    def _as_row(self, name: str) -> Iterator[None]:
        """A checkpoint that is damaged or still being written must not cost the others."""
        try:
            yield
        except RankLost:
            raise
        except ScorerError as error:
            self.failures[name] = f"{error} The outputs are kept in {self._run.destination}, and need no second run."
        except ModelingError as error:
            self.failures[name] = str(error)
            if name == "baseline":
                raise ModelingError(f"The baseline could not be evaluated. {error}") from error

    def _summarise(self, name: str, records: Sequence[Record], notes: Sequence[str]) -> None:
        result = self.results[name] = summarise(self.task, records, notes)
        self._note(name, result.notes[len(self.task.notes) :])

    def _note(self, name: str, notes: Iterable[str]) -> None:
        for note in notes:
            self._rows_by_note.setdefault(note, []).append(name)

    def _run_tokenizers(self, chat: bool) -> RunTokenizers:
        return RunTokenizers(self._run.base, [*self._run.checkpoints, Source(self._run.folder)], chat)

    def _in_trained_form(self, task: Task) -> Task:
        """The last checkpoint shows the form for all rows. If it has diverged, the middle one does, or the first."""
        run, tokenizers = self._run, self._run_tokenizers(chat=True)
        untried = [row for row in run.rows if row.name not in REFERENCES]
        for share in (1, 0.5, 0):
            while untried:
                checkpoint = untried.pop(round(share * (len(untried) - 1)))
                try:
                    chat = self._trained_in_chat(checkpoint, tokenizers, task)
                except RankLost:
                    raise
                except ModelingError:  # Its own row will say why.
                    continue
                if chat is not None:
                    return task.in_form(chat)
                break
        return task.in_form(False)

    def _trained_in_chat(self, checkpoint: Checkpoint, tokenizers: RunTokenizers, task: Task) -> bool | None:
        run = self._run
        with run.all_ranks.fail_together(checkpoint.name):
            fingerprints = self._fingerprints(checkpoint, tokenizers, task)
            topic = digest("form", self._context, task.trial_key, checkpoint.name, fingerprints)
            has_template = getattr(tokenizers.of(checkpoint.source)[0], "chat_template", None)
        if not has_template:
            return False
        if not (known := run.all_ranks.gather("sweep", run.store.facts(topic))[0]):
            known = {"chat": trained_in_chat(self._load(checkpoint, tokenizers, task)[0], task)}
            run.store.remember(topic, known)
        return known["chat"]

    def _load(self, checkpoint: Checkpoint, tokenizers: RunTokenizers, task: Task) -> tuple[LanguageModel, list[str]]:
        """The model with `checkpoint` in it, and notes on a tokenizer that it took from the run."""
        with self._run.all_ranks.fail_together(checkpoint.name):
            tokenizer, notes = tokenizers.of(checkpoint.source)
        with self._run.all_ranks.fail_together(checkpoint.name):
            lm = self._run.model.load_checkpoint(checkpoint, tokenizer)
            if task.has_images:
                adapters = internals(lm).adapters
                adapters.set_processor(adapters.stored_processor(tokenizers.processor_of(checkpoint.source)))
        return lm, notes

    def _records(self, checkpoint: Checkpoint, label: str | None) -> tuple[Sequence[Record], list[str]]:
        run, task = self._run, self.task
        with run.all_ranks.fail_together(checkpoint.name):
            fingerprints = self._fingerprints(checkpoint, self._tokenizers, task)
            drift_key = self._drift_key(checkpoint)
            stored = StoredRun(
                run.store, digest(self._context, task.settings, checkpoint.name, fingerprints), cache_key(run.options)
            )
            if checkpoint.name not in REFERENCES:
                seen = {
                    "step": checkpoint.step,
                    "key": stored.key,
                    "history": history_key(checkpoint.source, checkpoint.step),
                }
                run.store.remember(self._topic, {checkpoint.name: seen})
            self._migrate(checkpoint, stored, drift_key)
        if records := load_stored(task, stored, run.all_ranks, drift_key):
            return records, run.all_ranks.gather("sweep", stored.notes)[0]
        lm, tokenizer_notes = self._load(checkpoint, self._tokenizers, task)
        stored.add_notes(tokenizer_notes)
        reference = self._reference(checkpoint, drift_key) if drift_key else None
        records, notes = run_task(lm, task, label, stored, reference)
        return records, list(dict.fromkeys([*tokenizer_notes, *notes]))

    def _fingerprints(self, checkpoint: Checkpoint, tokenizers: RunTokenizers, task: Task) -> list[Any]:
        """What changes when a file of `checkpoint` does. For a plain model, they are as version 2 had them."""
        needs_base = checkpoint.is_adapter or not has_tokenizer(checkpoint.source)
        base = checkpoint.base if checkpoint.is_adapter else self._run.base
        processor_source = tokenizers.processor_of(checkpoint.source) if task.has_images else None
        processor = [
            ascii(processor_source.json(file))
            for file in PROCESSOR_FILES
            if processor_source and file in processor_source
        ]
        fingerprints = [
            fingerprint(base.weights) if base and needs_base else None,
            tokenizers.fallback_fingerprint(checkpoint.source),
        ]
        is_plain = not (checkpoint.base and (checkpoint.base.merged or checkpoint.base.quantize))
        return [
            *fingerprints,
            fingerprint(checkpoint.source),
            *processor,
            *([] if is_plain else _base_fingerprints(checkpoint.base)),
        ]

    def _drift_key(self, checkpoint: Checkpoint | None) -> str | None:
        first = self._run.rows[0]
        if not self._run.drift or checkpoint is first:
            return None
        return digest(first.name, self._fingerprints(first, self._tokenizers, self.task))

    def _reference(self, checkpoint: Checkpoint, key: str) -> Reference | None:
        first = self._run.rows[0]
        try:
            with self._run.all_ranks.fail_together(checkpoint.name):
                return Reference(key, self._run.model.load_reference(first, self._tokenizers.of(first.source)[0]))
        except RankLost:
            raise
        except ModelingError as error:
            self._note(checkpoint.name, [f"Drift was not measured. {error}"])
            return None

    def _old_result(self, name: str) -> migration.OldResult | None:
        old = migration.read_old_result(self._old_results / f"{name}.json") if self._run.store.path else None
        return old if old and old.is_of(self.task, self._run.options) else None

    def _migrate(self, checkpoint: Checkpoint, stored: StoredRun, drift_key: str | None) -> None:
        if not (old := self._old_result(checkpoint.name)):
            return
        task = self.task
        first = self._run.rows[0]
        fingerprints = self._fingerprints(checkpoint, self._tokenizers, self.task)
        if old.version == 1:
            base = self._run.base.weights if self._run.base else first.source
            holds = len(fingerprints) == 3 and migration.holds_for(old, task, checkpoint, base, self._tokenizers)
        else:
            of_first = self._fingerprints(first, self._tokenizers, task)
            row_prints = old.fingerprints(task)[: len(fingerprints)]
            drift_fingerprints = old.fingerprints(task)[len(fingerprints) :]
            holds, drift_key = row_prints == fingerprints, drift_key if drift_fingerprints == of_first else None
        records = migration.stored_records(old, task, drift_key) if holds else {}
        present = stored.get([task.key(index) for index in range(len(old.records))])
        stored.put({key: record for key, record in records.items() if key not in present})
        stored.add_notes(
            [*self._tokenizers.of(checkpoint.source)[1], *migration.notes_that_hold(old)] if records else []
        )
        if len(records | present) < len(old.records):
            self._note(
                checkpoint.name, ["Results that an earlier version stored no longer hold, and were computed again."]
            )

    def _migrate_removed(self) -> None:
        """The files of a removed checkpoint cannot be compared any more, but those of its base can."""
        run, task = self._run, self.task
        listed, of_base = run.store.facts(self._topic), run.base and fingerprint(run.base.weights)
        for path in sorted(self._old_results.glob("checkpoint-*.json")):
            name, step = path.stem, re.fullmatch(r"checkpoint-(\d+)", path.stem)
            if not step or name in listed or (run.folder / name).exists() or not (old := self._old_result(name)):
                continue
            if old.version == 1:
                holds = not (task.chat or task.generates) and of_base in (None, old.key[3])
            else:
                holds = old.fingerprints(task)[0] in (None, of_base)
            if holds and not (run.base and (run.base.merged or run.base.quantize)):
                stored = StoredRun(run.store, digest(self._context, task.settings, name, old.key))
                stored.put(migration.stored_records(old, task, None))
                run.store.remember(self._topic, {name: {"step": int(step[1]), "key": stored.key, "history": None}})


def _base_fingerprints(base: Base | None) -> list[Any]:
    return [*map(fingerprint, base.folders), base.quantize] if base else []
