"""Writes reference/api.md from the package's signatures, docstrings and definitions of options. Run `make docs`."""

import argparse
import dataclasses
import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import modeling
from modeling.cli import build_parser
from modeling.cli.flags import flag_of
from modeling.options.batch import BatchKeywords
from modeling.options.definition import model_of
from modeling.options.evaluation import ComparisonKeywords, EvaluationKeywords, RunKeywords
from modeling.options.loading import ConfigKeywords, EngineKeywords, ModelKeywords, TransformersKeywords
from modeling.options.replicas import ReplicaKeywords
from modeling.options.sampling import CompletionKeywords, ToolKeywords

PAGE = Path(__file__).with_name("reference") / "api.md"
OPTION_SETS = {
    "Options of the model": (
        "For `from_pretrained`, `from_config`, `load_model`, `sweep` and `compare`.",
        ModelKeywords,
    ),
    "Options of the engine": ("For the same calls but `load_model`.", EngineKeywords),
    "Options of transformers": ("Accepted when loading from Python. They have no flags.", TransformersKeywords),
    "Options that change the config": (
        "They replace the config's keys of the same name, and `config=` replaces all of it. They have no flags.",
        ConfigKeywords,
    ),
    "Options of generation": ("For `complete`, `chat` and `stream`.", CompletionKeywords),
    "Options of the chat template": ("For `chat` and `stream`.", ToolKeywords),
    "Options of evaluation": ("For `evaluate`, `sweep`, `compare` and `EvaluationCallback`.", EvaluationKeywords),
    "Options of replicas": ("For `batch`, `evaluate`, `sweep` and `compare`.", ReplicaKeywords),
    "Options of a comparison": ("For `sweep` and `compare`.", ComparisonKeywords),
    "Options of a run": ("For `sweep`.", RunKeywords),
    "Options of batch jobs": (
        "For `batch`. Given a hub id or a folder, it also takes those of loading.",
        BatchKeywords,
    ),
}


def _row(*cells: object) -> str:
    return "| " + " | ".join(str(cell).replace("|", r"\|") for cell in cells) + " |"


def _entry(name: str, value: Any) -> str:
    if dataclasses.is_dataclass(value):
        name += f"({', '.join(field.name for field in dataclasses.fields(value) if field.name[0] != '_')})"
    elif inspect.isfunction(value):
        signature = inspect.signature(value)
        shown = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        name += str(signature.replace(parameters=shown, return_annotation=signature.empty))
    return f"**`{name}`**\n\n{inspect.cleandoc(value.__doc__ or '')}".strip()


def _options(keywords: type) -> str:
    fields = model_of(keywords).model_fields
    defaults = {
        name: "" if field.default in (None, (), {}, "") else f"`{field.default!r}`" for name, field in fields.items()
    }
    rows = [_row(f"`{name}`", defaults[name], field.description) for name, field in fields.items()]
    return "\n".join([_row("Option", "Default", "Meaning"), "|---|---|---|", *rows])


def _commands() -> Iterator[str]:
    options = {flag_of(name) for _, keywords in OPTION_SETS.values() for name in keywords.__annotations__}
    (commands,) = (action for action in build_parser()._actions if isinstance(action, argparse._SubParsersAction))
    for name, parser in commands.choices.items():
        yield f"**`modeling {name}`**\n\n{parser.description}"
        actions = [a for a in parser._actions[1:] if a.help and not options.intersection(a.option_strings)]
        if rows := [
            _row(f"`{(a.option_strings or [a.dest.upper()])[-1].replace('--no-', '--')}`", a.help) for a in actions
        ]:
            yield "\n".join([_row("Argument", "Meaning"), "|---|---|", *rows])


def render() -> str:
    exported = {name: getattr(modeling, name) for name in modeling.__all__}
    parts = ["# Calls, options and commands", "`make docs` writes this page from the code.", "## Functions"]
    parts += [_entry(f"modeling.{name}", value) for name, value in exported.items() if inspect.isfunction(value)]
    parts += ["## `LanguageModel`", inspect.cleandoc(modeling.LanguageModel.__doc__ or "")]
    parts += [
        _entry(f"lm.{name}", value) for name, value in vars(exported.pop("LanguageModel")).items() if name[0] != "_"
    ]
    parts += ["## Results and errors"]
    parts += [_entry(f"modeling.{name}", value) for name, value in exported.items() if inspect.isclass(value)]
    for title, (use, keywords) in OPTION_SETS.items():
        parts += [f"## {title}", use, _options(keywords)]
    parts += [
        "## Commands",
        "Each option above is also a flag: `max_new_tokens` is `--max-new-tokens`, and `triton=False` is\n"
        "`--no-triton`. These are the commands' other arguments.",
        *_commands(),
    ]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render())
