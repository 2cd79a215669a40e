"""Compare every checkpoint of a training run with its base, and write an HTML report."""

import argparse

from modeling import sweep
from modeling.cli.flags import add_load_flags, load_options
from modeling.cli.printing import print_json, print_notes
from modeling.cli.task_flags import add_task_arguments, task_options
from modeling.evaluation.several import by_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", help="the Trainer's output folder, with its checkpoint-N folders")
    add_task_arguments(parser, several=True)
    parser.add_argument("--baseline", metavar="MODEL", help="compare with this model or adapter instead of the base")
    drift = "measure the KL divergence from the first row (default: with --baseline)"
    parser.add_argument("--drift", action=argparse.BooleanOptionalAction, help=drift)
    parser.add_argument("--metric", help="what the best is chosen by (default: the task's first)")
    parser.add_argument("--output", metavar="FOLDER", help="for the report and the results (default: RUN_FOLDER/sweep)")
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = task_options(arguments) | load_options(arguments)
    options |= {name: getattr(arguments, name) for name in ("baseline", "drift", "output", "metric")}
    result = sweep(
        arguments.run_folder, by_name(arguments.data) if arguments.data[1:] else arguments.data[0], **options
    )
    print_notes(result.notes)
    if arguments.json:
        print_json(result.to_dict())
    else:
        print(f"{result}\nReport: {result.report}")
    return 1 if result.failures else 0
