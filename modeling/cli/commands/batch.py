"""Generate, embed or classify for every row of a file. The same command goes on where it stopped."""

import argparse

from modeling import batch
from modeling.cli.flags import add_flags, add_load_flags, given_flags, load_options
from modeling.cli.printing import only_results_on_stdout, print_json, print_notes
from modeling.errors import printable
from modeling.options.batch import BatchKeywords
from modeling.options.replicas import ReplicaKeywords


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id, a folder, an adapter or a checkpoint")
    parser.add_argument("data", help="the rows, in any form that `eval` reads")
    parser.add_argument("--output", required=True, metavar="FILE", help="gets a JSON line for each row: a .jsonl file")
    parser.add_argument("--json", action="store_true", help="print the counts as JSON")
    add_flags(parser, "the job", BatchKeywords)
    add_flags(parser, "several GPUs", ReplicaKeywords)
    add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    options = given_flags(arguments, BatchKeywords) | given_flags(arguments, ReplicaKeywords) | load_options(arguments)
    with only_results_on_stdout(arguments):
        result = batch(arguments.model, arguments.data, arguments.output, progress=True, **options)
    print_notes(result.notes)
    if arguments.json:
        print_json(vars(result) | {"output": str(result.output)})
    else:
        earlier = f", {result.resumed:,} of them from an earlier run" * bool(result.resumed)
        print(printable(f"{result.output}: {result.rows:,} rows{earlier}, {result.errors:,} with an error"))
    return int(result.errors == result.rows)
