"""Compare any models with the first in quality, drift, memory and speed, and write an HTML report."""

import argparse

from modeling import compare
from modeling.cli import values
from modeling.cli.comparing import add_comparison_flags, conclude, data_and_options
from modeling.cli.flags import add_evaluation_flags, add_load_flags
from modeling.cli.printing import only_results_on_stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "models",
        nargs="+",
        type=values.model_with_options,
        metavar="MODEL",
        help="a hub id, a folder or an adapter, with any load options of its own: PATH,quantize=int8,name=small",
    )
    add_comparison_flags(parser)
    add_evaluation_flags(parser, "--data", nargs="+", action="extend", required=True)
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    data, options = data_and_options(arguments)
    with only_results_on_stdout(arguments):
        result = compare(arguments.models, data, **options)
    return conclude(arguments, result)
