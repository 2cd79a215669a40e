"""The rows of a sweep: the checkpoints of one run, with those that are gone or that an earlier release evaluated."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.evaluate import summarise
from modeling.evaluation.identity import cache_key, load_key
from modeling.evaluation.metrics.metric import metric_named
from modeling.evaluation.runner import load_stored, stored_indices
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import StoredRun, digest
from modeling.evaluation.sweep import migration
from modeling.evaluation.sweep.checkpoints import (
    Checkpoint,
    base_fingerprints,
    fingerprint,
    history_key,
    logged_losses,
    notes_on_base,
)
from modeling.evaluation.sweep.results import REFERENCES, TaskResults, Workspace
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.evaluation.tasks.task import Task
from modeling.loading.source import Source
from modeling.lora.base import Base
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import RankLost


class Run(NamedTuple):
    """A Trainer's output folder, and the options that its checkpoints are loaded with."""

    folder: Path
    base: Base | None
    checkpoints: list[Source]
    options: LoadOptions


class RunResults(TaskResults):
    """`old_results` is the folder in which earlier releases kept this task's results."""

    row_kind = "checkpoint"

    def __init__(self, workspace: Workspace, task: Task, run: Run, old_results: Path) -> None:
        super().__init__(workspace, task)
        self._run, self._old_results, self.subject = run, old_results, str(run.folder)
        # Several runs may share one output folder, and a run may be moved together with its own.
        self._context = digest(os.path.relpath(run.folder, workspace.destination), load_key(run.options))
        folders = [*run.checkpoints, Source(run.folder)]
        self._tokenizers_by_chat = {chat: RunTokenizers(run.base, folders, chat) for chat in (False, True)}
        self.task = self._with_detected_chat(task) if task.detects_chat else task
        self._listing = digest("checkpoints", self._context, self.task.settings, base_fingerprints(run.base))
        """Under it the store lists each checkpoint that it has seen, for when its folder is gone."""

    def names(self) -> list[str]:
        if self.failures and (self.results.keys() <= set(REFERENCES) or "baseline" in self.failures):
            raise ModelingError("No checkpoint could be evaluated. {}: {}".format(*next(iter(self.failures.items()))))
        return sorted(self.results, key=lambda name: (name not in REFERENCES, self.steps[name], name == "final"))

    def order(self) -> list[Checkpoint]:
        """Full weights overwrite the base's, so they come after all the adapters."""
        return sorted(self.workspace.rows, key=lambda row: (row.name not in REFERENCES, not row.is_adapter))

    @property
    def notes(self) -> list[str]:
        first, rows, notes = self.names()[0], self.workspace.rows, []
        if rows[0].name not in REFERENCES:
            notes.append(f"The run does not name its base, so {first} stands in for it. Pass --base to include it.")
        elif first != rows[0].name:
            notes.append(f"The base could not be evaluated, so {first} stands in for it.")
        return [*notes, *notes_on_base(self._run.base, rows, self._run.options), *super().notes]

    def logged_losses(self) -> dict[str, list[tuple[float, float]]]:
        folders = (self._run.folder / row.name for row in self.workspace.rows)
        return logged_losses([*filter(os.path.isdir, folders), self._run.folder])

    def _is_indispensable(self, name: str) -> bool:
        return name == "baseline"

    def _tokenizers(self, row: Checkpoint, chat: bool) -> RunTokenizers:
        return self._tokenizers_by_chat[chat]

    def _model_key(self, row: Checkpoint, task: Task, chat: bool) -> list[Any]:
        return [self._context, row.name, self._fingerprints(row, task, chat)]

    def _stored_run(self, row: Checkpoint, task: Task) -> StoredRun:
        context, *model = self._model_key(row, task, task.chat)
        stored = StoredRun(self.workspace.store, digest(context, task.settings, *model), cache_key(self._run.options))
        if row.name not in REFERENCES:
            seen = {"step": row.step, "key": stored.key, "history": history_key(row.source, row.step)}
            stored.store.remember(self._listing, {row.name: seen})
        self._migrate(row, stored, self._drift_key(row))
        return stored

    def finish(self) -> None:
        """Add the checkpoints that the Trainer has deleted since their results were stored."""
        run, drift_key = self._run, self._drift_key(None)
        self._migrate_removed()
        for name, seen in self.workspace.all_ranks.gather("sweep", self.workspace.store.facts(self._listing))[
            0
        ].items():
            if name in self.results or (run.folder / name).exists() or name == "final":
                continue
            if seen["history"] and history_key(run.checkpoints[-1], seen["step"]) not in (None, seen["history"]):
                continue  # It belongs to an earlier training in this folder.
            stored = StoredRun(self.workspace.store, seen["key"], cache_key(run.options))
            with self._as_row(name):
                records = load_stored(self.task, stored, self.workspace.all_ranks, drift_key) if drift_key else None
                if records := records or load_stored(self.task, stored, self.workspace.all_ranks):
                    self._summarise(
                        name, self.task, stored, records, ["Its folder is gone, so these are its stored results."]
                    )
                    self.steps[name] = seen["step"]
                    self.removed.append(name)
                    self.failures.pop(name, None)
                elif name not in self.failures:
                    self.note(
                        name,
                        [
                            "Its folder is gone, and its stored results lack some of these examples."
                            + self._on_stored_examples(stored)
                        ],
                    )

    def _on_stored_examples(self, stored: StoredRun) -> str:
        """How a removed checkpoint compares with the first row, on the examples that it has."""
        first = self.results.get(self.workspace.rows[0].name)
        present = stored_indices(self.task, stored, self.workspace.all_ranks)
        if not (first and present):
            return ""
        subset = self.task.subset(present)
        if not (records := load_stored(subset, stored, self.workspace.all_ranks)):
            return ""
        name, value = next(iter(summarise(subset, subset.scored_records(records), []).metrics.items()))
        metric = metric_named(name, first.examples)
        of_first = metric.value(spooled(first.examples[index] for index in present))
        values = f"{metric.show(value)}, against {metric.show(of_first)}"
        return f" On the {len(present):,} that they have, its {name} is {values}."

    def _with_detected_chat(self, task: Task) -> Task:
        """The last checkpoint shows the format for all rows. If it has diverged, the middle one does, or the first."""
        untried = [row for row in self.workspace.rows if row.name not in REFERENCES]
        for share in (1, 0.5, 0):
            while untried:
                checkpoint = untried.pop(round(share * (len(untried) - 1)))
                try:
                    chat = self._detect_chat(checkpoint, task)
                except RankLost:
                    raise
                except ModelingError:  # Its own row will say why.
                    continue
                if chat is not None:
                    return task.with_chat(chat)
                break
        return task.with_chat(False)

    def _old_result(self, name: str) -> migration.OldResult | None:
        old = migration.read_old_result(self._old_results / f"{name}.json") if self.workspace.store.path else None
        return old if old and old.is_of(self.task, self._run.options) else None

    def _migrate(self, checkpoint: Checkpoint, stored: StoredRun, drift_key: str | None) -> None:
        if not (old := self._old_result(checkpoint.name)):
            return
        task, tokenizers = self.task, self._tokenizers(checkpoint, self.task.chat)
        first = self.workspace.rows[0]
        fingerprints = self._fingerprints(checkpoint, task, task.chat)
        if old.version == 1:
            base = self._run.base.weights if self._run.base else first.source
            holds = len(fingerprints) == 3 and migration.holds_for(old, task, checkpoint, base, tokenizers)
        else:
            of_first = self._fingerprints(first, task, task.chat)
            row_prints = old.fingerprints(task)[: len(fingerprints)]
            drift_fingerprints = old.fingerprints(task)[len(fingerprints) :]
            holds, drift_key = row_prints == fingerprints, drift_key if drift_fingerprints == of_first else None
        records = migration.stored_records(old, task, drift_key) if holds else {}
        present = stored.get([task.key(index) for index in range(len(old.records))])
        stored.put({key: record for key, record in records.items() if key not in present})
        stored.add_notes([*tokenizers.of(checkpoint.source)[1], *migration.notes_that_hold(old)] if records else [])
        if len(records | present) < len(old.records):
            self.note(
                checkpoint.name, ["Results that an earlier version stored no longer hold, and were computed again."]
            )

    def _migrate_removed(self) -> None:
        """The files of a removed checkpoint cannot be compared any more, but those of its base can."""
        run, task = self._run, self.task
        listed, of_base = self.workspace.store.facts(self._listing), run.base and fingerprint(run.base.weights)
        for path in sorted(self._old_results.glob("checkpoint-*.json")):
            name, step = path.stem, re.fullmatch(r"checkpoint-(\d+)", path.stem)
            if not step or name in listed or (run.folder / name).exists() or not (old := self._old_result(name)):
                continue
            if old.version == 1:
                holds = not (task.chat or task.generates) and of_base in (None, old.key[3])
            else:
                holds = old.fingerprints(task)[0] in (None, of_base)
            if holds and not (run.base and (run.base.merged or run.base.quantize)):
                stored = StoredRun(self.workspace.store, digest(self._context, task.settings, name, old.key))
                stored.put(migration.stored_records(old, task, None))
                self.workspace.store.remember(
                    self._listing, {name: {"step": int(step[1]), "key": stored.key, "history": None}}
                )
