"""The kinds of task. Each is a class that turns examples into requests, and their results into records."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from modeling.collector import fewer_collections
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import read_examples
from modeling.evaluation.data.hf_datasets import Selection
from modeling.evaluation.data.rows import SPLITS, Data
from modeling.evaluation.tasks.generation import Generation
from modeling.evaluation.tasks.harness import PREFIX, HarnessTask, is_harness_task
from modeling.evaluation.tasks.likelihood import AnswerPerplexity, Choice, Preference, TextPerplexity
from modeling.evaluation.tasks.task import Task
from modeling.options.evaluation import EvaluationOptions
from modeling.user_files import user_path

KINDS: dict[str, type[Task]] = {task.kind: task for task in (AnswerPerplexity, Choice, Generation, Preference)}


@fewer_collections()
def read_task(data: Data, options: Mapping[str, Any], hub: Mapping[str, Any] = {}, others: Sequence[Any] = ()) -> Task:
    """The task that `options` name or the columns suggest. Beside `others`, it skips options that do not apply."""
    checked, one_of_several = EvaluationOptions(**options), bool(others)
    if is_harness_task(checked.shots_from):
        raise ModelingError("shots_from cannot be a task of lm-eval. Such a task takes shots= from its own data.")
    if is_harness_task(data):
        return HarnessTask(str(data), options, one_of_several)
    must_generate = (checked.scorer or checked.judge) and all(map(is_harness_task, others))
    kind = checked.task or (Generation.kind if must_generate else None)
    rows = checked.limit and checked.limit + (checked.shots if checked.shots_from is None else 0)
    read = read_examples(data, checked.replace(task=kind), Selection(checked.split, checked.subset, rows=rows, hub=hub))
    shots = None
    if checked.shots_from is not None and not read.parts["text"]:
        subset = checked.subset if isinstance(data, str) and checked.shots_from == data else None
        split = checked.split if checked.split in SPLITS else None
        selection = Selection(split, subset, ("train", "dev"), checked.shots or None, hub)
        shots = read_examples(checked.shots_from, checked.replace(task=read.kind, scorer=None, judge=None), selection)
    return (TextPerplexity if read.parts["text"] else KINDS[read.kind])(read, shots, options, one_of_several)


def read_tasks(data: Any, options: Mapping[str, Any], hub: Mapping[str, Any]) -> dict[str, Task]:
    """One task or several, by name. A single one has the name "". Each option must apply to one task at least."""
    if isinstance(data, list | tuple) and all(isinstance(item, str | os.PathLike) for item in data):
        data = by_name(list(data)) if any(map(_is_file, data)) else data
    if not isinstance(data, Mapping):
        return {"": read_task(data, options, hub)}
    if not data or not all(isinstance(name, str) and name.strip(".") for name in data):
        raise ModelingError(f"Several sets of data each need a name, but the names are {list(data)!r:.80}.")
    tasks = {
        name: read_task(data[name], options, hub, [data[other] for other in data if other != name]) for name in data
    }
    for name, reason in next(iter(tasks.values())).skipped_options.items():
        if all(name in task.skipped_options for task in tasks.values()):
            raise ModelingError(reason)
    return tasks


def _is_file(item: Any) -> bool:
    """Whether an item of a list names a data file, and is not a text to be scored."""
    return (
        isinstance(item, os.PathLike)
        or is_harness_task(item)
        or (bool(Path(item).suffix) and os.path.isfile(user_path(item)))
    )


def by_name(files: list[Any]) -> dict[str, Any]:
    """Data files by their names, or where two have the same name, by their whole paths."""
    if len(set(paths := [os.fspath(file) for file in files])) < len(files):
        raise ModelingError(f"A data file is named twice among {', '.join(paths)}.")
    names = [
        PREFIX + Path(path.removeprefix(PREFIX)).name if is_harness_task(path) else Path(path).name for path in paths
    ]
    return dict(zip(names if len(set(names)) == len(names) else paths, files, strict=True))
