"""`sweep`: evaluates the base and every checkpoint of a run in one loaded model, and compares them."""

import os
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, Unpack
from urllib.parse import quote

from tqdm.auto import tqdm

from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.rows import Data
from modeling.evaluation.evaluate import Evaluation
from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.outputs import RECORD_FORMATS, check_writable, write_text
from modeling.evaluation.report.render import render
from modeling.evaluation.store import Store, digest
from modeling.evaluation.sweep.checkpoints import find_checkpoints, find_rows, find_run, notes_on_base
from modeling.evaluation.sweep.comparison import Sweep, SweepRow, Sweeps
from modeling.evaluation.sweep.results import NO_DRIFT, REFERENCES, Run, TaskResults
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.verdicts import verdicts
from modeling.evaluation.tasks import read_tasks
from modeling.evaluation.tasks.task import Task
from modeling.interrupts import interruptible
from modeling.options.evaluation import ComparisonKeywords, ComparisonOptions, EvaluationKeywords, SweepKeywords
from modeling.options.loading import LoadKeywords, LoadOptions
from modeling.parallel.process_group import RankLost
from modeling.parallel.world import join
from modeling.user_files import user_path

STORE_FILE = "results.sqlite"


@interruptible
def sweep(
    run_folder: str | os.PathLike[str],
    data: Data | Sequence[os.PathLike[str]] | Mapping[str, Data],
    *,
    progress: bool = True,
    **options: Unpack[SweepKeywords],
) -> Any:
    """Compare every checkpoint of a Trainer's output folder with the base, or with the model or adapter `baseline`.

    For a file or a list of examples it returns a `Sweep`; for a list of files or a dict of data by name, `Sweeps`.
    Each example's record is stored when it is finished, and never computed again while its model and settings stay.
    """
    for name in options.keys() - SweepKeywords.__annotations__:
        raise unknown("option", name, SweepKeywords.__annotations__)
    comparison = ComparisonOptions(**_pick(options, ComparisonKeywords))
    load_options = LoadOptions(**_pick(options, LoadKeywords))
    folder = find_run(user_path(run_folder))
    checkpoints = find_checkpoints(folder, load_options)
    tasks = read_tasks(data, _pick(options, EvaluationKeywords), load_options.hub)
    drift = (
        (comparison.baseline is not None or comparison.metric == "drift")
        if comparison.drift is None
        else comparison.drift
    )
    if not any(task.options.scorer for task in tasks.values()):
        _check_metric(
            comparison.metric, tasks, [name for task in tasks.values() for name in task.metrics] + ["drift"] * drift
        )
    destination = folder / "sweep" if comparison.output is None else user_path(comparison.output)
    if destination.suffix.lower() in (".html", *RECORD_FORMATS):
        raise ModelingError(f"output names the folder for the report and the results, not a file like {destination}.")
    all_ranks, report = join(load_options).all_ranks, destination / "report.html"
    with all_ranks.fail_together("sweep"):
        if all_ranks.rank == 0:
            check_writable(report)
            check_writable(destination / STORE_FILE)
    seen = all_ranks.gather("sweep", {row.name for row in checkpoints})  # Training may add one while the ranks look.
    if not (checkpoints := [row for row in checkpoints if all(row.name in names for names in seen)]):
        raise ModelingError(f"No checkpoint of {folder} is there on every rank's machine.")
    sources = [row.source for row in checkpoints]
    (base, checkpoints) = find_rows(checkpoints, comparison.baseline, load_options)

    with (
        closing(Store(destination / STORE_FILE if all_ranks.rank == 0 else None)) as store,
        closing(SharedModel(load_options)) as model,
    ):
        run = Run(folder, checkpoints, base, sources, load_options, all_ranks, drift, model, destination, store)
        by_task = {
            name: TaskResults(run, task, destination / "results" / quote(name, safe="")) for name, task in tasks.items()
        }
        # Full weights overwrite the base's, so they come after all the adapters.
        ordered = sorted(checkpoints, key=lambda row: (row.name not in REFERENCES, not row.is_adapter))
        for row in tqdm(ordered, desc="sweep", unit="checkpoint", disable=not progress or all_ranks.rank > 0):
            for results in by_task.values():
                results.add(row, row.name if progress else None)
        for results in by_task.values():
            results.add_removed()
    _check_metric(comparison.metric, tasks, [name for results in by_task.values() for name in _shared_metrics(results)])
    error_rate = ERROR_RATE / len(tasks)
    sweeps = {name: _compared(run, results, comparison.metric, error_rate, report) for name, results in by_task.items()}
    result = sweeps[""] if "" in sweeps else Sweeps(sweeps, report)
    try:
        with all_ranks.fail_together("sweep"):
            if all_ranks.rank == 0:
                _write_report(result, [results.task for results in by_task.values()], run)
    except RankLost:
        raise
    except ModelingError as error:
        next(iter(sweeps.values())).failures["the report"] = str(error)
    return result


def _write_report(result: Sweep | Sweeps, tasks: Sequence[Task], run: Run) -> None:
    """The report replaces an earlier one of the same comparison. Any other is kept, under a name with its key."""
    compared = [os.path.relpath(run.folder, run.destination), run.rows[0].name, str(run.rows[0].source)]
    key = digest(compared, [(task.settings, task.data_key) for task in tasks])[:8]

    def keep_other_report(old: Path, _: Path) -> None:
        with old.open("rb") as file:
            marked = re.search(rb"<!-- comparison (\w{8}) -->", file.read(100))
        if (old_key := marked[1].decode() if marked else "earlier") != key:
            old.replace(old.with_name(f"report-{old_key}.html"))

    write_text(result.report, render(result, tasks, key), keep_other_report)


def _pick(options: Mapping[str, Any], keywords: type) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in keywords.__annotations__}


def _check_metric(metric: str | None, tasks: Mapping[str, Task], known: Sequence[str]) -> None:
    if metric is not None and metric not in known:
        kinds = " or ".join(dict.fromkeys(task.kind for task in tasks.values()))
        raise unknown(f"metric for a {kinds} task", metric, set(known))


def _shared_metrics(task_results: TaskResults) -> list[str]:
    """The metrics that every row has. Raises if there is nothing to compare."""
    if task_results.failures and (
        task_results.results.keys() <= set(REFERENCES) or "baseline" in task_results.failures
    ):
        raise ModelingError(
            "No checkpoint could be evaluated. {}: {}".format(*next(iter(task_results.failures.items())))
        )
    first, *others = task_results.results.values()
    if not (shared := [name for name in first.metrics if all(name in other.metrics for other in others)]):
        raise ModelingError(f"On {task_results.task.origin}, the scorer names other values for each checkpoint.")
    return shared


def _compared(run: Run, task_results: TaskResults, metric: str | None, error_rate: float, report: Path) -> Sweep:
    task, results, shared = task_results.task, task_results.results, _shared_metrics(task_results)
    first, *others = sorted(
        results, key=lambda name: (name not in REFERENCES, task_results.steps[name], name == "final")
    )
    base, metric, notes = results[first], metric if metric in shared else None, [*task.notes, *run.store.notes]
    if run.rows[0].name not in REFERENCES:
        notes.append(f"The run does not name its base, so {first} stands in for it. Pass --base to include it.")
    elif first != run.rows[0].name:
        notes.append(f"The base could not be evaluated, so {first} stands in for it.")
    notes += notes_on_base(run.base, run.rows, run.options)
    notes += task_results.notes
    if "bits_per_byte" in shared and len({sum(r["tokens"] for r in row.examples) for row in results.values()}) > 1:
        notes.append("The models split the text into different tokens, so only bits_per_byte compares them fairly.")
        metric = metric or "bits_per_byte"
    if same := [name for name in others if _same_outcomes(results[name], base)]:
        notes.append(f"The results of {', '.join(same)} equal those of the base on every example.")
    metric = metric or shared[0]
    judged = [(None, None, ""), *verdicts(metric, base.examples, [results[n].examples for n in others], error_rate)]
    table = [
        SweepRow(name, task_results.steps[name], results[name].metrics, *verdict, results[name].examples)
        for name, verdict in zip((first, *others), judged, strict=True)
    ]
    reference = next((row.source if row.is_adapter else row.base for row in run.rows if row.name == first), first)
    form = "chat" if task.chat else "raw"
    described = (str(run.folder), str(reference), task.describe(), metric)
    return Sweep(*described, table, task_results.failures, notes, report, form, task_results.removed)


def _same_outcomes(result: Evaluation, base: Evaluation) -> bool:
    return all({**a, **NO_DRIFT} == {**b, **NO_DRIFT} for a, b in zip(result.examples, base.examples, strict=True))
