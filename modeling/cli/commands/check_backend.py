"""Check a backend against a float64 definition, on every feature that it does not refuse."""

import argparse
import dataclasses

from modeling.cli.printing import print_json
from modeling.cli.values import attention_options
from modeling.testing import check_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="a backend from `modeling list`")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", help="default: bfloat16 on an accelerator, float32 on the CPU")
    parser.add_argument("--attention-options", type=attention_options, metavar="JSON", help="the backend's options")
    parser.add_argument("--only", nargs="+", default="*", metavar="PATTERN", help="cases to run, such as 'model*'")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    report = check_backend(
        arguments.name, arguments.device, arguments.dtype, arguments.attention_options, arguments.only
    )
    if arguments.json:
        print_json({**dataclasses.asdict(report), "passed": report.passed})
    else:
        print(report)
    return 0 if report.passed else 1
