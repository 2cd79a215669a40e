"""Check a backend against a float64 definition, on every feature that it does not refuse."""

import argparse
import dataclasses
import json

from modeling.testing import check_backend


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", help="a backend from `modeling list`")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--dtype", default="auto", help="default: bfloat16 on an accelerator, float32 on the CPU")
    parser.add_argument("--attention-options", type=json.loads, metavar="JSON", help="the backend's options")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    report = check_backend(arguments.name, arguments.device, arguments.dtype, arguments.attention_options)
    print(json.dumps({**dataclasses.asdict(report), "passed": report.passed}, indent=2) if arguments.json else report)
    return 0 if report.passed else 1
