"""The `modeling` command. Results go to stdout; progress and errors go to stderr."""

import argparse
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout, suppress
from typing import Any, NoReturn

import torch

from modeling import ModelingError, __version__
from modeling.cli import commands
from modeling.cli.flags import is_main_rank
from modeling.errors import printable


class _Parser(argparse.ArgumentParser):
    """A parser without abbreviations, since one command's --memory would be another's --memory-fraction."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message).rstrip('.')}. See `{self.prog} --help`.\n")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="modeling", description="Run and evaluate language models.")
    parser.add_argument("--version", action="version", version=__version__)
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        command = subparsers.add_parser(found.name.replace("_", "-"), help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def _flush_or_drop_output() -> None:
    """Python would try again on exit, and print a second error."""
    try:
        print(end="", flush=True)
    except OSError:
        with suppress(OSError):
            descriptor = sys.stdout.fileno()
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def _is_out_of_memory(error: Exception) -> bool:
    """torch has a class for it, but its host allocator and its drivers raise others."""
    signs = ("out of memory", "allocate memory", "ALLOC_FAILED", "bad_alloc")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def main(arguments: Sequence[str] | None = None) -> int:
    parsed = build_parser().parse_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors in ("strict", "surrogateescape"):
        sys.stdout.reconfigure(errors="backslashreplace")  # A model may write what the terminal's encoding lacks.
    try:
        with nullcontext() if is_main_rank(parsed) else redirect_stdout(io.StringIO()):
            status = parsed.run(parsed) or 0
        print(end="", flush=True)
        return status
    except BrokenPipeError:
        _flush_or_drop_output()
        return 141
    except (ModelingError, OSError) as error:
        _flush_or_drop_output()
        print(f"modeling: {printable(error)}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not _is_out_of_memory(error):
            raise
        _flush_or_drop_output()
        advice = "A lower memory fraction, or fewer cache or chunk tokens, may fit."
        print("modeling: out of memory.", advice, *str(error).splitlines()[:1], file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmodeling: interrupted", file=sys.stderr)
        return 130
