"""`evaluate`: one model on one set of data."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Unpack

from modeling.api.language_model import LanguageModel, internals
from modeling.api.load import load_pretrained
from modeling.evaluation.data.rows import Data
from modeling.evaluation.identity import cache_key, model_key
from modeling.evaluation.judging import Judging
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.outputs import RecordsFile
from modeling.evaluation.replicas import ReplicaPool, ReplicatedModel
from modeling.evaluation.runner import LocalModel, trained_in_chat
from modeling.evaluation.store import Store, StoredRun, digest
from modeling.evaluation.tasks import read_task
from modeling.evaluation.tasks.task import Task
from modeling.interrupts import interruptible
from modeling.options.evaluation import EvaluateKeywords
from modeling.options.loading import LoadOptions
from modeling.options.replicas import ModelSourceKeywords
from modeling.parallel.world import join
from modeling.replicas.source import model_source


@dataclass(frozen=True)
class Evaluation:
    """`task` is "perplexity", "choice", "generate", "preference" or "lm-eval". `examples` has a record for each.

    `examples` is a list, or for over 4,096 a sequence that is kept in a temporary file.
    """

    task: str
    metrics: dict[str, float]
    examples: Sequence[Record] = field(repr=False)
    notes: list[str] = field(default_factory=list)
    """What had to be assumed about the data, and what may have distorted the metrics."""
    groups: dict[Any, dict[str, float]] = field(default_factory=dict)
    """The metrics for each value of the column `group_by`."""


def summarise(task: Task, records: Sequence[Record], notes: Sequence[str]) -> Evaluation:
    """The result of scored records."""
    metrics, groups = task.aggregate(records)
    return Evaluation(task.kind, metrics, records, [*task.notes, *notes, *task.diagnostics(records)], groups)


@interruptible
def evaluate(
    lm: LanguageModel | str | os.PathLike[str],
    data: Data,
    *,
    output: str | os.PathLike[str] | None = None,
    progress: bool = False,
    **options: Unpack[EvaluateKeywords],
) -> Evaluation:
    """Evaluate `lm`, with the adapter that is active now, on a file, a data set or a list of examples.

    `output` is a .jsonl, .json or .csv file for the records. Each is stored beside it when it is finished, so a second
    call goes on where the first stopped. A hub id or a folder as `lm` takes `replicas` and the options of loading.
    """
    of_model = {name: options.pop(name) for name in options.keys() & ModelSourceKeywords.__annotations__}  # type: ignore[misc]
    load_options, replicas = model_source(lm, of_model)
    all_ranks = internals(lm).engine.world.all_ranks if isinstance(lm, LanguageModel) else join(load_options).all_ranks
    with all_ranks.fail_together("evaluate"):
        file = (
            RecordsFile(output, [data, options.get("shots_from")])
            if output is not None and not all_ranks.rank
            else None
        )
    task = read_task(data, options, load_options.hub)
    with opened_model(lm, load_options, replicas) as model:
        _, result = evaluate_task(model, task, file, output is not None, "evaluating" if progress else None)
    if file:
        result.notes.extend(file.write(result.examples))
    return result


@contextmanager
def opened_model(
    model: LanguageModel | str | os.PathLike[str], options: LoadOptions, replicas: int | None
) -> Iterator[LocalModel | ReplicatedModel]:
    if isinstance(model, LanguageModel):
        yield LocalModel(model)
    elif replicas:
        with closing(ReplicaPool(replicas, options, partial(load_pretrained, model, options))) as pool:
            yield ReplicatedModel(pool, LocalModel)
    else:
        with load_pretrained(model, options) as lm:
            yield LocalModel(lm)


def _model_key(lm: LanguageModel, task: Task) -> str:
    with internals(lm).hold() as locked:
        return model_key(lm, locked, task.has_images)


def evaluate_task(
    model: LocalModel | ReplicatedModel, task: Task, file: RecordsFile | None, is_stored: bool, label: str | None
) -> tuple[Task, Evaluation]:
    """The task in the prompt format that was used, and its result. Of several ranks, only the first has the `file`."""
    store_path: Path | None = file.store_path if file else None
    all_ranks = model.all_ranks
    with closing(Store(store_path)) as store:
        with model.hold():
            key = model.call(_model_key, task) if is_stored else ""
            if task.detects_chat:
                namespace = digest("form", key, task.trial_key)
                known = all_ranks.gather("evaluate", store.facts(namespace))[0]
                task = task.with_chat(
                    known["chat"] if known else bool(model.call(trained_in_chat, task, with_scorer=True))
                )
                store.remember(namespace, {"chat": task.chat})
            stored = StoredRun(store, digest(key, task.settings), cache_key(model.options))
            records, notes = model.run(task, label, stored)
        try:
            scored = task.scored_records(records)
            if task.options.judge:
                scored = Judging(task.options.judge, store, all_ranks, label is not None).graded(task, scored)
        except ScorerError as error:
            error.examples = records
            if file:
                file.write(records)
            raise
    return task, summarise(task, scored, [*notes, *store.notes])
