"""Measure perplexity, multiple-choice accuracy, exact match or preference accuracy on your data."""

import argparse
import tempfile
from pathlib import Path

from modeling import ModelingError, from_pretrained
from modeling.cli.flags import add_evaluation_flags, add_load_flags, given_flags, is_main_rank, load_options
from modeling.cli.printing import print_json, print_notes
from modeling.evaluation.evaluate import Evaluation, run_task, summarise
from modeling.evaluation.metrics.metric import metric_named
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.outputs import RECORD_FORMATS, check_writable, write_records
from modeling.evaluation.tasks import read_task
from modeling.evaluation.tasks.task import Task
from modeling.options.evaluation import EvaluationKeywords
from modeling.user_files import user_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder, an adapter or a checkpoint")
    add_evaluation_flags(parser)
    parser.add_argument("--output", type=user_path, metavar="FILE", help="for the records: .jsonl, .json or .csv")
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    if output := arguments.output if is_main_rank(arguments) else None:
        if output.suffix.lower() not in RECORD_FORMATS:
            raise ModelingError(f"--output {output} must end in one of {', '.join(RECORD_FORMATS)}.")
        check_writable(output, [arguments.data, arguments.shots_from])
    task = read_task(arguments.data, given_flags(arguments, EvaluationKeywords))
    print_notes(task.notes)
    with from_pretrained(arguments.model, **load_options(arguments)) as lm:
        records, notes = run_task(lm, task, "evaluating")
    try:
        result = summarise(task, records, notes)
    except ScorerError as error:
        if not is_main_rank(arguments):
            raise
        write_records(kept := output or Path(tempfile.mkdtemp(prefix="modeling-"), "outputs.jsonl"), records)
        raise ModelingError(f"{error} The outputs are kept in {kept}.") from error
    print_notes(result.notes[len(task.notes) :] if is_main_rank(arguments) else ())
    try:  # Neither of the two may cost the other.
        _print(arguments, task, result)
    finally:
        if output:
            write_records(output, result.examples)


def _print(arguments: argparse.Namespace, task: Task, result: Evaluation) -> None:
    if arguments.json:
        names = {"model": arguments.model, "data": arguments.data, "task": result.task}
        print_json(names | {"examples": len(result.examples), "metrics": result.metrics, "notes": result.notes})
        return
    print(f"{arguments.model}: {task.describe()}")
    for name, value in result.metrics.items():
        print(f"{name:<15}{metric_named(name, result.examples).show(value):>9}")
