"""Compare every checkpoint of a training run with its base, and write an HTML report."""

import argparse

from modeling import sweep
from modeling.cli.comparing import add_comparison_flags, conclude, data_and_options
from modeling.cli.flags import add_evaluation_flags, add_flags, add_load_flags, given_flags
from modeling.cli.printing import only_results_on_stdout
from modeling.options.evaluation import RunKeywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_folder", help="the Trainer's output folder, with its checkpoint-N folders")
    add_flags(parser, "the run", RunKeywords)
    add_comparison_flags(parser)
    add_evaluation_flags(parser, nargs="+")
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    data, options = data_and_options(arguments)
    with only_results_on_stdout(arguments):
        result = sweep(arguments.run_folder, data, **options, **given_flags(arguments, RunKeywords))
    return conclude(arguments, result)
