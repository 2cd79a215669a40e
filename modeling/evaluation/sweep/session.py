"""What `sweep` and `compare` do alike: check the options, evaluate the rows, give verdicts and write the report."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from modeling.errors import ModelingError, unknown
from modeling.evaluation.evaluate import Evaluation
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.outputs import RECORD_FORMATS, check_writable, write_text
from modeling.evaluation.replicas import ReplicaPool
from modeling.evaluation.report.render import render
from modeling.evaluation.store import Store, digest
from modeling.evaluation.sweep.checkpoints import Checkpoint
from modeling.evaluation.sweep.comparison import Sweep, SweepRow, Sweeps
from modeling.evaluation.sweep.results import NO_DRIFT, TaskResults, Workspace
from modeling.evaluation.sweep.row_loader import replica_base
from modeling.evaluation.sweep.shared_model import SharedModel
from modeling.evaluation.sweep.verdicts import can_be_tested, verdicts
from modeling.evaluation.tasks import read_tasks
from modeling.evaluation.tasks.task import Task
from modeling.options.evaluation import ComparisonKeywords, ComparisonOptions, EvaluationKeywords
from modeling.options.loading import LoadKeywords, LoadOptions
from modeling.parallel.process_group import RankLost
from modeling.parallel.world import join
from modeling.user_files import user_path

STORE_FILE = "results.sqlite"


def pick(options: Mapping[str, Any], keywords: type) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in keywords.__annotations__}


def refuse_unknown(options: Mapping[str, Any], keywords: type) -> None:
    for name in options.keys() - keywords.__annotations__:
        raise unknown("option", name, keywords.__annotations__)


class Session:
    """Making one reads the data and checks all that needs no model. `folder` and `drift` are defaults."""

    def __init__(self, data: Any, options: Mapping[str, Any], folder: Path, drift: bool, progress: bool) -> None:
        checked = ComparisonOptions(**pick(options, ComparisonKeywords))
        self.load_options = LoadOptions(**pick(options, LoadKeywords))
        self._tasks = read_tasks(data, pick(options, EvaluationKeywords), self.load_options.hub)
        self._metric, self._replicas = checked.metric, checked.replicas
        self._drift = (drift or checked.metric == "drift") if checked.drift is None else checked.drift
        if not any(task.has_open_metrics for task in self._tasks.values()):
            names = ([*task.metrics, *["win_rate"] * bool(task.options.judge)] for task in self._tasks.values())
            self._check_metric([*chain(*names), *["drift"] * self._drift])
        self.destination = folder if checked.output is None else user_path(checked.output)
        if self.destination.suffix.lower() in (".html", *RECORD_FORMATS):
            raise ModelingError(
                f"output names the folder for the report and the results, not a file like {self.destination}."
            )
        self.all_ranks, self._report = join(self.load_options).all_ranks, self.destination / "report.html"
        self.progress = progress and self.all_ranks.rank == 0
        self._scored: dict[str, Sequence[Record]] = {}
        with self.all_ranks.fail_together("sweep"):
            if self.all_ranks.rank == 0:
                check_writable(self._report)
                check_writable(self.destination / STORE_FILE)

    def run(
        self, rows: list[Checkpoint], results_of: Callable[[Workspace, str, Task], TaskResults], subject: Sequence[str]
    ) -> Sweep | Sweeps:
        """Evaluate `rows` in their order. `subject` tells these from others whose reports share the folder."""
        with closing(Store(self.destination / STORE_FILE if self.all_ranks.rank == 0 else None)) as store:
            options = self.load_options
            pool = (
                ReplicaPool(self._replicas, options, partial(replica_base, options, rows)) if self._replicas else None
            )
            with closing(SharedModel(options)) as model, closing(pool) if pool else nullcontext():
                workspace = Workspace(
                    rows, self.all_ranks, self._drift, model, self.destination, store, self._scored, pool
                )
                by_task = {name: results_of(workspace, name, task) for name, task in self._tasks.items()}
                any_results = next(iter(by_task.values()))
                for row in tqdm(any_results.order(), unit=any_results.row_kind, disable=not self.progress):
                    for results in by_task.values():
                        results.add(row, row.name if self.progress else None)
            for results in by_task.values():
                results.finish()
                if results.task.options.judge:
                    results.judge(self.progress)
        self._check_metric([name for results in by_task.values() for name in _shared_metrics(results)])
        sweeps = {name: self._compared(results) for name, results in by_task.items()}
        result = sweeps[""] if "" in sweeps else Sweeps(sweeps, self._report)
        try:
            with self.all_ranks.fail_together("sweep"):
                if self.all_ranks.rank == 0:
                    self._write_report(result, list(by_task.values()), subject)
        except RankLost:
            raise
        except ModelingError as error:
            next(iter(sweeps.values())).failures["the report"] = str(error)
        return result

    def _check_metric(self, known: Sequence[str]) -> None:
        if self._metric is not None and self._metric not in known:
            kinds = " or ".join(dict.fromkeys(task.kind for task in self._tasks.values()))
            raise unknown(f"metric for a {kinds} task", self._metric, set(known))

    def _compared(self, of_task: TaskResults) -> Sweep:
        task, results, shared = of_task.task, of_task.results, _shared_metrics(of_task)
        first, *others = of_task.names()
        base, metric = results[first], self._metric if self._metric in shared else None
        notes = [*task.notes, *of_task.workspace.store.notes, *of_task.notes]
        if task.kind == "perplexity" and _totals_differ(results, "tokens"):
            notes.append("The models split the text into different tokens, so only bits_per_byte compares them fairly.")
            metric = metric or "bits_per_byte"
            if of_task.prompt_format != "raw":
                notes.append("The chat templates' markers are scored too, and favour some. Prefer --task generate.")
        if same := [name for name in others if _same_outcomes(results[name], base)]:
            reference = "the base" if of_task.row_kind == "checkpoint" else first
            notes.append(f"The results of {', '.join(same)} equal those of {reference} on every example.")
        metric, error_rate = metric or shared[0], ERROR_RATE / len(self._tasks)
        found = verdicts(metric, base.examples, [results[name].examples for name in others], error_rate)
        rows = [
            SweepRow(
                name,
                of_task.steps[name],
                results[name].metrics,
                *verdict,
                results[name].examples,
                results[name].groups,
                of_task.performance.get(name, {}),
                can_be_tested(metric, base.examples, results[name].examples, error_rate / max(len(others), 1)),
            )
            for name, verdict in zip((first, *others), [(None, None, ""), *found], strict=True)
        ]
        sources = (row.source if row.is_adapter else row.base for row in of_task.workspace.rows if row.name == first)
        return Sweep(
            run=of_task.subject,
            base=str(next(sources, first)),
            task=of_task.describe(),
            metric=metric,
            rows=rows,
            failures=of_task.failures,
            notes=notes,
            report=self._report,
            prompt_format=of_task.prompt_format,
            removed=of_task.removed,
            row_kind=of_task.row_kind,
        )

    def _write_report(self, result: Sweep | Sweeps, by_task: Sequence[TaskResults], subject: Sequence[str]) -> None:
        """The report replaces an earlier one of the same comparison. Any other is kept, under a name with its key."""
        key = digest(subject, [(results.task.settings, results.task.data_key) for results in by_task])[:8]

        def keep_other_report(old: Path, _: Path) -> None:
            with old.open("rb") as file:
                marked = re.search(rb"<!-- comparison (\w{8}) -->", file.read(100))
            if (old_key := marked[1].decode() if marked else "earlier") != key:
                old.replace(old.with_name(f"report-{old_key}.html"))

        write_text(result.report, render(result, by_task, key), keep_other_report)


def _shared_metrics(of_task: TaskResults) -> list[str]:
    """The metrics that every row has. Raises if there is nothing to compare."""
    first, *others = (of_task.results[name].metrics for name in of_task.names())
    if not (shared := [name for name in first if all(name in other for other in others)]):
        raise ModelingError(f"On {of_task.task.origin}, the scorer names other values for each {of_task.row_kind}.")
    return shared


def _totals_differ(results: Mapping[str, Evaluation], field: str) -> bool:
    return len({sum(record[field] for record in result.examples) for result in results.values()}) > 1


def _same_outcomes(result: Evaluation, base: Evaluation) -> bool:
    return all({**a, **NO_DRIFT} == {**b, **NO_DRIFT} for a, b in zip(result.examples, base.examples, strict=True))
