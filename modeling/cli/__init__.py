"""The `modeling` command. Results go to stdout; progress and errors go to stderr."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout

from modeling import ModelingError, __version__
from modeling.cli import commands
from modeling.cli.loading import speaks


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="modeling", description="Run and evaluate language models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = subparsers.add_parser(found.name.replace("_", "-"), help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = _parser().parse_args(arguments)
    try:
        with nullcontext() if speaks(parsed) else redirect_stdout(io.StringIO()):
            return parsed.run(parsed) or 0
    except ModelingError as error:
        print(f"modeling: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmodeling: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python would flush it again on exit.
        return 141
