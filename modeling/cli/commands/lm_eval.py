"""Run lm-evaluation-harness, with this package as its default model. The arguments are the harness's own."""

import argparse
import importlib
import importlib.util
import sys

from modeling import ModelingError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.prefix_chars = "\0"  # So that nothing, --help included, is taken for an option of ours.
    parser.add_argument("arguments", nargs=argparse.REMAINDER)


def run(arguments: argparse.Namespace) -> None:
    if not importlib.util.find_spec("lm_eval"):
        raise ModelingError("lm-eval is not installed. Run: pip install 'lm-eval>=0.4.13'")
    importlib.import_module("modeling.integrations.lm_eval")
    from lm_eval.__main__ import cli_evaluate

    passed = arguments.arguments or ["--help"]
    names_model = {"--model", "-M", "--config", "-C"} & {argument.partition("=")[0] for argument in passed}
    if not names_model and passed[0] not in ("ls", "validate", "--help", "-h"):
        passed = [*passed, "--model", "modeling"]
    saved_argv, sys.argv = sys.argv, ["modeling lm-eval", *passed]
    try:
        cli_evaluate()
    except (ModelingError, BrokenPipeError):
        raise
    except Exception as error:  # The harness reports bad arguments and task files with errors of many kinds.
        raise ModelingError(f"lm-eval: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = saved_argv
