"""Evaluates the base and every checkpoint of a run, in one loaded model."""

import importlib.util
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, Unpack
from urllib.parse import quote

from tqdm.auto import tqdm

from modeling.api.language_model import internals
from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.rows import Data
from modeling.evaluation.evaluate import Evaluation, run_task, summarise
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.outputs import RECORD_FORMATS, check_writable, write_text
from modeling.evaluation.report.render import render
from modeling.evaluation.sweep.checkpoints import Saved, find_baseline, find_run_base, find_saved, same_folder
from modeling.evaluation.sweep.comparison import Sweep, Sweeps, compare
from modeling.evaluation.sweep.migration import KEYED_OPTIONS, first_version_key, migrate
from modeling.evaluation.sweep.results import VERSION, Stored, file_marks, recall, stored_form
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.evaluation.tasks import read_tasks
from modeling.evaluation.tasks.drift import Policy
from modeling.evaluation.tasks.task import Task
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import has_tokenizer
from modeling.loading.vision.processor import PROCESSOR_FILES
from modeling.options.evaluation import ComparisonKeywords, ComparisonOptions, EvaluationKeywords, SweepKeywords
from modeling.options.loading import CHUNK_TOKENS, LoadKeywords, LoadOptions
from modeling.parallel.process_group import RankLost, Ranks
from modeling.parallel.world import join, with_local_device
from modeling.registry import find_device
from modeling.user_files import user_path

_REFERENCES = ("base", "baseline")
_NO_DRIFT = {"kl": 0.0, "kl_tokens": 1}


def sweep(
    run_folder: str | os.PathLike[str],
    data: Data | Sequence[os.PathLike[str]] | Mapping[str, Data],
    *,
    progress: bool = True,
    **options: Unpack[SweepKeywords],
) -> Any:
    """Compare every checkpoint of a Trainer's output folder with the base, or with the model or adapter `baseline`.

    For a file or a list of examples it returns a `Sweep`; for a list of files or a dict of data by name, `Sweeps`.
    Results that an earlier sweep stored are used again, if nothing has changed.
    """
    folder = user_path(run_folder)
    saved = find_saved(folder)
    for name in options.keys() - SweepKeywords.__annotations__:
        raise unknown("option", name, SweepKeywords.__annotations__)
    tasks = read_tasks(data, _among(options, EvaluationKeywords))
    asked, settings = (
        ComparisonOptions(**_among(options, ComparisonKeywords)),
        LoadOptions(**_among(options, LoadKeywords)),
    )
    baseline, metric = asked.baseline, asked.metric
    drift = (baseline is not None or metric == "drift") if asked.drift is None else asked.drift
    if not any(task.options.scorer for task in tasks.values()):
        _check_metric(metric, tasks, [name for task in tasks.values() for name in task.metrics] + ["drift"] * drift)
    destination = folder / "sweep" if asked.output is None else user_path(asked.output)
    if destination.suffix.lower() in (".html", *RECORD_FORMATS):
        raise ModelingError(f"output names the folder for the report and the results, not a file like {destination}.")
    everyone, report = join(settings).everyone, destination / "report.html"
    with everyone.together("sweep"):
        if everyone.rank == 0:
            check_writable(report)
            check_writable(destination / "results" / "base.json")
    seen = everyone.gather(
        "sweep", {checkpoint.name for checkpoint in saved}
    )  # Training may add one while the ranks look.
    if not (saved := [checkpoint for checkpoint in saved if all(checkpoint.name in names for names in seen)]):
        raise ModelingError(f"No checkpoint of {folder} is there on every rank's machine.")
    base, folders = find_run_base(saved, settings), [*(checkpoint.source for checkpoint in saved), Source(folder)]
    if baseline is not None:
        first = find_baseline(baseline, saved, base, settings)
        saved = [first, *(checkpoint for checkpoint in saved if not same_folder(checkpoint.source, first.source))]
    elif base:
        saved = [Saved("base", 0, base), *saved]

    run = _Run(folder, saved, base, settings, everyone, drift, SharedModel(base, settings))
    by_task = {
        name: _Rows(run, task, RunTokenizers(base, folders, task.chat), destination / "results" / quote(name, safe=""))
        for name, task in tasks.items()
    }
    # Full weights overwrite the base's, so they come after all the adapters.
    ordered = sorted(saved, key=lambda checkpoint: (checkpoint.name not in _REFERENCES, not checkpoint.is_adapter))
    with closing(run.model):
        for checkpoint in tqdm(ordered, desc="sweep", unit="checkpoint", disable=not progress or everyone.rank > 0):
            for rows in by_task.values():
                rows.add(checkpoint, checkpoint.name if progress else None)
    _check_metric(metric, tasks, [name for rows in by_task.values() for name in rows.metrics()])
    sweeps = {name: rows.compared(metric, report) for name, rows in by_task.items()}
    result = sweeps[""] if "" in sweeps else Sweeps(sweeps, report)
    try:
        _write_once(report, render(result, list(tasks.values())), everyone)
    except RankLost:
        raise
    except ModelingError as error:
        next(iter(sweeps.values())).failures["the report"] = str(error)
    return result


def _among(options: Mapping[str, Any], keywords: type) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in keywords.__annotations__}


def _check_metric(metric: str | None, tasks: Mapping[str, Task], known: Sequence[str]) -> None:
    if metric is not None and metric not in known:
        kinds = " or ".join(dict.fromkeys(task.kind for task in tasks.values()))
        raise unknown(f"metric for a {kinds} task", metric, set(known))


def _write_once(path: Path, text: str, everyone: Ranks) -> None:
    with everyone.together("sweep"):
        if everyone.rank == 0:
            write_text(path, text)


def _unchanged(results: Mapping[str, Evaluation], base: Evaluation) -> list[str]:
    def outcomes(result: Evaluation) -> list[Record]:
        return [{**record, **_NO_DRIFT} for record in result.examples]

    same = [name for name, result in results.items() if result is not base and outcomes(result) == outcomes(base)]
    return [f"The results of {', '.join(same)} equal those of the base on every example."] if same else []


class _Run(NamedTuple):
    """What the tasks of a sweep share."""

    folder: Path
    saved: list[Saved]
    """The first is what the others are compared with."""
    base: Source | None
    settings: LoadOptions
    everyone: Ranks
    drift: bool
    model: SharedModel


class _Rows:
    """The results on one task: recalled from `folder` if nothing that they depend on has changed, or else computed."""

    def __init__(self, run: _Run, task: Task, tokenizers: RunTokenizers, folder: Path) -> None:
        self._run, self._task, self._tokenizers, self._folder = run, task, tokenizers, folder
        self._results: dict[str, Evaluation] = {}
        self._failures: dict[str, str] = {}
        self._noted: dict[str, list[str]] = {}
        settings, self._base = run.settings, Saved("base", 0, run.base) if run.base else run.saved[0]
        paths = (user_path(v) for v in settings.attention_options.values() if isinstance(v, str | os.PathLike))
        option_files, defaults = ascii(file_marks(paths)), LoadOptions()
        device, _ = find_device(with_local_device(settings).device)
        machine = [device.name, *map(metadata.version, ("torch", "transformers"))]
        chosen = {
            name: value for name in KEYED_OPTIONS if (value := getattr(settings, name)) != getattr(defaults, name)
        }
        if settings.chunk_tokens == CHUNK_TOKENS:  # Stored keys have it as the default.
            del chosen["chunk_tokens"]
        self._key = [task.fingerprint, repr(chosen), option_files, *machine]
        self._key += (
            [metadata.version("trl")] if task.options.turns == "all" and importlib.util.find_spec("trl") else []
        )
        self._first_version_key = first_version_key(task, settings, option_files, machine, self._base)

    def add(self, saved: Saved, label: str | None) -> None:
        try:
            records, notes, *_ = self._result(saved, label)
            if self._run.drift and saved is self._run.saved[0]:
                records = [{**record, **_NO_DRIFT} for record in records]
            self._results[saved.name] = summarise(self._task, records, notes)
            self._note(saved, notes)
        except RankLost:
            raise
        except ScorerError as error:
            self._failures[saved.name] = f"{error} The outputs are kept in {self._folder}, and need no second run."
        except ModelingError as error:  # A checkpoint that is still being written must not cost the others.
            self._failures[saved.name] = str(error)
            if saved.name == "baseline":
                raise ModelingError(f"The baseline could not be evaluated. {error}") from error

    def metrics(self) -> list[str]:
        """The metrics that every row has. Raises if there is nothing to compare."""
        if self._failures and (self._results.keys() <= set(_REFERENCES) or "baseline" in self._failures):
            raise ModelingError("No checkpoint could be evaluated. {}: {}".format(*next(iter(self._failures.items()))))
        first, *others = self._results.values()
        if not (shared := [name for name in first.metrics if all(name in result.metrics for result in others)]):
            raise ModelingError(f"On {self._task.origin}, the scorer names other values for each checkpoint.")
        return shared

    def compared(self, metric: str | None, report: Path) -> Sweep:
        task, results, notes = self._task, self._results, list(self._task.notes)
        first, *_ = done = [saved for saved in self._run.saved if saved.name in results]
        base, metric = results[first.name], metric if metric in self.metrics() else None
        if self._run.saved[0].name not in _REFERENCES:
            notes.append(
                f"The run does not name its base, so {first.name} stands in for it. Pass --base to include it."
            )
        elif first is not self._run.saved[0]:
            notes.append(f"The base could not be evaluated, so {first.name} stands in for it.")
        notes += [f"{', '.join(names)}: {note}" for note, names in self._noted.items()]
        if (
            task.kind == "perplexity"
            and len({sum(r["tokens"] for r in result.examples) for result in results.values()}) > 1
        ):
            notes.append("The models split the text into different tokens, so only bits_per_byte compares them fairly.")
            metric = metric or "bits_per_byte"
        notes += _unchanged(results, base)
        metric = metric or self.metrics()[0]
        rows = [compare(saved.name, saved.step, results[saved.name], base, metric) for saved in done]
        return Sweep(
            str(self._run.folder), str(first.source), task.describe(), metric, rows, self._failures, notes, report
        )

    def _note(self, saved: Saved, notes: Iterable[str]) -> None:
        for note in notes:
            self._noted.setdefault(note, []).append(saved.name)

    def _result(self, saved: Saved, label: str | None) -> Stored:
        everyone, path = self._run.everyone, self._folder / f"{saved.name}.json"
        reference = self._run.saved[0] if self._run.drift and saved is not self._run.saved[0] else None
        with everyone.together(saved.name):
            key = [*self._key, *self._marks(saved), *(self._marks(reference) if reference else ())]
            recalled = None if everyone.rank else self._recall(saved, path, key, migrates=reference is None)
        if recalled := everyone.gather("sweep", recalled)[0]:
            return recalled
        with everyone.together(saved.name):
            tokenizer, notes = self._tokenizers.of(saved.source)
        with everyone.together(saved.name):
            lm = self._run.model.take(saved, tokenizer)
            if self._task.has_images:
                adapters = internals(lm).adapters
                adapters.set_processor(adapters.stored_processor(self._tokenizers.processor_of(saved.source)))
        policy = self._beside(saved, reference) if reference else None
        records, run_notes = run_task(lm, self._task, label, policy)
        stored = Stored(records, notes + run_notes, [] if reference and not policy else key)
        try:
            _write_once(path, stored_form(stored), everyone)
        except RankLost:
            raise
        except ModelingError as error:
            self._note(saved, [f"The result was not stored: {error}"])
        return stored

    def _marks(self, saved: Saved) -> list[str | None]:
        """What changes when a file that `saved` is made of does."""
        base, needs_base = saved.base or self._run.base, saved.is_adapter or not has_tokenizer(saved.source)
        of_base = Saved("base", 0, base).fingerprint if base and needs_base else None
        lender = self._tokenizers.processor_of(saved.source) if self._task.has_images else None
        processor = [ascii(lender.json(file)) for file in PROCESSOR_FILES if lender and file in lender]
        return [of_base, self._tokenizers.borrowed(saved.source), saved.fingerprint, *processor]

    def _beside(self, saved: Saved, reference: Saved) -> Policy | None:
        try:
            with self._run.everyone.together(saved.name):
                return self._run.model.beside(reference, self._tokenizers.of(reference.source)[0])
        except RankLost:
            raise
        except ModelingError as error:
            self._note(saved, [f"Drift was not measured. {error}"])
            return None

    def _recall(self, saved: Saved, path: Path, key: list[Any], migrates: bool) -> Stored | None:
        if (stored := recall(path)) is None or stored.version != 1 or not migrates:
            return stored if stored and (stored.version, stored.key) == (VERSION, key) else None
        if stored.key == [*self._first_version_key, saved.fingerprint] and (
            kept := migrate(stored.records, self._task, saved, self._base, self._tokenizers)
        ):
            return kept
        self._note(saved, ["The result that an earlier version stored no longer holds, and was computed again."])
        return None
