"""What the commands print alike."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from typing import Any

from modeling.errors import printable

JSON_VERSION = 1


def print_json(result: Mapping[str, Any]) -> None:
    print(json.dumps({"version": JSON_VERSION, **result}, indent=2))


def only_results_on_stdout(arguments: argparse.Namespace) -> AbstractContextManager[object]:
    """Ray prints there when a replica dies."""
    return redirect_stdout(sys.stderr) if arguments.replicas else nullcontext()


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print(f"modeling: note: {printable(note)}", file=sys.stderr)
