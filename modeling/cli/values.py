"""The types of flags that several commands share."""

import argparse
import functools
import json
import os
import re
import runpy
from contextlib import suppress
from typing import Any

from modeling.errors import ModelingError
from modeling.user_files import read_json, text_encoding, unambiguous_object, user_path


class NameColumn(argparse.Action):
    """Collects each PART=NAME[,NAME] into one dict."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, text: Any, option_string: Any = None) -> None:
        (part, _, names), columns = text.partition("="), getattr(namespace, self.dest) or {}
        if not names:
            raise argparse.ArgumentError(self, f"{text!r} is not of the form PART=NAME, as in prompt=question")
        if columns.setdefault(part, names.split(",")) != names.split(","):
            raise argparse.ArgumentError(
                self, f"it names the {part} twice. For several columns, write {part}=NAME,NAME"
            )
        setattr(namespace, self.dest, columns)


def with_newlines(text: str) -> str:
    return text.replace("\\n", "\n")


def _json(text: str, kind: type, name: str) -> Any:
    try:
        value = json.loads(text, object_pairs_hook=unambiguous_object)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not valid JSON: {error}") from error
    if not isinstance(value, kind):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not a JSON {name}")
    return value


def json_object(text: str) -> dict[str, Any]:
    return _json(text, dict, "object")


def json_list(text: str) -> list[Any]:
    return _json(text, list, "list")


def json_or_file(text: str) -> dict[str, Any]:
    try:
        return json_object(text) if text.lstrip().startswith("{") else read_json(user_path(text))
    except ModelingError as error:
        raise argparse.ArgumentTypeError(str(error)) from error


def grammar_or_file(text: str) -> str:
    """Every rule of a grammar has a colon."""
    if ":" in text and not os.path.exists(user_path(text)):
        return text
    try:
        return user_path(text).read_text(text_encoding(user_path(text)))
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is neither a grammar nor a readable file: {error}") from error


def defined_in_file(text: str) -> Any:
    file, _, name = text.rpartition(":")
    if not file:
        raise argparse.ArgumentTypeError(f"{text!r:.80} is not of the form FILE.py:NAME")
    try:
        found = runpy.run_path(str(user_path(file))).get(name)
    except Exception as error:
        raise argparse.ArgumentTypeError(f"{file} cannot be run: {error!r}") from error
    if found is None:
        raise argparse.ArgumentTypeError(f"{file} defines no function {name!r}")
    return found


def _with_functions(options: Any) -> Any:
    """A backend's options, with the function in place of each FILE.py:NAME."""
    defined = functools.cache(defined_in_file)  # Layers that get the same object share its compiled kernels.

    def resolved(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: resolved(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(resolved, value))
        return defined(value) if isinstance(value, str) and re.fullmatch(r".+\.py:\w+", value) else value

    return resolved(options)


def attention_options(text: str) -> dict[str, Any]:
    return _with_functions(json_object(text))


def judge_or_model(text: str) -> Any:
    return defined_in_file(text) if ".py:" in text or text.endswith(".py") else model_with_options(text)


def text_or_file(text: str) -> str:
    """One word with a suffix is taken for a file's name, so that a mistyped one does not become the text."""
    if not (re.fullmatch(r"\S+\.\w{1,4}", text) or os.path.isfile(user_path(text))):
        return text
    try:
        return user_path(text).read_text(text_encoding(user_path(text)))
    except (OSError, UnicodeError) as error:
        raise argparse.ArgumentTypeError(f"{text!r:.80} cannot be read: {error}") from error


def model_with_options(text: str) -> dict[str, Any]:
    """PATH, PATH,OPTION=VALUE,... as in lm-eval's --model_args, or a JSON object. A value is JSON, or else text."""
    options = json_object(text) if text.lstrip().startswith("{") else _path_with_options(text)
    return options | {name: _with_functions(options[name]) for name in options.keys() & {"attention_options"}}


def _path_with_options(text: str) -> dict[str, Any]:
    path, *pieces = [text] if os.path.exists(user_path(text)) else re.split(r",\s*([\w-]+)=", text)
    options = {"model": path}
    for name, value in zip(pieces[::2], pieces[1::2], strict=True):
        if (name := name.replace("-", "_")) in options:
            raise argparse.ArgumentTypeError(f"{text!r:.80} names {name} twice")
        options[name] = value
        if name not in ("name", "revision", "subfolder", "base"):
            with suppress(ValueError):
                options[name] = json.loads(value.lower() if value in ("True", "False") else value)
    return options


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "false"):
        raise argparse.ArgumentTypeError(f"{text!r:.80} is neither true nor false")
    return text.lower() == "true"
