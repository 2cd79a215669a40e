"""Command-line flags, derived from the sets of options in `modeling.options`."""

import argparse
from collections.abc import Iterator
from typing import Any, Literal, get_args, get_origin

from modeling import Judge, ModelingError, from_pretrained
from modeling.cli import values
from modeling.options.definition import model_of
from modeling.options.evaluation import EvaluationKeywords
from modeling.options.loading import PARALLEL, EngineKeywords, ModelKeywords
from modeling.parallel.world import launched, with_spare_ranks

JUDGE_MEMORY_FRACTION = 0.2
"""A judge's KV cache must leave room for the weights of the models that it judges."""
_SCALARS: dict[type, dict[str, Any]] = {
    bool: {"action": argparse.BooleanOptionalAction},
    int: {"type": int, "metavar": "N"},
    float: {"type": float, "metavar": "X"},
    str: {},
}
_TEXT_ARGUMENTS: dict[str, dict[str, Any]] = {
    "attention_options": {"type": values.attention_options, "metavar": "JSON"},
    "chat_template_kwargs": {"type": values.json_object, "metavar": "JSON"},
    "tools": {"type": values.json_list, "metavar": "JSON"},
    "enable_thinking": {"nargs": "?", "const": True, "type": values.boolean, "metavar": "true|false"},
    "stop": {"type": values.with_newlines, "action": "append", "metavar": "TEXT"},
    "stop_token_ids": {"type": int, "action": "extend", "nargs": "+", "metavar": "ID"},
    "json_schema": {"type": values.json_or_file, "metavar": "JSON|FILE"},
    "choices": {"action": "extend", "nargs": "+", "metavar": "TEXT"},
    "grammar": {"type": values.grammar_or_file, "metavar": "TEXT|FILE"},
    "columns": {"action": values.NameColumn, "metavar": "PART=NAME[,NAME]"},
    "template": {"type": values.with_newlines},
    "scorer": {"type": values.defined_in_file, "metavar": "FILE.py:NAME"},
    "judge": {"type": values.judge_or_model, "metavar": "MODEL|FILE.py:NAME"},
    "pass_at": {"type": int, "action": "append", "metavar": "K"},
}
"""How the options that are more than one number or word are written on a command line."""


def flag_of(name: str) -> str:
    return "--column" if name == "columns" else f"--{name.replace('_', '-')}"


def _scalar_arguments(annotation: Any) -> Iterator[dict[str, Any]]:
    if get_origin(annotation) is Literal:
        yield {"choices": get_args(annotation)}
    elif isinstance(annotation, type) and annotation in _SCALARS:
        yield _SCALARS[annotation]
    for inner in get_args(annotation):
        yield from _scalar_arguments(inner)


def add_flags(parser: argparse.ArgumentParser, title: str, keywords: type) -> None:
    """A flag for each option of the set `keywords`."""
    group = parser.add_argument_group(title)
    for name, field in model_of(keywords).model_fields.items():
        argument = _TEXT_ARGUMENTS.get(name) or next(_scalar_arguments(field.annotation), {})
        default = f" (default: {field.default})" if field.default else ""
        group.add_argument(
            flag_of(name), dest=name, help=f"{field.description}{default}".replace("%", "%%"), **argument
        )
        if name == "enable_thinking":
            group.add_argument("--no-enable-thinking", dest=name, action="store_const", const=False)


def given_flags(arguments: argparse.Namespace, keywords: type) -> dict[str, Any]:
    """The options of the set `keywords` that the command line names."""
    return {name: value for name in keywords.__annotations__ if (value := getattr(arguments, name)) is not None}


def add_evaluation_flags(parser: argparse.ArgumentParser, data: str = "data", **how: Any) -> None:
    """`data` is the name of the data's argument, and `how` goes to its `add_argument`."""
    kinds = "a JSON Lines, JSON, CSV, text or Parquet file, a saved data set, one on the hub, or lm-eval:TASK"
    parser.add_argument(data, help=kinds, **how)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    add_flags(parser, "the task", EvaluationKeywords)
    parser.add_argument(
        "--rubric", type=values.text_or_file, metavar="TEXT|FILE", help="what makes an answer good, for --judge"
    )


def evaluation_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """A judge that is a model is loaded now, on the device of the others unless it names its own."""
    options, judge = given_flags(arguments, EvaluationKeywords), arguments.judge
    if (judge is None or isinstance(judge, Judge)) != (arguments.rubric is None):
        raise ModelingError("--rubric goes with a --judge that is a model or a function, and such a judge needs one.")
    if isinstance(judge, dict):
        names = ("device", "token", "cache_dir", "local_files_only", *PARALLEL)
        own = {name: value for name, value in load_options(arguments).items() if name in names} | judge
        judge = from_pretrained(own.pop("model"), **{"memory_fraction": JUDGE_MEMORY_FRACTION, **own})
    return options | ({"judge": Judge(judge, arguments.rubric)} if arguments.rubric is not None else {})


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    add_flags(parser, "the model", ModelKeywords)
    add_flags(parser, "the engine", EngineKeywords)


def load_options(arguments: argparse.Namespace) -> dict[str, Any]:
    return with_spare_ranks(given_flags(arguments, ModelKeywords) | given_flags(arguments, EngineKeywords))


def is_main_rank(arguments: argparse.Namespace) -> bool:
    """Of the ranks that run one command together, only the first prints and writes its results."""
    options = load_options(arguments) if hasattr(arguments, "data_parallel") else {}
    return all(options.get(name, 1) <= 1 for name in PARALLEL) or launched()[0] == 0
