"""What `sweep` and `compare` share: their flags, what they print, and their exit status."""

import argparse
import sys
from typing import Any

from modeling import ModelingError, Sweep, Sweeps
from modeling.cli.flags import add_flags, evaluation_options, given_flags, load_options
from modeling.cli.printing import print_json, print_notes
from modeling.errors import printable
from modeling.evaluation.sweep.comparison import REQUIREMENTS
from modeling.evaluation.tasks import by_name
from modeling.options.evaluation import ComparisonKeywords

UNMET = 3
"""The exit status where --require is not met."""


def add_comparison_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the comparison", ComparisonKeywords)
    parser.add_argument(
        "--require",
        choices=REQUIREMENTS,
        action="append",
        default=[],
        help=f"exit with {UNMET} unless the last row's verdict is so. Give it once for all data, or once for each",
    )


def data_and_options(arguments: argparse.Namespace) -> tuple[Any, dict[str, Any]]:
    if len(arguments.require) not in (0, 1, len(arguments.data)):
        raise ModelingError("Give --require once, or once for each set of data.")
    options = given_flags(arguments, ComparisonKeywords) | evaluation_options(arguments)
    return by_name(arguments.data) if arguments.data[1:] else arguments.data[0], options | load_options(arguments)


def conclude(arguments: argparse.Namespace, result: Sweep | Sweeps) -> int:
    """Print the result. Returns the exit status."""
    print_notes(result.notes)
    if arguments.json:
        print_json(result.to_dict())
    else:
        print(printable(f"{result}\nReport: {result.report}"), flush=True)
    if result.failures:
        return 1
    sweeps = [result] if isinstance(result, Sweep) else list(result.values())
    status = 0
    for data, sweep, required in zip(arguments.data, sweeps, arguments.require * len(sweeps), strict=False):
        last = sweep.rows[-1]
        if not sweep.meets(required):
            verdict = f'the verdict on {last.name} is "{last.verdict}"' if last.verdict else "there is only one row"
            verdict += ", on too few examples to tell" * (bool(last.verdict) and not last.has_enough_examples)
            print(printable(f"modeling: --require {required} is not met on {data}: {verdict}."), file=sys.stderr)
            status = UNMET
        elif not last.has_enough_examples:
            print_notes([f"{data} has too few examples to show that anything is worse."])
    return status
