"""The options of `evaluate` as flags."""

import argparse
from typing import Any

from modeling import ModelingError
from modeling.api.text import structured_output
from modeling.cli.values import boolean, function_in_file, grammar_or_file, json_object, json_or_file, with_newlines
from modeling.evaluation.answers import READINGS
from modeling.evaluation.columns import KINDS
from modeling.evaluation.task import TURNS


def _column(text: str) -> tuple[str, list[str]]:
    part, _, names = text.partition("=")
    if not names:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form PART=NAME, as in prompt=question")
    return part, names.split(",")


TEMPLATE_OPTIONS = ("enable_thinking", "chat_template_kwargs")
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


def add_template_arguments(parser: Any) -> None:
    """Those of `TEMPLATE_OPTIONS`, to a parser or one of its groups."""
    thinking = {"dest": "enable_thinking", "default": None}
    parser.add_argument(
        "--enable-thinking",
        nargs="?",
        const=True,
        type=boolean,
        metavar="true|false",
        **thinking,
        help="let a reasoning model think (default: as its template does)",
    )
    parser.add_argument("--no-enable-thinking", action="store_false", **thinking, help="have it answer at once")
    parser.add_argument("--chat-template-kwargs", type=json_object, metavar="JSON", help="other template variables")


def add_constraint_arguments(parser: argparse.ArgumentParser) -> None:
    """Those of `structured_output.OPTIONS`."""
    group = parser.add_argument_group("structured output (one of these)")
    group.add_argument("--json-schema", type=json_or_file, metavar="JSON|FILE", help="generate JSON of this schema")
    group.add_argument("--regex", help="generate text that matches this")
    group.add_argument("--choices", action="extend", nargs="+", metavar="TEXT", help="generate one of these")
    group.add_argument("--grammar", type=grammar_or_file, metavar="TEXT|FILE", help="a Lark or GBNF grammar")


def add_task_arguments(parser: argparse.ArgumentParser, several: bool = False) -> None:
    kinds = "a JSON Lines, JSON, CSV, text or Parquet file, a saved data set, or one on the hub"
    parser.add_argument("data", nargs="+" if several else None, help=kinds)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    group = parser.add_argument_group("the task")
    parts = "which column is the text, messages, prompt, choices, answer, chosen, rejected, ...; may be repeated"
    group.add_argument("--column", type=_column, action="append", metavar="PART=NAME[,NAME]", help=parts)
    for name, settings in _FLAGS.items():
        group.add_argument(f"--{name.replace('_', '-')}", **settings)
    add_template_arguments(group)
    add_constraint_arguments(parser)


def task_options(arguments: argparse.Namespace) -> dict[str, Any]:
    columns: dict[str, list[str]] = {}
    for part, names in arguments.column or ():
        if columns.setdefault(part, names) != names:
            raise ModelingError(f"--column names the {part} twice. For several columns, write {part}=NAME,NAME.")
    flags = (*_FLAGS, *TEMPLATE_OPTIONS, *structured_output.OPTIONS)
    return {"columns": columns or None} | {name: getattr(arguments, name) for name in flags}
