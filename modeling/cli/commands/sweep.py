"""Compare every checkpoint of a training run with its base, and write an HTML report."""

import argparse

from modeling import sweep
from modeling.cli.flags import add_evaluation_flags, add_flags, add_load_flags, given_flags, load_options
from modeling.cli.printing import print_json, print_notes
from modeling.errors import printable
from modeling.evaluation.tasks import by_name
from modeling.options.evaluation import ComparisonKeywords, EvaluationKeywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", help="the Trainer's output folder, with its checkpoint-N folders")
    add_flags(parser, "the comparison", ComparisonKeywords)
    add_evaluation_flags(parser, several=True)
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = given_flags(arguments, ComparisonKeywords) | given_flags(arguments, EvaluationKeywords)
    data = by_name(arguments.data) if arguments.data[1:] else arguments.data[0]
    result = sweep(arguments.run_folder, data, **options, **load_options(arguments))
    print_notes(result.notes)
    if arguments.json:
        print_json(result.to_dict())
    else:
        print(printable(f"{result}\nReport: {result.report}"))
    return 1 if result.failures else 0
