"""Measure perplexity, accuracy, exact match, tool calls or a judge's grades on your data."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from modeling import ModelingError
from modeling.cli.flags import (
    add_evaluation_flags,
    add_flags,
    add_load_flags,
    evaluation_options,
    is_main_rank,
    load_options,
)
from modeling.cli.printing import only_results_on_stdout, print_json, print_notes
from modeling.errors import printable
from modeling.evaluation.evaluate import Evaluation, evaluate_task, opened_model
from modeling.evaluation.metrics.metric import metric_named
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.outputs import RecordsFile
from modeling.evaluation.tables import aligned, group_name, metric_cell
from modeling.evaluation.tasks import read_task
from modeling.evaluation.tasks.task import Task
from modeling.options.replicas import ReplicaKeywords
from modeling.replicas.source import model_source
from modeling.user_files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder, an adapter or a checkpoint")
    add_evaluation_flags(parser)
    parser.add_argument(
        "--output", type=user_path, metavar="FILE", help="for records, and to resume: .jsonl, .json or .csv"
    )
    add_flags(parser, "several GPUs", ReplicaKeywords)
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    is_stored = arguments.output is not None
    options, replicas = model_source(arguments.model, load_options(arguments) | {"replicas": arguments.replicas})
    inputs = [arguments.data, arguments.shots_from]
    file = RecordsFile(arguments.output, inputs) if is_stored and is_main_rank(arguments) else None
    task = read_task(arguments.data, evaluation_options(arguments), options.hub)
    print_notes(early_notes := task.notes)
    try:
        with only_results_on_stdout(arguments), opened_model(arguments.model, options, replicas) as model:
            task, result = evaluate_task(model, task, file, is_stored, "evaluating")
    except ScorerError as error:
        if not is_main_rank(arguments):
            raise
        if not file:
            (file := RecordsFile(Path(tempfile.mkdtemp(prefix="modeling-"), "outputs.jsonl"))).write(error.examples)
        raise ModelingError(f"{error} The outputs are kept in {file.path}.") from error
    print_notes(note for note in result.notes if note not in early_notes and is_main_rank(arguments))
    try:  # Neither of the two may cost the other.
        _print(arguments, task, result)
    finally:
        print_notes(file.write(result.examples) if file else ())


def _print(arguments: argparse.Namespace, task: Task, result: Evaluation) -> None:
    if arguments.json:
        names = {"model": arguments.model, "data": arguments.data, "task": result.task}
        names["prompt_format"] = "chat" if task.chat else "raw"
        values = {"metrics": result.metrics, "groups": result.groups, "notes": result.notes}
        print_json(names | {"examples": len(result.examples)} | values)
        return
    print(printable(f"{arguments.model}: {task.describe()}"))
    for name, value in result.metrics.items():
        print(f"{printable(name):<15}{metric_named(name, result.examples).show(value):>9}")
    sizes = Counter(record["group"] for record in result.examples) if result.groups else {}
    cells = [
        [
            group_name(group),
            f"{sizes[group]:,}",
            *(metric_cell(name, values, result.examples) for name in result.metrics),
        ]
        for group, values in result.groups.items()
    ]
    if cells:
        print(printable("\n".join(["", *aligned([["group", "examples", *result.metrics], *cells], words_last=False)])))
