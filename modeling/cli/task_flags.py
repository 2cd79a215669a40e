"""The options of `evaluate` as flags."""

import argparse
from typing import Any

from modeling import ModelingError
from modeling.cli.flags import add_flags
from modeling.cli.values import function_in_file, with_newlines
from modeling.evaluation.answers import READINGS
from modeling.evaluation.columns import KINDS
from modeling.evaluation.task import TURNS
from modeling.options.sampling import CONSTRAINTS, ConstraintKeywords, TemplateKeywords


def _column(text: str) -> tuple[str, list[str]]:
    part, _, names = text.partition("=")
    if not names:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form PART=NAME, as in prompt=question")
    return part, names.split(",")


_FLAGS: dict[str, dict[str, Any]] = {
    "task": {"choices": KINDS, "help": "default: what the columns suggest"},
    "answer_as": {"choices": READINGS, "help": "how an answer names its choice, where that is ambiguous"},
    "split": {"help": "a data set's split; or one example of plain text: line (default), paragraph or file"},
    "subset": {"metavar": "NAME", "help": "the configuration of a data set on the hub"},
    "limit": {"type": int, "metavar": "N", "help": "evaluate only the first N examples"},
    "shots": {"type": int, "metavar": "N", "help": "put the first N examples before each of the others"},
    "shots_from": {"metavar": "FILE", "help": "take the shots from this file instead"},
    "template": {"type": with_newlines, "help": r"such as 'Q: {prompt}\nA:'; with {choices}, letters are scored"},
    "chat": {"action": argparse.BooleanOptionalAction, "help": "put prompts through the chat template"},
    "system": {"metavar": "TEXT", "help": "a system message, with --chat"},
    "turns": {"choices": TURNS, "help": "which of the assistant's turns are scored (default: last)"},
    "max_new_tokens": {"type": int, "metavar": "N", "help": "the longest generated answer (default 64)"},
    "stop": {"type": with_newlines, "action": "append", "metavar": "TEXT", "help": "end an answer before this"},
    "extract": {"metavar": "REGEX", "help": "compare only the last match in output and answer"},
    "scorer": {"type": function_in_file, "metavar": "FILE.py:NAME", "help": "your function of a row and an output"},
    "samples": {"type": int, "metavar": "K", "help": "sample K answers each, for pass@1, pass@K and majority"},
    "pass_at": {"type": int, "action": "append", "metavar": "K", "help": "also estimate pass@K; may be repeated"},
    "temperature": {"type": float, "help": "default: 0, or 1 with --samples"},
    "top_p": {"type": float},
    "top_k": {"type": int},
    "seed": {"type": int, "help": "of the samples (default 0)"},
    "window": {"type": int, "metavar": "N", "help": "the most tokens of context in a long text"},
    "stride": {"type": int, "metavar": "N", "help": "how far each window advances (default: the window)"},
}


def add_task_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    kinds = "a JSON Lines, JSON, CSV, text or Parquet file, a saved data set, or one on the hub"
    parser.add_argument("data", nargs="+" if several else None, help=kinds)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    group = parser.add_argument_group("the task")
    parts = "which column is the text, messages, prompt, choices, answer, chosen, rejected, ...; may be repeated"
    group.add_argument("--column", type=_column, action="append", metavar="PART=NAME[,NAME]", help=parts)
    for name, settings in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **settings)
    add_flags(parser, "the chat template", TemplateKeywords)
    add_flags(parser, "structured output (one of these)", ConstraintKeywords)


def task_options(arguments: argparse.Namespace) -> dict[str, Any]:
    columns: dict[str, list[str]] = {}
    for part, names in arguments.column or ():
        if columns.setdefault(part, names) != names:
            raise ModelingError(f"--column names the {part} twice. For several columns, write {part}=NAME,NAME.")
    flags = (*_FLAGS, *TemplateKeywords.__annotations__, *CONSTRAINTS)
    return {"columns": columns or None} | {name: getattr(arguments, name) for name in flags}
