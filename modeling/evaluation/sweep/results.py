"""The rows of a sweep or a comparison on one task: read from the store as far as they are there, or else computed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from modeling.api.language_model import LanguageModel
from modeling.errors import ModelingError
from modeling.evaluation.evaluate import Evaluation, summarise
from modeling.evaluation.identity import drafter_key, machine
from modeling.evaluation.judging import Judging
from modeling.evaluation.metrics.judge import judge_notes
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.replicas import ReplicaPool, ReplicatedModel
from modeling.evaluation.runner import LocalModel, load_stored, trained_in_chat
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import Store, StoredRun, digest
from modeling.evaluation.sweep.checkpoints import Checkpoint, base_fingerprints, fingerprint
from modeling.evaluation.sweep.performance import measure_drafts
from modeling.evaluation.sweep.row_loader import RowLoader
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.evaluation.tables import option_text
from modeling.evaluation.tasks.generation import Generation
from modeling.evaluation.tasks.task import Task
from modeling.loading.tokenizers.tokenizer import has_tokenizer
from modeling.loading.vision.processor import PROCESSOR_FILES
from modeling.parallel.process_group import RankLost, Ranks

REFERENCES = ("base", "baseline")
NO_DRIFT = {"kl": 0.0, "kl_tokens": 1}


class Workspace(NamedTuple):
    """What the tasks of a sweep or a comparison share."""

    rows: list[Checkpoint]
    """The first is what the others are compared with."""
    all_ranks: Ranks
    drift: bool
    """Whether each row gets its KL divergence from the first."""
    model: SharedModel
    destination: Path
    store: Store
    """Only that of the first rank keeps anything."""
    scored: dict[str, Sequence[Record]]
    """The records that the user's scorer has seen. It outlasts each pass of a watched sweep."""
    replicas: ReplicaPool | None
    """If there are any, they load the rows, and `model` stays empty."""


class TaskResults(ABC):
    """A subclass says which tokenizer and prompt format each row has, and under which key it is stored."""

    row_kind: ClassVar[str]
    subject: str
    """What is compared, as the report names it."""

    def __init__(self, workspace: Workspace, task: Task) -> None:
        self.workspace, self.task = workspace, task
        self.results: dict[str, Evaluation] = {}
        self.steps = {row.name: row.step for row in workspace.rows}
        self.failures: dict[str, str] = {}
        self.removed: list[str] = []
        self.performance: dict[str, dict[str, float]] = {}
        self._rows_by_note: dict[str, list[str]] = {}

    @abstractmethod
    def names(self) -> list[str]:
        """The rows that have results, from the one that the others are compared with. Raises if they are too few."""

    @abstractmethod
    def _tokenizers(self, row: Checkpoint, chat: bool) -> RunTokenizers: ...

    @abstractmethod
    def _stored_run(self, row: Checkpoint, task: Task) -> StoredRun: ...

    @abstractmethod
    def _model_key(self, row: Checkpoint, task: Task, chat: bool) -> list[Any]:
        """What tells the model of `row` from any other in the store."""

    def order(self) -> list[Checkpoint]:
        """The rows in the order in which they are best evaluated."""
        return self.workspace.rows

    def describe(self) -> str:
        return self.task.describe()

    def logged_losses(self) -> dict[str, list[tuple[float, float]]]:
        """The steps and values of each loss that a trainer logged."""
        return {}

    def shown_settings(self) -> dict[str, str]:
        """For the report: the options of the task and of loading, and what the results were computed with."""
        task, shared = self.task, self.workspace.model.options
        settings = {"data": task.origin, "prompt format": self.prompt_format, **task.shown_options()}
        own = {row.name: row.options for row in self.workspace.rows if row.options}
        for name, options in (own or {"load options": shared}).items():
            given = (f"{key}={option_text(value)}" for key, value in options.given().items() if key != "token")
            settings[f"options of {name}" if own else name] = ", ".join(given) or "the defaults"
        settings |= zip(("device", "torch", "transformers"), machine(shared), strict=True)
        return {name: option_text(value) for name, value in settings.items()}

    def finish(self) -> None:  # noqa: B027
        """Called after the last row was added."""

    @property
    def prompt_format(self) -> str:
        return "chat" if self.task.chat else "raw"

    @property
    def notes(self) -> list[str]:
        return [f"{', '.join(names)}: {note}" for note, names in self._rows_by_note.items()]

    def add(self, row: Checkpoint, label: str | None) -> None:
        with self._as_row(row.name):
            if row.problem:
                raise ModelingError(row.problem)
            self._evaluate(row, self.task, label)

    def judge(self, progress: bool) -> None:
        """Add each row's win rate against the first, once no evaluated model is in memory."""
        judging = Judging(self.task.options.judge, self.workspace.store, self.workspace.all_ranks, progress)
        first = self.results[self.names()[0]].examples
        for name in self.names():
            result = self.results.pop(name)
            with self._as_row(name):
                records = judging.against(self.task, result.examples, first)
                metrics, groups = self.task.aggregate(records)
                if "win_rate" not in metrics:
                    raise ScorerError(judge_notes(records)[0].rstrip(".") + ".")
                self.results[name] = replace(result, metrics=metrics, groups=groups, examples=records)
                self.note(name, judge_notes(records))

    def note(self, name: str, notes: Iterable[str]) -> None:
        for note in notes:
            self._rows_by_note.setdefault(note, []).append(name)

    def _evaluate(self, row: Checkpoint, task: Task, label: str | None) -> StoredRun:
        workspace = self.workspace
        with workspace.all_ranks.fail_together(row.name):
            stored, drift_key = self._stored_run(row, task), self._drift_key(row)
        if records := load_stored(task, stored, workspace.all_ranks, drift_key):
            notes = workspace.all_ranks.gather("sweep", stored.notes)[0]
        else:
            records, notes = self._compute(row, task, stored, drift_key, label)
        if workspace.drift and row is workspace.rows[0]:
            records = spooled({**record, **NO_DRIFT} for record in records)
        self._summarise(row.name, task, stored, records, notes)
        options = row.options or workspace.model.options
        if options.speculate is not None and isinstance(task, Generation):
            self._measure(row, task, measure_drafts, digest(stored.key, task.data_key, drafter_key(options)))
        return stored

    def _measure(
        self, row: Checkpoint, task: Task, measure: Callable[[LanguageModel, Task], dict[str, float]], namespace: str
    ) -> None:
        """Add to the row's `performance`, from the store if it was measured before."""
        all_ranks, store = self.workspace.all_ranks, self.workspace.store
        if not (figures := all_ranks.gather("compare", store.facts(namespace))[0]):
            model, _ = self._load(row, task, task.chat)
            with all_ranks.fail_together(row.name):
                figures = model.call(measure, task)
            store.remember(namespace, figures)
        self.performance.setdefault(row.name, {}).update(figures)

    def _compute(
        self, row: Checkpoint, task: Task, stored: StoredRun, drift_key: str | None, label: str | None
    ) -> tuple[Sequence[Record], list[str]]:
        model, tokenizer_notes = self._load(row, task, task.chat, drift_key)
        stored.add_notes(tokenizer_notes)
        self.note(row.name, model.notes)
        records, notes = model.run(task, label, stored)
        return records, list(dict.fromkeys([*tokenizer_notes, *notes]))

    @contextmanager
    def _as_row(self, name: str) -> Iterator[None]:
        """A checkpoint that is damaged or still being written must not cost the others."""
        try:
            yield
        except RankLost:
            raise
        except ScorerError as error:
            kept = f"The outputs are kept in {self.workspace.destination}, and need no second run."
            self.failures[name] = f"{error} {kept}"
        except ModelingError as error:
            self.failures[name] = str(error)
            if self._is_indispensable(name):
                raise ModelingError(f"{'The ' * (name in REFERENCES)}{name} could not be evaluated. {error}") from error

    def _is_indispensable(self, name: str) -> bool:
        return name == self.workspace.rows[0].name

    def _summarise(
        self, name: str, task: Task, stored: StoredRun, records: Sequence[Record], notes: Sequence[str]
    ) -> None:
        key, scored = digest(name, stored.key, task.data_key, task.origin, "kl" in records[0]), self.workspace.scored
        if key not in scored:
            scored[key] = task.scored_records(records)
        self.results[name] = summarise(task, scored[key], notes)
        self.note(name, self.results[name].notes[len(task.notes) :])

    def _detect_chat(self, row: Checkpoint, task: Task) -> bool | None:
        """Whether `row` was trained to get such examples through its chat template. None if it does not show."""
        all_ranks, store = self.workspace.all_ranks, self.workspace.store
        with all_ranks.fail_together(row.name):
            context, *model = self._model_key(row, task, chat=True)
            namespace = digest("form", context, task.trial_key, *model)
            has_template = getattr(self._tokenizers(row, chat=True).of(row.source)[0], "chat_template", None)
        if not has_template:
            return False
        if not (known := all_ranks.gather("sweep", store.facts(namespace))[0]):
            known = {"chat": self._load(row, task, chat=True)[0].call(trained_in_chat, task, with_scorer=True)}
            store.remember(namespace, known)
        return known["chat"]

    def _load(
        self, row: Checkpoint, task: Task, chat: bool, drift_key: str | None = None
    ) -> tuple[LocalModel | ReplicatedModel, list[str]]:
        """The model with `row` in it, and notes on a tokenizer that it borrowed."""
        workspace, tokenizers = self.workspace, self._tokenizers(row, chat)
        with workspace.all_ranks.fail_together(row.name):
            tokenizer, notes = tokenizers.of(row.source)
        processor = tokenizers.processor_of(row.source) if task.has_images else None
        reference = (drift_key, self._tokenizers(workspace.rows[0], self.task.chat), workspace.rows[0].source)
        number = next(number for number, other in enumerate(workspace.rows) if other is row)
        loader = RowLoader(number, tokenizer, task.has_images, processor, *reference)
        if workspace.replicas:
            return ReplicatedModel(workspace.replicas, loader.on_replica), notes
        return loader.load(workspace.model, workspace.rows, workspace.all_ranks), notes

    def _fingerprints(self, row: Checkpoint, task: Task, chat: bool) -> list[Any]:
        """What changes when a file of `row` does. For a plain model, they are as version 2 had them."""
        tokenizers = self._tokenizers(row, chat)
        needs_base = row.is_adapter or not has_tokenizer(row.source)
        base = row.base if row.is_adapter else tokenizers.base
        processor_source = tokenizers.processor_of(row.source) if task.has_images else None
        processor = [
            ascii(processor_source.json(file))
            for file in PROCESSOR_FILES
            if processor_source and file in processor_source
        ]
        fingerprints = [
            fingerprint(base.weights) if base and needs_base else None,
            tokenizers.fallback_fingerprint(row.source),
        ]
        is_plain = not (row.base and (row.base.merged or row.base.quantize))
        return [*fingerprints, fingerprint(row.source), *processor, *([] if is_plain else base_fingerprints(row.base))]

    def _drift_key(self, row: Checkpoint | None) -> str | None:
        first = self.workspace.rows[0]
        if not self.workspace.drift or row is first:
            return None
        return digest(*self._model_key(first, self.task, self.task.chat)[1:])
