"""Stream a model's answer to a prompt, through its chat template if it has one."""

import argparse
import sys
from collections.abc import Generator

from modeling import ModelingError, from_pretrained
from modeling.api.images.files import open_image, plain_source
from modeling.api.text import structured_output
from modeling.cli.load_flags import add_load_arguments, load_options
from modeling.cli.printing import print_notes
from modeling.cli.task_flags import TEMPLATE_OPTIONS, add_constraint_arguments, add_template_arguments
from modeling.cli.values import json_list, with_newlines
from modeling.evaluation.text_files import decode_text

_SAMPLING = {
    "max_new_tokens": int,
    "temperature": float,
    "top_k": int,
    "top_p": float,
    "min_p": float,
    "repetition_penalty": float,
    "seed": int,
}
_NEED_TEMPERATURE = ("top_k", "top_p", "min_p")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a hub id or a folder")
    parser.add_argument("prompt", help="the text, or - to read it from standard input")
    parser.add_argument("--image", action="append", metavar="FILE", help="show it before the text; may be repeated")
    parser.add_argument("--raw", action="store_true", help="continue the text without the chat template")
    parser.add_argument("--explain", action="store_true", help="first print to stderr what runs where")
    parser.add_argument("--stop", type=with_newlines, action="append", help="end before this text; may be repeated")
    parser.add_argument("--tools", type=json_list, metavar="JSON", help="the schemas of tools, for the chat template")
    add_template_arguments(parser)
    for name, kind in _SAMPLING.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=kind)
    add_constraint_arguments(parser)
    add_load_arguments(parser, generates=True)


def _read_prompt(given: str) -> str:
    notes: list[str] = []
    prompt = decode_text(sys.stdin.buffer.read(), "Standard input", notes) if given == "-" else given
    print_notes(notes)
    if not prompt:
        raise ModelingError("The prompt is empty.")
    return prompt


def _print_pieces(pieces: Generator[str, None, str | None]) -> str | None:
    """Returns the finish reason."""
    try:
        while True:
            print(next(pieces), end="", flush=True)
    except StopIteration as end:
        print()
        return end.value


def run(arguments: argparse.Namespace) -> None:
    for name in () if arguments.temperature else _NEED_TEMPERATURE:
        if getattr(arguments, name) is not None:
            raise ModelingError(f"--{name.replace('_', '-')} applies only to sampling. Add a --temperature above 0.")
    constrained = structured_output.checked_grammar(vars(arguments)) is not None
    text = _read_prompt(arguments.prompt)
    if arguments.image and arguments.raw:
        raise ModelingError("--image needs the chat template, so it cannot go with --raw.")
    images = [{"type": "image", "image": open_image(plain_source(name))} for name in arguments.image or ()]
    content = [*images, {"type": "text", "text": text}] if images else text
    lm = from_pretrained(arguments.model, **load_options(arguments))
    if arguments.explain:
        print(lm.explain(), file=sys.stderr)
    chat = images or (not arguments.raw and getattr(lm.tokenizer, "chat_template", None))
    names = (*_SAMPLING, "stop", "tools", *TEMPLATE_OPTIONS, *structured_output.OPTIONS)
    options = {name: getattr(arguments, name) for name in names}
    reason = _print_pieces(lm.stream([{"role": "user", "content": content}] if chat else text, **options))
    if constrained and reason == "length":
        print_notes(["The output was cut off by its length, so it may not be complete. Raise --max-new-tokens."])
